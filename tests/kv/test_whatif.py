"""Predictions against reruns of the SimPy system, which shares no code with the simulator."""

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


def kv_times(system):
    return read(simulate(system)[0])["kv_s"]


def predict(system, **changes):
    return sb.kv.what_if(sb.kv.diagnose(read(simulate(system)[0])), **changes)


def test_with_a_full_kv_cache_only_a_larger_one_removes_the_tail():
    system = with_cause("decode_memory", 3, fastest_per_s=1)
    _, _, faster_s, larger_s = predict(system, link_speed=2, decode_memory=2, separately=True).table["kv_p99_s"]
    assert larger_s == pytest.approx(kv_times(replace(system, capacity=2 * system.capacity)).quantile(0.99), rel=0.15)
    halved = replace(system, copy_s_per_1k=system.copy_s_per_1k / 2)
    assert faster_s == pytest.approx(kv_times(halved).quantile(0.99), rel=0.15) and faster_s > 2 * larger_s


@pytest.mark.parametrize("cause", ["shared_link", "serial_link"])
def test_more_traffic_and_unsent_prefixes_are_predicted(cause):
    system = with_cause(cause, 3, fastest_per_s=1)
    _, _, unsent_s, busier_s = predict(system, traffic=1.2, skip_cached=True, separately=True).table["kv_p50_s"]
    assert unsent_s == pytest.approx(kv_times(replace(system, sends_cached=False)).median(), rel=0.1)
    # This near to saturation, two reruns that differ only in their noise are a fifth apart.
    busier = [kv_times(replace(system, per_s=1.2 * system.per_s, rerun=rerun)).median() for rerun in (False, True)]
    assert busier_s == pytest.approx(sum(busier) / 2, rel=0.15)


def test_saturation_is_where_the_work_fills_the_link():
    system = with_cause("serial_link", 3, fastest_per_s=1)
    dump, seconds = simulate(system)
    busy = (seconds["copy"] - system.setup_s).sum() / dump["t_proxy_recv"].max()
    result = predict(system, traffic=2)
    assert result.prediction()["saturates_at"] == pytest.approx(1 / busy, rel=0.05)
    assert "overloaded" in result.findings


def test_it_is_a_view_of_the_prediction_in_capacity():
    budget = sb.explain(sb.load_requests(sb.sample()))
    view = sb.kv.what_if(sb.kv.diagnose(budget), link_speed=2).prediction()
    assert view["ttft_p50_s"] == sb.capacity.what_if(budget, link_speed=2).made[0].p50_s


@pytest.mark.parametrize(
    ("cause", "change"), [("unexplained", "link_speed"), ("worker_stall", "link_speed"), ("size", "traffic")]
)
def test_it_declines_what_the_data_cannot_support(cause, change):
    result = sb.kv.what_if(sb.kv.diagnose(sb.kv.synthetic_dump(cause)), **{change: 2})
    assert result.prediction() is None and result.table["declined"].iloc[-1] in result.headline


def test_it_declines_when_the_simulation_misses(monkeypatch):
    diagnosis = sb.kv.diagnose(sb.kv.synthetic_dump("shared_link"))
    monkeypatch.setattr(ProcessorSharing, "add", lambda link, job, seconds: link._on_done(job))
    result = sb.kv.what_if(diagnosis, link_speed=2)
    measured_s, unchanged_s, _ = result.table["kv_p50_s"]
    assert result.prediction() is None and unchanged_s < measured_s / 2


def test_less_memory_is_declined_when_none_was_short():
    assert sb.kv.what_if(sb.kv.diagnose(sb.kv.synthetic_dump("size")), decode_memory=0.01).prediction() is None


def test_a_faster_link_frees_memory_sooner():
    troubles = {"link": "shared", "capacity": 260_000, "in_place_s_per_1k": 0.1}
    before, after = (read(simulate(System(copy_s_per_1k=cost, **troubles))[0]) for cost in (0.06, 0.03))
    predicted = sb.kv.what_if(sb.kv.diagnose(before), link_speed=2).prediction()
    assert predicted["kv_p50_s"] == pytest.approx(after["kv_s"].median(), rel=0.1)
