"""Today's cost is that of the user's own reply, and nothing but shapes and sizes leaves a reply or a config."""

import base64
import io
import json

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest

import servebench_lib as sb
from servebench_lib.core.bundled import ROOT

CONFIG = {
    "num_hidden_layers": 6,
    "first_k_dense_replace": 2,
    "num_experts_per_tok": 4,
    "num_experts": 64,
    "vocab_size": 1000,
}
SHAPE = sb.ModelShape("small", 6, (0, 1), 4, 64, 1000)
TOKENS = 120
IDS = sb.wire.build_sample(TOKENS, SHAPE, routing="skewed").routing
SECRET = "hunter2secret"


def as_base64(data):
    return base64.b64encode(data).decode()


def as_npy(ids, dtype):
    file = io.BytesIO()
    np.save(file, np.ascontiguousarray(ids, dtype))
    return as_base64(file.getvalue())


ROUTED = {
    "sglang": as_base64(IDS.tobytes()),
    "vllm": as_npy(IDS, np.uint8),
    "npy of int32": as_npy(IDS, np.int32),
    "npy without dense layers": as_npy(IDS[:, 2:], np.uint16),
    "lists": IDS.tolist(),
    "lists without dense layers": IDS[:, 2:].tolist(),
}


def reply_with(routed):
    return {"choices": [{"routed_experts": routed}]}


def body_bytes(routed):
    body = sb.wire.to_body(sb.wire.build_sample(TOKENS, SHAPE, routing=IDS), routed)
    return len(json.dumps(body, separators=(",", ":")))


@pytest.mark.parametrize("routed", ROUTED.values(), ids=ROUTED)
def test_every_baseline_sends_exactly_what_the_reply_holds(write, routed):
    reply = write(reply_with(routed))
    sample = sb.wire.build_sample(TOKENS, SHAPE, routing=reply)
    codecs = {codec.name: codec for codec in sb.wire.default_codecs(SHAPE, every=True)}
    for name in ("stdlib-json", "stdlib-json-base64", "orjson"):
        data = codecs[name].encode(sample)
        assert json.loads(data)["sample"]["rollout_routed_experts"] == routed
        assert np.array_equal(codecs[name].decode(data).routing, IDS)

    options = {"routing": reply, "repeats": 1, "progress": False}
    sweep = sb.wire.time_codecs([TOKENS], SHAPE, codecs=[codecs["stdlib-json"]], **options)
    assert sweep["bytes"].tolist() == [body_bytes(routed)]
    assert sb.wire.time_paths(TOKENS, SHAPE, **options).attrs["body_bytes"] == body_bytes(routed)
    assert sb.wire.field_sizes(TOKENS, SHAPE, routing=reply)["bytes"].sum() == pytest.approx(body_bytes(routed), abs=40)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["vllm", "lists without dense layers"])
def test_the_notebook_times_the_reply_and_shows_none_of_its_text(write, engine, capsys):
    reply = reply_with(ROUTED[engine]) | {"prompt": SECRET, "model": SECRET, "id": SECRET}
    config = CONFIG | {"_name_or_path": f"https://me:{SECRET}@example.invalid/m", "model_type": SECRET}
    saved = write(reply).parent / "saved"
    parameters = {
        "model": str(write(config, "notebooks/config.json")),
        "routing": str(write(reply)),
        "tokens": TOKENS,
        "path_tokens": TOKENS,
        "sweep_tokens": [40],
        "repeats": 1,
        "saved": str(saved),
    }
    scope = {}
    for cell in nbformat.read(ROOT / "notebooks/02_wire_cost.ipynb", as_version=4).cells[:-1]:  # no export
        if cell.cell_type == "code":
            exec(cell.source, scope)
            plt.close("all")
        if "parameters" in cell.metadata.get("tags", []):
            scope.update(parameters)

    expected = body_bytes(ROUTED[engine])
    assert sb.wire.summarise(scope["sweep"]).set_index("name")["bytes"]["stdlib-json"] == expected
    assert scope["http"].set_index("name")["bytes"]["default JSON"] == expected
    text = scope["findings"].page(details=True).text()
    assert "int32" not in text and "6-layer MoE model" in text
    assert SECRET not in text + capsys.readouterr().out
    assert [SECRET.encode() in file.read_bytes() for file in saved.iterdir()] == [False] * 3


def test_a_saved_result_is_not_reused_for_another_reply(write, tmp_path):
    for engine in ("sglang", "vllm"):
        reply = str(write(reply_with(ROUTED[engine])))
        paths = sb.wire.remembered(tmp_path, sb.wire.time_paths, TOKENS, SHAPE, routing=reply, progress=False)
        assert paths.attrs["body_bytes"] == body_bytes(ROUTED[engine])


BAD_NPY = b"\x93NUMPY\x01\x00\x20\x00" + f"['{SECRET}']".encode().ljust(32)


@pytest.mark.parametrize(
    ("reply", "config", "status"),
    [
        (reply_with(ROUTED["vllm"]) | {"text": SECRET}, {"_name_or_path": SECRET, "architectures": [SECRET]}, 0),
        (reply_with(as_base64(BAD_NPY)), {}, 2),
        (BAD_NPY, {}, 2),
        (reply_with(as_npy(np.zeros(3), [(SECRET, "u1")])), {}, 2),
        (reply_with([SECRET]), {}, 2),
        (reply_with(ROUTED["vllm"]), {"vocab_size": SECRET}, 2),
        (reply_with(ROUTED["vllm"]), {"num_hidden_layers": SECRET}, 2),
    ],
    ids=range(7),
)
def test_no_text_of_a_reply_or_a_config_is_printed(cli, write, reply, config, status):
    files = "--routing", write(reply), "--model", write(CONFIG | config, "config.json")
    result = cli("wire", *files, "--tokens", TOKENS, "--repeats", 1, "--json")
    assert result[0] == status
    assert SECRET not in str(result)


@pytest.mark.parametrize("key", ["layer_types", "attn_type_list"])
def test_an_unknown_kind_of_layer_is_named_by_its_key(write, key):
    shape = sb.model_shape(write(CONFIG | {key: [SECRET] * 6}))
    assert key in shape.kv_caveat
    assert SECRET not in repr(shape)


def test_text_is_no_layer_number(write):
    with pytest.raises(sb.InputError, match="its layers must be integers"):
        sb.balance.expert_balance(write({"logical_count": [[1, 2]], "layers": [SECRET]}), ep_size=2)


@pytest.mark.parametrize(
    ("path", "beside", "name"),
    [
        ("notebooks/config.json", "02.ipynb", "6-layer MoE model (top-4 of 64 experts)"),
        ("Tiny-MoE/config.json", "model.safetensors", "Tiny-MoE"),
        ("models--acme--Tiny-MoE/snapshots/0a1b2c/config.json", "model.safetensors", "Tiny-MoE"),
        ("notebooks/tiny_config.json", "02.ipynb", "tiny"),
    ],
)
def test_only_a_checkpoints_folder_names_the_model(write, monkeypatch, path, beside, name):
    config = write(CONFIG, path)
    (config.parent / beside).touch()
    monkeypatch.chdir(config.parent)
    assert sb.model_shape(config).name == name
    assert sb.model_shape(config.name).name == name


def test_two_models_of_one_name_get_a_bill_each(cli, write):
    first = write(CONFIG, "a/config.json")
    second = write(CONFIG | {"vocab_size": 10**6}, "b/config.json")
    out = cli("wire", "--model", first, "--model", second, "--tokens", 50, "--repeats", 1, "--json")[1]
    assert len({row["model"] for row in out["bill"]}) == 2
