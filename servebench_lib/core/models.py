"""Model shapes, from a preset or a Hugging Face `config.json`: layers, experts and KV values a token."""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import InputError, require_positive
from .inputs import note_inputs

DEFAULT_MODEL = "K2-Horizon-375B-A23B"
Config = dict[str, Any]

_GROWS = {"full_attention", "attention", "*"}
_BOUNDED = {"sliding_attention", "chunked_attention", "linear_attention", "mamba", "conv", "M"}
_NO_CACHE = {"moe", "mlp", "E", "-"}
# Keys that say which layers keep a cache, or how large. We must understand each one that a config sets.
_OF_A_FIXED_STATE = re.compile(r"mamba|ssm|linear_|conv|sliding|window|chunk_size$")
_OF_THE_CACHE = re.compile(
    r"compress|hybrid|recurrent|lightning|(^|_)(kv|cla|swa)(_|$)|key_value|cross_attention_layers|multi_query"
    r"|(attn|attention)_(layer|type|interval|pattern|period|indices)|(layer|block)s?_(type|config)|global_attn"
)
_KIND_KEYS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
_CHECKPOINT_FILES = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin", "tokenizer_config.json")
_UNDERSTOOD = {
    "num_key_value_heads",
    "num_global_key_value_heads",
    "kv_lora_rank",
    "num_kv_shared_layers",
    "compress_ratios",
    "compress_rope_theta",
    "layer_types",
    "layers_block_type",
    "mlp_layer_types",
    "attn_type_list",
    "hybrid_override_pattern",
    "linear_attn_config",
    "full_attention_interval",
    "max_window_layers",
}


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes. `layers` counts every layer on the wire, the dense ones among them."""

    name: str
    layers: int
    dense_layers: tuple[int, ...] = ()
    top_k: int = 0
    experts: int = 0
    vocabulary: int = 0
    kv_values_per_token: int = 0  # over all layers whose cache grows with the prompt; 0 if unknown
    kv_caveat: str = ""  # what that leaves out, or why it is unknown

    @property
    def routed_layers(self) -> list[int]:
        """The layers that choose experts."""
        return [layer for layer in range(self.layers) if layer not in self.dense_layers]


ModelLike = ModelShape | str | os.PathLike[str]
PRESETS = {
    shape.name.lower(): shape
    for shape in (
        ModelShape(DEFAULT_MODEL, 61, (0, 1, 2), 8, 192, 160_000),
        ModelShape("DeepSeek-V3", 61, (0, 1, 2), 8, 256, 129_280, 61 * 576),
        ModelShape("Kimi-K2", 61, (0,), 8, 384, 163_840, 61 * 576),
        ModelShape("Qwen3-30B-A3B", 48, (), 8, 128, 151_936, 48 * 1024),
        ModelShape("Qwen3-235B-A22B", 94, (), 8, 128, 151_936, 94 * 1024),
        ModelShape("Mixtral-8x7B", 32, (), 2, 8, 32_000, 32 * 2048),
    )
}


def model_shape(model: ModelLike = DEFAULT_MODEL) -> ModelShape:
    """Return a model's layers, experts and KV size.

    Args:
        model: A preset's name in any case, a Hugging Face `config.json`, or the folder that holds one.

    Returns:
        The shape.

    Example:
        >>> import servebench_lib as sb
        >>> sb.model_shape("deepseek-v3").experts
        256
    """
    if isinstance(model, ModelShape):
        return model
    if str(model).lower() in PRESETS:
        return PRESETS[str(model).lower()]
    path = Path(model) / "config.json" if Path(model).is_dir() else Path(model)
    note_inputs(path)
    try:
        config = json.loads(path.read_bytes())
        return _from_config(_name_in_path(path), config | config.get("text_config", {}))
    except OSError:
        presets = ", ".join(shape.name for shape in PRESETS.values())
        raise InputError(f"{model}: neither a readable file nor a preset ({presets})") from None
    except KeyError as error:
        raise InputError(f"{path}: the config has no {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: not a model's config.json: {error}") from None


def token_bytes(model: ModelLike | None, value_bytes: float, given: float | None) -> tuple[float, ModelShape | None]:
    """Return a token's KV bytes, or NaN, and the shape that they come from unless they were `given`."""
    require_positive(kv_value_bytes=value_bytes, kv_bytes_per_token=given)
    shape = None if model is None else model_shape(model)
    if given or shape is None:
        return given or math.nan, None
    return shape.kv_values_per_token * value_bytes or math.nan, shape


def _name_in_path(path: Path) -> str:
    """Return the model's name if the config's path gives one, or else an empty string.

    A `config.json` can be copied anywhere, so its folder names the model only if it holds the checkpoint. The config's
    own `_name_or_path` is never used, because it can be a private path or a URL.
    """
    if path.name != "config.json":
        return path.stem.removesuffix("_config")
    folder = Path(os.path.abspath(path)).parent  # Not resolved: in Hugging Face's cache the file links to a blob.
    repository = folder.parent.parent.name
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        return repository.rpartition("--")[2]
    holds_checkpoint = any(any(folder.glob(pattern)) for pattern in _CHECKPOINT_FILES)
    return folder.name if holds_checkpoint else ""


def _name_from_shape(layers: int, top_k: int, experts: int) -> str:
    if not experts:
        return f"{layers}-layer model"
    return f"{layers}-layer MoE model (top-{top_k} of {experts} experts)"


