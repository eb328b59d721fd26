"""The recipe in the docs over real HTTP, the rollout's bill, and engines' replies."""

import base64
import io
import re

import httpx
import numpy as np
import pandas as pd
import pytest

import servebench_lib as sb
from servebench_lib.core.bundled import ROOT
from servebench_lib.core.loopback import serve
from servebench_lib.readers.routing import load_routing
from servebench_lib.wire import FrameError, Turns


def test_the_recipe(write, tmp_path, monkeypatch):
    server, client = re.findall(r"```python\n(.*?)```", (ROOT / "docs/wire-recipe.md").read_text(), re.S)
    write(f"{server}\nmake = lambda: app", "recipe.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    exec(server + client, recipe := {})
    truth, sizes = recipe["routing_after"]("s", 2), []
    hooks = {"response": [lambda reply: sizes.append(int(reply.headers["content-length"]))]}
    with serve("recipe:make") as url, httpx.Client(base_url=url, trust_env=False, event_hooks=hooks) as http:
        joined = recipe["fetch_rollout"](http, "s", 3)
        assert np.array_equal(joined, truth) and joined.dtype == truth.dtype and max(sizes) < 1.01 * sizes[0]
        assert base64.b64decode(http.get("/sessions/s/turns/2").json()["routed_experts"]) == truth.tobytes()
        recipe["fetch_turn"](http, "s", 0, rollout := Turns())
        for turn, fault in ((0, "turn 0 is repeated"), (2, "turn 1 is missing")):
            with pytest.raises(FrameError, match=fault):
                recipe["fetch_turn"](http, "s", turn, rollout)
        http.event_hooks = {"request": [lambda request: request.headers.pop("accept")]}  # as an old server ignores it
        assert np.array_equal(recipe["fetch_rollout"](http, "s", 3), truth)


def test_rows_that_do_not_continue_are_refused():
    rollout = Turns()
    rollout.add(np.zeros((2, 3)), turn=0, first_row=0)
    for rows, first_row in ((np.zeros((2, 3)), 1), (np.zeros((2, 4)), 2)):
        with pytest.raises(FrameError, match="turn 1"):
            rollout.add(rows, turn=1, first_row=first_row)


def test_the_bill_worked_by_hand():
    sweep = pd.DataFrame(
        [{"tokens": 1000, "name": "stdlib-json", "run": 0, "encode_s": 3, "decode_s": 1, "bytes": 1e9}]
    )
    bill = sb.wire.rollout_bill(sweep, tokens=4000, turns=4).set_index("fix")[
        ["gb", "cpu_s", "stall_s", "longest_stall_s"]
    ]
    assert bill.loc["today"].tolist() == pytest.approx([10, 50, 30, 12])  # 1 + 2 + 3 + 4 thousand tokens
    assert bill.loc["new rows only"].tolist() == pytest.approx([4, 20, 12, 3])


def test_several_models_give_one_table(cli):
    out = cli("wire", "--tokens", 400, "--turns", 5, "--model", "kimi-k2", "--model", "mixtral-8x7b", "--json")[1]
    gb = pd.DataFrame(out["bill"]).set_index(["model", "fix"])["gb"]
    assert len(gb) == 18 and gb["Kimi-K2", "today"] > 4.5 * gb["Kimi-K2", "frame in bits"]


def test_a_noisy_first_point_does_not_bend_the_cost_curve():
    times = {1000: (0.001, 0.02, 0.03), 4000: (0.004, 0.004, 0.005)}
    rows = [(n, "frame", run, s, 0, n) for n, runs in times.items() for run, s in enumerate(runs)]
    ax = sb.wire.plot_cost_curve(pd.DataFrame(rows, columns=["tokens", "name", "run", "encode_s", "decode_s", "bytes"]))
    assert ax.lines[0].get_ydata().tolist() == [1, 4]
    assert ax.collections[0].get_segments()[0][:, 1].tolist() == [1, 30]


def test_the_replies_of_sglang_and_vllm(write):
    shape, file = sb.model_shape("mixtral-8x7b"), io.BytesIO()
    ids = sb.wire.build_sample(20, shape).routing
    np.save(file, ids.astype(np.uint8))
    raw, npy = (base64.b64encode(data).decode() for data in (ids.tobytes(), file.getvalue()))
    for reply in (
        {"choices": [{"index": 0}], "sglext": {"routed_experts": raw}},
        {"choices": [{"meta_info": {"routed_experts": raw}}]},
        {"choices": [{"routed_experts": npy}]},
        {"choices": [{"routed_experts": ids[5:].tolist()}], "prompt_routed_experts": ids[:5].tolist()},
    ):
        assert np.array_equal(load_routing(write(reply), shape)[0], ids)
    for reply in ({"choices": [{"routed_experts": None}]}, {"choices": [{"routed_experts": npy[:400]}]}, [3]):
        with pytest.raises(sb.InputError, match="routed_experts"):
            load_routing(write(reply), shape)[0]


def test_ids_without_the_dense_layers():
    ids = sb.wire.build_sample(9, "deepseek-v3", routing="skewed").routing
    assert np.array_equal(load_routing(ids[:, 3:], sb.model_shape("deepseek-v3"))[0], ids)


def test_today_is_what_the_reply_shows(cli, write):
    ids = sb.wire.build_sample(97, "mixtral-8x7b", routing="skewed").routing.tolist()
    flags = "--model", "mixtral-8x7b", "--tokens", 97, "--repeats", 1, "--json"
    out = cli("wire", "--routing", write({"choices": [{"routed_experts": ids}]}), *flags)[1]
    today = next(codec for codec in out["codecs"] if codec["name"] == "stdlib-json")
    assert out["routing_bytes"] == len(str(ids).replace(" ", "")) == out["fields"][0]["bytes"]
    assert today["bytes"] == out["body_bytes"]
