"""Troubles that look like others, on the SimPy system, and fleets whose workers are not named."""

from dataclasses import replace

import pytest
from builders import seeds
from system import TROUBLES, System, read, simulate, troubled, with_cause

import servebench_lib as sb

pytestmark = pytest.mark.long


def test_time_that_may_not_be_the_links_promises_no_gain():
    for system in (with_cause("recompute", 0, 200, 1), System(transfers=200, copy_s_per_1k=0.08, in_place_setup_s=0)):
        budget = sb.explain(read(simulate(system)[0]))
        assert sb.capacity.what_if(budget, link_speed=2).made == []
        assert "t_copy_start" in str(sb.kv.diagnose(budget).findings)


def test_a_sequence_cap_is_not_memory():
    system = replace(with_cause("decode_slots", 0, 250, 1), slots=3, step_s=0.02)
    budget = sb.explain(read(simulate(system)[0]))
    doubled_s = read(simulate(replace(system, slots=6))[0]).query("offloaded")["ttft_s"].median()
    assert budget.limit == "max_num_seqs" and sb.capacity.what_if(budget, decode_memory=2).made[0].effect == "none"
    assert sb.capacity.what_if(budget, max_num_seqs=6).made[0].p50_s == pytest.approx(doubled_s, rel=0.1)


def test_polling_is_no_busy_worker_and_no_setup_cost():
    analysis = sb.kv.analyse(read(simulate(with_cause("polling", 0, 300, 1), named=False)[0]))
    assert analysis.diagnosis.cause == "polling" and "intercept_has_waits" in analysis.findings


@pytest.mark.parametrize("seed", seeds(1, 5))
@pytest.mark.parametrize("trouble", TROUBLES[1:])
def test_without_names_coincidences_find_the_trouble(trouble, seed):
    dump, seconds = simulate(replace(troubled(seed, (trouble,)), link_per_worker=True), named=False)
    shares, truth = sb.explain(read(dump)).parts["share"], seconds.sum() / seconds.sum().sum()
    assert shares.idxmax() == truth.idxmax() and (shares[truth.index[truth < 0.01]] < 0.05).all()


def test_an_unmapped_column_of_workers_is_found_and_a_tenant_is_not():
    dump = simulate(replace(troubled(1, ("busy",)), transfers=250))[0].rename(columns={"decode_worker": "routed_to"})
    dump.insert(0, "node_pool", ["a", "b", "c", "c"] * 100)
    assert "'routed_to' was taken as decode_worker" in str(sb.explain(read(dump)).findings)
    assert "was taken" not in str(sb.explain(read(dump.drop(columns="routed_to"))).findings)


def test_one_late_request_does_not_hide_memory():
    dump = sb.kv.synthetic_dump("decode_memory", seed=2, utilisation=0.9)
    late = dump.index[dump["offloaded"]][200]
    dump.loc[late, ["t_first_token", "t_done"]] += 60
    diagnosis = sb.kv.diagnose(read(dump.drop(columns=["kv_s", "ttft_s", "e2e_s", "decode_s"])))
    assert diagnosis.cause == "decode_memory" and dump["request_id"][late] in diagnosis.findings["stuck_request"]


def test_chance_loads_on_many_workers_are_no_saturation():
    system = System(transfers=400, decode_workers=32, prefill_workers=40, per_s=10, link="serial", copy_s_per_1k=0.044)
    [unchanged] = sb.capacity.what_if(sb.explain(read(simulate(system)[0])), prefill_speed=1.01).made
    assert unchanged.utilisation == pytest.approx(10 * 48 * 0.044 / 32, rel=0.2)


def test_a_cap_that_was_hardly_ever_reached_is_not_what_requests_wait_for():
    parts = sb.explain(read(simulate(replace(troubled(2005), slow_factor=1.8))[0])).parts["share"]
    assert parts["slot_wait"] == 0 and parts["memory_wait"] > 0.2


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1138, id="memory, then one serial link"),
        pytest.param(1065, id="memory, then a serial link a worker"),
        pytest.param(1230, id="memory, then a shared link, then a busy worker", marks=pytest.mark.long),
        pytest.param(1011, id="serial links alone", marks=pytest.mark.long),
        pytest.param(1068, id="a shared link alone", marks=pytest.mark.long),
        pytest.param(1439, id="a backlog that passes for setup", marks=pytest.mark.long),
        pytest.param(1247, id="a backlog beside a busy worker", marks=pytest.mark.long),
        pytest.param(1164, id="the copy, then memory, then a busy worker", marks=pytest.mark.long),
    ],
)
def test_without_names_memory_is_told_from_the_link_and_the_worker(seed):
    dump, seconds = simulate(troubled(seed), named=False)
    shares, truth = sb.explain(read(dump)).parts["share"], seconds.sum() / seconds.sum().sum()
    assert shares["memory_wait"] == pytest.approx(truth["memory_wait"], abs=0.1)
    assert (shares[truth.index[truth < 0.02]] < 0.05).all()


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(20557, id="behind a serial link"),
        pytest.param(20299, id="beside a busy worker", marks=pytest.mark.long),
        pytest.param(31480, id="where the copy passes for early setup", marks=pytest.mark.long),
    ],
)
def test_a_wait_for_memory_after_the_copy_is_not_one_before_a_copy_that_takes_no_time(seed):
    dump, seconds = simulate(troubled(seed))
    shares, truth = sb.explain(read(dump)).parts["share"], seconds.sum() / seconds.sum().sum()
    for part in ("memory_wait", "link_wait"):
        assert shares[part] == pytest.approx(truth[part], abs=0.1)


def test_the_link_is_not_blamed_because_better_models_were_refuted():
    dump, seconds = simulate(troubled(30605))
    assert sb.explain(read(dump)).parts["share"]["link_wait"] < seconds["link_wait"].sum() / seconds.sum().sum() + 0.1


def test_a_wait_that_the_budget_names_is_not_just_called_unexplained_where_a_prediction_is_declined():
    budget = sb.explain(read(simulate(System(transfers=300, capacity=150_000), named=False)[0]))
    assert budget.parts["share"]["unexplained"] < 0.1
    assert "too roughly to simulate" in sb.capacity.what_if(budget, link_speed=2).predictions[0].declined


def test_without_names_a_backlog_that_does_not_grow_with_size_is_no_shared_link():
    assert sb.explain(read(simulate(troubled(1136), named=False)[0])).parts["share"]["link_wait"] == 0


def test_in_few_transfers_polling_is_not_called_a_busy_worker():
    found = sb.kv.diagnose(read(simulate(with_cause("polling", 1008, 40))[0]))
    assert (found.cause, found.doubt, found.tied) == ("too_few", "tie", ("worker_stall", "polling"))
