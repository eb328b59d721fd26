"""Model shapes, from a preset or a Hugging Face `config.json`."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import InputError, require_positive

DEFAULT_MODEL = "K2-Horizon-375B-A23B"


@dataclass(frozen=True)
class ModelShape:
    """`layers` counts every layer on the wire, the dense ones among them."""

    name: str
    layers: int
    dense_layers: tuple[int, ...] = ()
    top_k: int = 0
    experts: int = 0
    vocabulary: int = 0
    kv_values_per_token: int = 0  # over all layers whose cache grows with the prompt
    kv_caveat: str = ""


Model = ModelShape | str | os.PathLike[str]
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


def model_shape(model: Model = DEFAULT_MODEL) -> ModelShape:
    """A model's layers, experts and KV size.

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
    try:
        config = json.loads(path.read_bytes())
        name = path.resolve().parent.name if path.name == "config.json" else path.stem
        return _from_config(name.removesuffix("_config"), config | config.get("text_config", {}))
    except OSError:
        presets = ", ".join(shape.name for shape in PRESETS.values())
        raise InputError(f"{model}: neither a readable file nor a preset ({presets})") from None
    except KeyError as error:
        raise InputError(f"{path}: the config has no {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: not a model's config.json: {error}") from None


def _from_config(name: str, config: dict[str, Any]) -> ModelShape:
    def first(*keys: str) -> int:
        return next((int(config[key]) for key in keys if config.get(key)), 0)

    layers = int(config["num_hidden_layers"])
    require_positive(num_hidden_layers=layers)
    dense = {*range(first("first_k_dense_replace")), *(config.get("mlp_only_layers") or ())}
    dense |= {i for i in range(layers) if (i + 1) % (first("decoder_sparse_step") or 1)}
    dense |= {i for i, kind in enumerate(config.get("mlp_layer_types") or ()) if kind == "dense"}
    if first("kv_lora_rank"):
        per_layer = first("kv_lora_rank") + first("qk_rope_head_dim")
    else:
        head = first("head_dim") or first("hidden_size") // (first("num_attention_heads") or 1)
        per_layer = 2 * first("num_key_value_heads", "num_attention_heads") * head
    bounded = sum(kind in ("sliding_attention", "linear_attention") for kind in config.get("layer_types") or ())
    left_out = [f"{bounded} layers whose cache does not grow"] if bounded else []
    left_out += ["the sparse-attention index"] if first("index_head_dim") else []
    return ModelShape(
        name=name,
        layers=layers,
        dense_layers=tuple(sorted(i for i in dense if i < layers)),
        top_k=first("num_experts_per_tok", "experts_per_token"),
        experts=first("n_routed_experts", "num_experts", "num_local_experts"),
        vocabulary=first("vocab_size"),
        kv_values_per_token=per_layer * (layers - bounded),
        kv_caveat=f"leaves out {' and '.join(left_out)}" if left_out else "",
    )
