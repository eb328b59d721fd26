from dataclasses import replace

import pytest
from system import System, read, simulate, with_cause

import servebench_lib as sb
from servebench_lib.engine.link import ProcessorSharing


@pytest.mark.parametrize("cause", ["size", "shared_link", "serial_link", "blocks", "slow_worker", "decode_memory"])
def test_a_faster_link_is_predicted(cause):
    system = with_cause(cause, 3, fastest_per_s=1)
    before, after = (read(simulate(replace(system, copy_s_per_1k=system.copy_s_per_1k / k))[0]) for k in (1, 2))
    predicted, truth = sb.kv.what_if(sb.kv.diagnose(before), link_speed=2).prediction(), after[after["offloaded"]]
    assert predicted["kv_p50_s"] == pytest.approx(truth["kv_s"].median(), rel=0.1)
    assert predicted["ttft_p50_s"] == pytest.approx(truth["ttft_s"].median(), rel=0.1)


def test_under_memory_pressure_capacity_is_the_lever():
    dumps = [sb.kv.synthetic_dump("decode_memory", utilisation=0.9, capacity_tokens=c) for c in (140_000, 280_000)]
    tails = sb.kv.what_if(sb.kv.diagnose(dumps[0]), link_speed=2, decode_memory=2, separately=True).table["kv_p99_s"]
    assert tails[3] == pytest.approx(dumps[1]["kv_s"].quantile(0.99), rel=0.15) and tails[2] > 2 * tails[3]


def test_saturation_is_where_the_work_fills_the_link():
    dump = sb.kv.synthetic_dump("serial_link")
    busy = dump.loc[dump["offloaded"], "input_length"].sum() * 21e-6 / dump["t_prefill_done"].max()
    result = sb.kv.what_if(sb.kv.diagnose(dump), traffic=2)
    assert result.prediction()["saturates_at"] == pytest.approx(1 / busy, rel=0.05)
    assert "past saturation" in str(result.findings)


@pytest.mark.parametrize(
    ("cause", "change"), [("unexplained", "link_speed"), ("worker_stall", "link_speed"), ("size", "traffic")]
)
def test_it_declines_what_the_data_cannot_support(cause, change):
    result = sb.kv.what_if(sb.kv.diagnose(sb.kv.synthetic_dump(cause)), **{change: 2})
    assert result.prediction() is None and "No prediction" in str(result.findings)


def test_it_declines_when_the_simulation_misses(monkeypatch):
    diagnosis = sb.kv.diagnose(sb.kv.synthetic_dump("shared_link"))
    monkeypatch.setattr(ProcessorSharing, "add", lambda link, job, seconds: link._on_done(job))
    assert "does not match" in sb.kv.what_if(diagnosis, link_speed=2).findings["what_if"]


def test_less_memory_is_declined_when_none_was_short():
    assert sb.kv.what_if(sb.kv.diagnose(sb.kv.synthetic_dump("size")), decode_memory=0.01).prediction() is None


def test_a_faster_link_frees_memory_sooner():
    troubles = {"link": "shared", "capacity": 260_000, "in_place_s_per_1k": 0.1}
    before, after = (read(simulate(System(copy_s_per_1k=cost, **troubles))[0]) for cost in (0.06, 0.03))
    predicted = sb.kv.what_if(sb.kv.diagnose(before), link_speed=2).prediction()
    assert predicted["kv_p50_s"] == pytest.approx(after["kv_s"].median(), rel=0.1)
