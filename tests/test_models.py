import pytest

import servebench_lib as sb

BASE = {"num_hidden_layers": 4, "num_attention_heads": 8, "hidden_size": 1024, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("extra", "values"),
    [
        ({}, 4 * 2 * 2 * 128),
        ({"head_dim": 64}, 4 * 2 * 2 * 64),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 4 * 576),
        ({"layer_types": ["sliding_attention", "full_attention"] * 2}, 2 * 2 * 2 * 128),
    ],
)
def test_kv_values(write, extra, values):
    assert sb.model_shape(write(BASE | extra)).kv_values_per_token == values


def test_moe_fields_under_text_config(write):
    moe = {"n_routed_experts": 384, "num_experts_per_tok": 8, "first_k_dense_replace": 1, "mlp_only_layers": [3]}
    shape = sb.model_shape(write({"text_config": BASE | moe}))
    assert (shape.experts, shape.top_k, shape.dense_layers) == (384, 8, (0, 3))


def test_errors_name_the_cause(write):
    with pytest.raises(sb.InputError, match="num_hidden_layers"):
        sb.model_shape(write({}))
    with pytest.raises(sb.InputError, match="DeepSeek-V3"):
        sb.model_shape("no-such-model")


MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


@pytest.mark.parametrize(
    ("extra", "values"),
    [
        ({"full_attention_interval": 4, "linear_num_key_heads": 16}, 512),
        ({"hybrid_override_pattern": "ME*E", "mamba_num_heads": 8}, 512),
        ({"attention_chunk_size": 8192}, 512),
        ({"sliding_window": 1024, "sliding_window_pattern": 2}, 1024),
        ({"sliding_window": 1024, "use_sliding_window": False}, 2048),
        ({"head_dim": 512, "sliding_window": 128, "compress_ratios": [0, 4, 128, 4, 0]}, 128 + 4 + 128),
        (MLA | {"linear_attn_config": {"full_attn_layers": [4]}}, 576),
    ],
)
def test_only_layers_whose_cache_grows_count(write, extra, values):
    assert sb.model_shape(write(BASE | extra)).kv_values_per_token == values


@pytest.mark.parametrize(
    "extra",
    [{"mamba_d_state": 16, "attn_layer_period": 8}, {"sliding_window": 4096}, {"layer_types": ["new_attention"] * 4}],
)
def test_attention_that_is_not_understood_gets_no_size(write, cli, extra):
    config = write(BASE | extra, "config.json")
    out = cli("kv", sb.sample(), "--model", config, "--json")[1]
    assert out["gb_per_s"] is None and any(
        "not understood" in s and "--kv-bytes-per-token" in s for s in out["findings"]
    )
    out = cli("kv", sb.sample(), "--model", config, "--kv-bytes-per-token", 21_000, "--json")[1]
    assert out["gb_per_s"] == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize(
    ("name", "layers", "routed", "top_k", "values"),
    [
        ("Qwen3-235B", 94, 94, 8, 94 * 1024),
        ("Qwen3-30B", 48, 48, 8, 48 * 1024),
        ("DeepSeek-V3", 61, 58, 8, 61 * 576),
        ("DeepSeek-V4", 43, 43, 6, 21 * 128 + 20 * 4),
        ("gemma-4", 30, 30, 8, 5 * 2 * 2 * 512),
        ("granite", 24, 24, 8, 24 * 2 * 8 * 64),
        ("Llama-4", 48, 24, 1, 12 * 2 * 8 * 128),
        ("Mixtral", 32, 32, 2, 32 * 2048),
        ("Kimi-K2", 61, 60, 8, 61 * 576),
        ("Kimi-K3", 93, 92, 16, 24 * 576),
        ("Nemotron-3-Nano", 52, 23, 6, 6 * 512),
        ("Nemotron-3-Ultra", 108, 48, 22, 12 * 512),
        ("gpt-oss", 36, 36, 4, 18 * 1024),
        ("GLM-5.2", 78, 75, 8, 78 * 576),
    ],
)
def test_published_configs(shared, name, layers, routed, top_k, values):
    [path] = (shared / "data/model_configs").glob(f"*{name}*")
    shape = sb.model_shape(path)
    assert (shape.layers, shape.layers - len(shape.dense_layers)) == (layers, routed)
    assert (shape.top_k, shape.kv_values_per_token) == (top_k, values)


def test_minimax_lists_its_attention_types_and_draft_layers_do_not_count(write):
    config = {"num_hidden_layers": 62, "num_key_value_heads": 8, "head_dim": 128, "attn_type_list": [1] * 62}
    drafted = config | {"mtp_hybrid_override_pattern": "*E"}
    assert sb.model_shape(write(drafted, "config.json")).kv_values_per_token == 62 * 2048
