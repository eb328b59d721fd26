import base64
import hashlib
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import psutil
import pytest

import servebench_lib as sb
from servebench_lib import wire
from servebench_lib.wire.codecs import stdlib_dumps
from servebench_lib.wire.costs import trajectory
from servebench_lib.wire.http import DEFAULT_JSON, IN_THREAD, thread_effect
from servebench_lib.wire.trips import check_lossless

WIDE = sb.ModelShape("wide", layers=4, dense_layers=(0,), top_k=4, experts=512, vocabulary=1000)


def test_the_body_is_the_defined_one_and_its_size_is_known_beforehand():
    body = stdlib_dumps(wire.to_body(wire.build_sample(2000)))
    assert len(body) == 5_240_106 and hashlib.sha256(body).hexdigest().startswith("54b7293dfe5e0965")
    assert wire.field_sizes(2000)["bytes"].sum() == pytest.approx(len(body), abs=200)


@pytest.mark.parametrize("codec", wire.default_codecs(WIDE), ids=lambda codec: codec.name)
def test_edge_ids_survive(codec):
    sample = wire.build_sample(50, WIDE)
    sample.routing[7, 1] = [255, 256, 511, -1]
    assert np.array_equal(codec.decode(codec.encode(sample)).routing[:, 1:], sample.routing[:, 1:])


def test_a_lossy_codec_is_never_timed():
    frame = next(codec for codec in wire.default_codecs(WIDE) if codec.name == "frame")
    wraps = wire.Codec("uint8", lambda s: frame.encode(replace(s, routing=s.routing.astype(np.uint8))), frame.decode)
    with pytest.raises(sb.InputError, match="'uint8' is not lossless: it changes routing"):
        wire.time_codecs([100], WIDE, codecs=[wraps], progress=False)
    hungry = replace(frame, encode=lambda s: np.ones(10**7).any() and frame.encode(s))
    assert check_lossless(hungry, wire.build_sample(10, WIDE))[1]["peak_bytes"] == pytest.approx(8e7, rel=0.2)


def test_skewed_ids_are_distinct_and_skewed():
    ids = wire.build_sample(2000, WIDE, routing="skewed").routing
    assert not ids[:, 0].any() and (np.diff(np.sort(ids[:, 1:]), axis=2) > 0).all()
    assert np.bincount(ids[:, 1].ravel()).max() > 5 * ids[:, 1].size / 512


def test_own_ids(write, tmp_path):
    ids = wire.build_sample(9, WIDE, seed=4).routing
    np.save(tmp_path / "ids.npy", ids.astype(np.uint16))
    reply = write({"meta_info": {"routed_experts": base64.b64encode(ids.tobytes()).decode()}})
    for path in (reply, tmp_path / "ids.npy"):
        assert np.array_equal(wire.build_sample(6, WIDE, routing=path).routing, ids[:5])
    with pytest.raises(sb.InputError, match="cover only 9"):
        wire.build_sample(10, WIDE, routing=reply)
    with pytest.raises(sb.InputError, match="not int32 rows"):
        wire.build_sample(2, routing=reply)


def test_a_sweep_too_large_for_memory_is_refused():
    with pytest.raises(sb.InputError, match="GB is free"):
        wire.time_codecs([100, 10**10])


def test_the_models_worked_by_hand():
    costs = {"stdlib-json": (3, 2, 10), "orjson": (1, 1, 10), "frame": (0.5, 0, 2), "frame-zstd": (1, 0.5, 1)}
    sweep = pd.DataFrame(
        {
            "tokens": k * 1000,
            "name": name,
            "run": run,
            "encode_s": e * k,
            "decode_s": d * k,
            "bytes": mb * k * 1e6,
            "peak_bytes": 0,
            "fails_on": "",
        }
        for name, (e, d, mb) in costs.items()
        for k in (1, 4)
        for run in (0, 1)
    )
    assert wire.rates(sweep).loc[0, ["name", "ms_per_1k"]].tolist() == ["stdlib-json", pytest.approx(5000)]
    final = trajectory(sweep, tokens=4000, turns=4).query("name == 'stdlib-json' and turn == 4")
    assert final["cpu_s"].tolist() == pytest.approx([(1 + 2 + 3 + 4) * (3 + 1 + 2), 4 * (3 + 1 + 2)])
    assert final["trajectories_per_s"].tolist() == pytest.approx([1 / 30, 1 / 12])
    found = wire.findings(sweep)
    assert found.numbers.break_even_gbps == pytest.approx(4e6 * 8 / 4 / 1e9)
    assert "generated_ids" in found


