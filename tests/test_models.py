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
