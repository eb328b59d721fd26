"""Model shapes, from a preset or a Hugging Face `config.json`."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

from .attention import Config, first, kv_values, listed_kinds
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
    kv_values_per_token: int = 0  # over all layers whose cache grows with the prompt; 0 if unknown
    kv_caveat: str = ""  # what that leaves out, or why it is unknown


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


def token_bytes(model: Model | None, value_bytes: float, given: float | None) -> tuple[float, ModelShape | None]:
    """A token's KV bytes, NaN if unknown, and the shape that they come from unless they were `given`."""
    require_positive(kv_value_bytes=value_bytes, kv_bytes_per_token=given)
    shape = None if model is None else model_shape(model)
    if given or shape is None:
        return given or math.nan, None
    return shape.kv_values_per_token * value_bytes or math.nan, shape


def _from_config(name: str, config: Config) -> ModelShape:
    kinds = listed_kinds(config)
    layers = len(kinds) if kinds and "num_hidden_layers" not in config else int(config["num_hidden_layers"])
    require_positive(num_hidden_layers=layers)
    values, caveat = kv_values(config, layers)
    return ModelShape(
        name=name,
        layers=layers,
        dense_layers=_dense_layers(config, layers),
        top_k=first(config, "num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts"),
        experts=first(config, "n_routed_experts", "num_experts", "num_local_experts"),
        vocabulary=first(config, "vocab_size"),
        kv_values_per_token=values,
        kv_caveat=caveat,
    )


def _dense_layers(config: Config, layers: int) -> tuple[int, ...]:
    """The layers that route nothing."""
    every, kinds = first(config, "decoder_sparse_step", "interleave_moe_layer_step") or 1, listed_kinds(config)
    dense = {*range(first(config, "first_k_dense_replace")), *(config.get("mlp_only_layers") or ())}
    dense |= {i for i in range(layers) if (i + 1) % every}
    dense |= {i for i, kind in enumerate(config.get("mlp_layer_types") or ()) if kind == "dense"}
    if routed := [i for i, kind in enumerate(kinds) if kind in ("moe", "E")] or config.get("moe_layers"):
        dense = set(range(layers)) - set(routed)
    return tuple(sorted(i for i in dense if i < layers))