def _from_config(name: str, config: Config) -> ModelShape:
    kinds = _listed_kinds(config)
    layers = len(kinds) if kinds and "num_hidden_layers" not in config else _integer(config, "num_hidden_layers")
    require_positive(num_hidden_layers=layers)
    values, caveat = _kv_values(config, layers)
    top_k = _first(config, "num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts")
    experts = _first(config, "n_routed_experts", "num_experts", "num_local_experts")
    return ModelShape(
        name=name or _name_from_shape(layers, top_k, experts),
        layers=layers,
        dense_layers=_dense_layers(config, layers),
        top_k=top_k,
        experts=experts,
        vocabulary=_first(config, "vocab_size"),
        kv_values_per_token=values,
        kv_caveat=caveat,
    )


def _dense_layers(config: Config, layers: int) -> tuple[int, ...]:
    """Return the layers that route nothing."""
    every = _first(config, "decoder_sparse_step", "interleave_moe_layer_step") or 1
    kinds = _listed_kinds(config)
    dense = {*range(_first(config, "first_k_dense_replace")), *(config.get("mlp_only_layers") or ())}
    dense |= {i for i in range(layers) if (i + 1) % every}
    dense |= {i for i, kind in enumerate(config.get("mlp_layer_types") or ()) if kind == "dense"}
    routed = [i for i, kind in enumerate(kinds) if kind in ("moe", "E")] or config.get("moe_layers")
    if routed:
        dense = set(range(layers)) - set(routed)
    return tuple(sorted(i for i in dense if i < layers))


def _first(config: Config, *keys: str) -> int:
    """Return the first of these that is set, or 0."""
    return next((_integer(config, key) for key in keys if config.get(key)), 0)


def _integer(config: Config, key: str) -> int:
    """Return a setting as an integer. The error names the key and never quotes its value."""
    try:
        return int(config[key])
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"{key} is not an integer") from None


def _listed_kinds(config: Config) -> list[str]:
    """Return each layer's kind, where the config lists them."""
    return next((list(config[key]) for key in _KIND_KEYS if config.get(key)), [])


def _kv_values(config: Config, layers: int) -> tuple[int, str]:
    """Return a token's values in the caches that grow with the prompt and what that leaves out, or zero and why."""
    kinds = _kinds(config, layers)
    unknown = _unknown_keys(config, planned=kinds is not None)
    if set(kinds or ()) - _GROWS - _BOUNDED - _NO_CACHE:
        listed_in = next(key for key in (*_KIND_KEYS, "attn_type_list") if config.get(key))
        unknown.insert(0, f"a kind of layer in {listed_in}")
    if unknown:
        return 0, f"its attention is not understood ({', '.join(unknown[:5])})"
    kinds = (kinds or ["full_attention"] * layers)[: layers - _first(config, "num_kv_shared_layers")]
    left_out = ["the sparse-attention index"] if _first(config, "index_head_dim") else []
    ratios = config.get("compress_ratios")
    if ratios:  # one latent serves as key and value, and is kept for every nth token
        values = sum(_first(config, "head_dim") / ratio for ratio in ratios[:layers] if ratio)
        left_out.insert(0, "each layer's sliding window")
    else:
        values = _per_layer(config) * sum(kind in _GROWS for kind in kinds)
        bounded = sum(kind in _BOUNDED for kind in kinds)
        if bounded:
            left_out.insert(0, f"{bounded} layers whose cache does not grow")
    if not values:
        return 0, "no layer's cache is known to grow with the prompt"
    return round(values), f"leaves out {' and '.join(left_out)}" if left_out else ""


def _kinds(config: Config, layers: int) -> list[str] | None:
    """Return each layer's kind of attention, or None if the config does not say that layers differ."""
    kinds = _listed_kinds(config)
    if kinds:
        return kinds
    types = config.get("attn_type_list")
    if types:  # MiniMax's
        return [{0: "linear_attention", 1: "full_attention"}.get(kind, "unknown") for kind in types]
    if config.get("compress_ratios"):
        return ["full_attention"] * layers
    linear = config.get("linear_attn_config")
    if linear:
        full = set(linear["full_attn_layers"])  # counted from 1
    elif config.get("attention_chunk_size") and config.get("no_rope_layers"):
        full = {number for number, rope in enumerate(config["no_rope_layers"], 1) if not rope}
    else:
        every = _first(config, "full_attention_interval", "sliding_window_pattern", "_sliding_window_pattern")
        if not every and config.get("attention_chunk_size"):
            every = _first(config, "no_rope_layer_interval") or 4  # Llama 4's default
        if not every:
            return None
        full = set(range(every, layers + 1, every))
    return ["full_attention" if number in full else "sliding_attention" for number in range(1, layers + 1)]


def _unknown_keys(config: Config, *, planned: bool) -> list[str]:
    """Return the cache's settings that are not understood. A window or a state is, if its layers are `planned`."""
    window = config.get("sliding_window")
    context = _first(config, "max_position_embeddings") or math.inf
    covers_context = isinstance(window, int) and window >= context
    unused = covers_context or config.get("use_sliding_window") is False
    keys = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    keys = [key for key in keys if not key.startswith("mtp_")]  # the draft layers' cache is not transferred
    keys = [key for key in keys if not (unused and key == "sliding_window")]
    return [key for key in keys if _OF_THE_CACHE.search(key) or (not planned and _OF_A_FIXED_STATE.search(key))]


def _per_layer(config: Config) -> int:
    if _first(config, "kv_lora_rank"):
        return _first(config, "kv_lora_rank") + _first(config, "qk_rope_head_dim")
    head_size = _first(config, "hidden_size") // (_first(config, "num_attention_heads") or 1)
    key_size = _first(config, "global_head_dim", "head_dim") or head_size
    value_size = _first(config, "v_head_dim") or key_size
    heads = _first(config, "num_global_key_value_heads", "num_key_value_heads", "num_attention_heads")
    return heads * (key_size + value_size)