def test_the_quoted_ratio_rests_on_warm_runs_at_the_usual_length(monkeypatch):
    """Today's codec takes 2 s and the frame 40 ms, but each one's first trip at a length takes half as long again."""
    frame, seen, clock = wire.default_codecs(WIDE)[-1], set(), SimpleNamespace(now=0.0)

    def taking(name, seconds):
        def encode(sample):
            clock.now += seconds * (1 if (name, len(sample.routing)) in seen else 1.5)
            seen.add((name, len(sample.routing)))
            return frame.encode(sample)

        return replace(frame, name=name, encode=encode)

    monkeypatch.setattr("servebench_lib.wire.trips.time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr("servebench_lib.wire.measurement.USUAL_TOKENS", 50)
    codecs = [taking("stdlib-json", 2), taking("frame", 0.04)]
    sweep = wire.time_codecs([60, 200], WIDE, codecs=codecs, progress=False)
    assert sweep.query("name == 'stdlib-json'").groupby("tokens").size().to_dict() == {60: 3, 200: 1}
    numbers = wire.findings(sweep).numbers
    assert numbers.codec_tokens == 60
    assert numbers.speed_ups["frame"] == 50


def test_a_trip_that_pays_for_fresh_memory_is_not_the_codecs_time(monkeypatch):
    """The frame takes 35 ms, but 120 ms just after another codec."""
    frame, clock = wire.default_codecs(WIDE)[-1], SimpleNamespace(now=0.0, last="")

    def taking(name, warm_s, cold_s):
        def encode(sample):
            clock.now, clock.last = clock.now + (warm_s if clock.last == name else cold_s), name
            return frame.encode(sample)

        return replace(frame, name=name, encode=encode)

    monkeypatch.setattr("servebench_lib.wire.trips.time", SimpleNamespace(perf_counter=lambda: clock.now))
    codecs = [taking("frame", 0.035, 0.12), taking("stdlib-json", 1, 1)]
    sweep = wire.time_codecs([60], WIDE, codecs=codecs, progress=False)
    assert sweep.query("name == 'frame'")["encode_s"].tolist() == pytest.approx([0.035] * 3)


def test_saved_results_are_redrawn_without_measuring(tmp_path):
    first, again, other = (
        wire.remembered(tmp_path, wire.time_codecs, [n, 90], WIDE, progress=False) for n in (40, 40, 50)
    )
    pd.testing.assert_frame_equal(first, again)
    assert 50 in set(other["tokens"]) and again.attrs["versions"]["numpy"] == np.__version__
    assert "synthetic" in wire.plot_cost_curve(again).texts[-1].get_text()
    assert again.groupby("name")["fails_on"].first()[["orjson", "frame"]].tolist() == ["-inf log-prob", ""]


def test_the_real_path_starts_and_stops_its_server():
    http = wire.time_http(300, repeats=1, progress=False).set_index("name")
    assert http["bytes"]["default JSON"] > 5 * http["bytes"]["frame"] and (http["latency_s"] > 0).all()
    assert not [child for child in psutil.Process().children() if "servebench_lib.core.loopback" in child.cmdline()]


def test_the_command(cli):
    out = cli("wire", "--tokens", 200, "--repeats", 1, "--json")[1]
    assert out["uint8_bytes"] == 199 * 61 * 8 and out["body_bytes"] > out["routing_bytes"] > 5 * out["uint8_bytes"]
    assert len(out["paths"]) == 4 and {"stdlib-json", "vllm-npy", "frame"} <= {codec["name"] for codec in out["codecs"]}


def test_five_codecs_are_timed_and_the_json_ones_are_flagged():
    sweep = wire.time_codecs([400], progress=False)
    found = wire.findings(sweep)
    assert sweep["name"].nunique() == 5
    assert found.numbers.chosen in ("frame", "msgpack")
    assert "lossy" in found
    assert "generated_ids" not in found


@pytest.mark.parametrize(
    ("msgpack_s", "fails_on", "chosen", "codes"),
    [
        ([0.7, 0.9], "", "msgpack", []),
        ([0.7, 1.1], "", "frame", ["close_call"]),
        ([1.5, 1.6], "", "frame", []),
        ([0.7, 0.9], "NaN", "frame", ["lossy"]),
    ],
)
def test_the_frame_is_recommended_unless_a_lossless_codec_beats_it_in_every_run(msgpack_s, fails_on, chosen, codes):
    rows = [("frame", time_s, "") for time_s in (1.0, 1.4)] + [("msgpack", time_s, fails_on) for time_s in msgpack_s]
    sweep = pd.DataFrame(rows, columns=["name", "encode_s", "fails_on"]).assign(tokens=100, decode_s=0.0, bytes=1)
    found = wire.findings(sweep)
    assert found.numbers.chosen == chosen
    assert found.caveats["code"].tolist() == codes


@pytest.mark.parametrize(
    ("threaded_s", "effect"),
    [
        ([0.1, 0.2, 0.3], "helps"),
        ([0.7, 0.8, 0.9], "helps only a little"),
        ([0.1, 0.2, 1.05], "no clear difference"),
        ([0.1], "no clear difference"),
    ],
)
def test_a_thread_helps_only_if_three_runs_show_it(threaded_s, effect):
    rows = [(IN_THREAD, stall_s) for stall_s in threaded_s] + [(DEFAULT_JSON, stall_s) for stall_s in (1.0, 1.1, 1.2)]
    assert thread_effect(pd.DataFrame(rows, columns=["name", "client_stall_s"])) == effect


def test_peak_memory_without_glibc(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", Mock(side_effect=OSError))
    frame = wire.default_codecs(WIDE)[-1]
    hungry = replace(frame, encode=lambda sample: np.ones(10**7).any() and frame.encode(sample))
    assert check_lossless(hungry, wire.build_sample(10, WIDE))[1]["peak_bytes"] == pytest.approx(8e7, rel=0.01)
    assert not tracemalloc.is_tracing()


@pytest.mark.parametrize("flags", [["--all-codecs"], ["--turns", 3], ["--sizes-only"]], ids=lambda flags: flags[0])
def test_the_command_fits_one_screen(cli, flags):
    status, out, _ = cli("wire", "--tokens", 100, "--repeats", 2, *flags)
    assert status == 0
    assert 5 < len(out.splitlines()) <= 45
    assert max(map(len, out.splitlines())) <= 115
