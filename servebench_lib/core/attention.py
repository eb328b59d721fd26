"""How many KV values a token takes, from the attention that a Hugging Face `config.json` describes."""

import re
from typing import Any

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
    "mtp_layers_block_type",
    "hybrid_override_pattern",
    "linear_attn_config",
    "full_attention_interval",
    "max_window_layers",
}


def first(config: Config, *keys: str) -> int:
    """The first of these that is set, or 0."""
    return next((int(config[key]) for key in keys if config.get(key)), 0)


def listed_kinds(config: Config) -> list[str]:
    """Each layer's kind, where the config lists them."""
    return list(
        config.get("layer_types") or config.get("layers_block_type") or config.get("hybrid_override_pattern") or ()
    )


def kv_values(config: Config, layers: int) -> tuple[int, str]:
    """Over the layers whose cache grows with the prompt, and what that leaves out. Zero, and why, if we cannot tell."""
    kinds = _kinds(config, layers)
    unknown = sorted(set(kinds or ()) - _GROWS - _BOUNDED - _NO_CACHE) + _unknown_keys(
        config, planned=kinds is not None
    )
    if unknown:
        return 0, f"its attention is not understood ({', '.join(unknown[:5])})"
    kinds = (kinds or ["full_attention"] * layers)[: layers - first(config, "num_kv_shared_layers")]
    left_out = ["the sparse-attention index"] if first(config, "index_head_dim") else []
    if ratios := config.get("compress_ratios"):  # one latent serves as key and value, and is kept for every nth token
        values = sum(first(config, "head_dim") / ratio for ratio in ratios[:layers] if ratio)
        left_out.insert(0, "each layer's sliding window")
    else:
        values = _per_layer(config) * sum(kind in _GROWS for kind in kinds)
        if bounded := sum(kind in _BOUNDED for kind in kinds):
            left_out.insert(0, f"{bounded} layers whose cache does not grow")
    if not values:
        return 0, "no layer's cache is known to grow with the prompt"
    return round(values), f"leaves out {' and '.join(left_out)}" if left_out else ""


def _kinds(config: Config, layers: int) -> list[str] | None:
    """None if the config does not say that layers differ."""
    if kinds := listed_kinds(config):
        return kinds
    if config.get("compress_ratios"):
        return ["full_attention"] * layers
    if linear := config.get("linear_attn_config"):
        full = set(linear["full_attn_layers"])  # counted from 1
    elif config.get("attention_chunk_size") and config.get("no_rope_layers"):
        full = {number for number, rope in enumerate(config["no_rope_layers"], 1) if not rope}
    else:
        every = first(config, "full_attention_interval", "sliding_window_pattern", "_sliding_window_pattern")
        if not every and config.get("attention_chunk_size"):
            every = first(config, "no_rope_layer_interval") or 4  # Llama 4's default
        if not every:
            return None
        full = set(range(every, layers + 1, every))
    return ["full_attention" if number in full else "sliding_attention" for number in range(1, layers + 1)]


def _unknown_keys(config: Config, *, planned: bool) -> list[str]:
    """Windows and recurrent states are harmless once we know which layers have them."""
    window = config.get("sliding_window")
    unused = config.get("use_sliding_window") is False or (
        isinstance(window, int) and window >= (first(config, "max_position_embeddings") or window + 1)
    )
    keys = [key for key, value in config.items() if value and key not in _UNDERSTOOD]
    keys = [key for key in keys if not (unused and key == "sliding_window")]
    return [key for key in keys if _OF_THE_CACHE.search(key) or (not planned and _OF_A_FIXED_STATE.search(key))]


def _per_layer(config: Config) -> int:
    if first(config, "kv_lora_rank"):
        return first(config, "kv_lora_rank") + first(config, "qk_rope_head_dim")
    key = first(config, "global_head_dim", "head_dim")
    key = key or first(config, "hidden_size") // (first(config, "num_attention_heads") or 1)
    heads = first(config, "num_global_key_value_heads", "num_key_value_heads", "num_attention_heads")
    return heads * (key + (first(config, "v_head_dim") or key))
