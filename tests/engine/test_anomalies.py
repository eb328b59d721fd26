"""The residual check and the check of a fit, against faults in a plain step loop on SimPy."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from faults import CASES, HEALTHY, run_of
from plain_engine import serve, traffic
from system import read

import servebench_lib as sb
from servebench_lib.engine.simulation import simulate
from servebench_lib.engine.stalls import Stalls
from servebench_lib.engine.system import Engine, Pool, StepCost, System, Workload

FAULTS = ("first_replica_slowness", "others_ready_s", "cliff", "stall", "doubles_after_s", "front_end_per_token_s")


@cache
def budget_of(name):
    return sb.explain(run_of(CASES[name], seed=1))


def percentiles(run):
    tpot_s = run["decode_s"] / (run["output_length"] - 1)
    return {"p50_s": run["ttft_s"].median(), "tpot_p50_s": tpot_s.median(), "tpot_p90_s": tpot_s.quantile(0.9)}


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.kind])
def test_a_healthy_run_has_no_anomaly(name):
    assert budget_of(name).anomalies.empty


@pytest.mark.parametrize(
    "name",
    [
        name if name == "slow replica" else pytest.param(name, marks=pytest.mark.long)
        for name, case in CASES.items()
        if case.kind
    ],
)
def test_a_fault_leads_the_headline_and_the_run_is_predicted_without_it(name):
    case, budget = CASES[name], budget_of(name)
    anomaly = budget.anomalies.iloc[0]
    assert anomaly["kind"] == case.kind and anomaly["large"]
    assert budget.headline == f"{anomaly['label']}."
    result = sb.capacity.what_if(budget)
    assert result.advice == "fix_faults"
    fixed = replace(case.server, **{fault: getattr(HEALTHY, fault) for fault in FAULTS})
    truth = run_of(case._replace(server=fixed), seed=1)
    truth["ttft_s"] += case.server.front_end_per_token_s * truth["input_length"]  # more processes only end the queue
    expected = percentiles(truth)
    for key, value in expected.items():
        assert getattr(result.made[0], key) == pytest.approx(value, rel=0.15 if "tpot" in key else 0.3)


@pytest.mark.long
def test_the_size_of_each_fault_is_found():
    def facts(name):
        return budget_of(name).anomalies["facts"][0]

    assert "pod0" in budget_of("slow replica").headline
    assert facts("slow replica")["factor"] == pytest.approx(1.8, rel=0.05)
    assert facts("slow replica, not named")["share_of_requests"] == pytest.approx(1 / 3, abs=0.03)
    assert facts("cliff") == {"batch_size": 16, "added_s": pytest.approx(0.025, rel=0.15)}
    assert facts("short stalls")["length_s"] == pytest.approx(0.3, rel=0.15)
    assert facts("short stalls")["period_s"] == pytest.approx(1.5, rel=0.05)
    assert facts("late replicas")["ready_s"] == pytest.approx(15, abs=1)


def test_a_slow_value_of_a_column_is_shown_only_once_the_column_is_named():
    run = run_of(CASES["slow replica"], seed=1)
    run = run.assign(
        adapter=run["decode_worker"], decode_worker=pd.Series(pd.NA, run.index, run["decode_worker"].dtype)
    )
    [anomaly] = sb.explain(run).anomalies.to_dict("records")
    assert (anomaly["kind"], anomaly["column"], anomaly["value"]) == ("column", "adapter", None)
    assert sb.explain(run, by="adapter").anomalies["value"].tolist() == ["pod0"]


def test_ranks_in_lockstep_wait_for_each_others_prompts():
    engine = Engine(StepCost(step_s=0.01, per_prefill_token_s=0.001))
    workload = Workload.of([0, 0.045], [10, 100], [11, 1], decode_worker=np.array([0, 1]))
    apart, together = (simulate(System(Pool(engine, 2, lockstep=each)), workload) for each in (False, True))
    assert apart.done == pytest.approx([0.12, 0.155])
    assert together.done == pytest.approx([0.22, 0.16])  # the prompt joins at 0.05, and that step takes 0.11 s


def test_a_stall_delays_what_it_meets_and_repeats():
    system = System(Pool(Engine(StepCost(step_s=0.1))), stalls=Stalls(np.array([1.0]), np.array([1.5]), 10.0))
    stamps = simulate(system, Workload.of([0.75, 5, 11.2], 1, 4))
    assert stamps.first == pytest.approx([0.85, 5.1, 11.6])
    assert stamps.done == pytest.approx([1.65, 5.4, 11.9])


def test_a_fit_that_misses_the_tail_predicts_nothing():
    run = serve(HEALTHY, traffic(300, 4))
    delayed = np.random.default_rng(0).random(len(run)) < 0.14
    run["t_proxy_recv"] -= 0.15 * delayed
    budget = sb.explain(read(run))
    baseline = sb.capacity.what_if(budget, replicas=2).baseline
    assert baseline.check["passed"].to_dict() == {
        "ttft_p50_s": True,
        "ttft_p90_s": False,
        "tpot_p50_s": True,
        "tpot_p90_s": True,
    }
    assert baseline.declined


@pytest.mark.parametrize("given", [4, 256])
def test_a_given_limit_that_the_run_contradicts_is_a_conflict(given):
    run = read(serve(replace(HEALTHY, max_num_seqs=12), traffic(200, 6)))
    budget = sb.explain(run, ran_with={"max_num_seqs": given})
    assert budget.to_dict()["conflicts"] == {"max_num_seqs": {"given": given, "seen": pytest.approx(12, abs=1)}}
    assert "setting_conflict" in budget.findings and budget.engine["max_num_seqs"] == 12
    assert sb.explain(run, ran_with={"max_num_seqs": 12}).to_dict()["conflicts"] == {}


def test_a_dump_that_lacks_outputs_or_its_first_requests_does_not_blame_prefill():
    run = serve(replace(HEALTHY, max_num_seqs=40), traffic(200, 16))
    no_outputs = sb.explain(read(run.drop(columns="output_length")))
    assert (no_outputs.limit, no_outputs.largest) == ("max_num_seqs", "slot_wait")
    assert sb.capacity.what_if(no_outputs).baseline.declined
    assert sb.explain(read(run[12:])).parts["share"]["slot_wait"] > 0.8


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("lockstep.csv", "stalls"),
        ("lpm.csv", "column"),
        ("router.csv", "front_end"),
        ("images.json", "front_end"),
        ("scale.csv", "worker"),
        ("images_mended.json", None),
        ("slow_pod_none_named.csv", None),
    ],
)
def test_rebuilt_bug_reports(shared, name, kind):
    found = sb.explain(sb.load_requests(shared / f"faults/engine/{name}.gz")).anomalies
    assert found["kind"].tolist() == [kind] * bool(kind)


@pytest.mark.long
def test_a_comparison_does_not_give_an_anomaly_the_ratio_of_another_difference(shared):
    runs = [sb.load_requests(shared / f"faults/engine/{name}.json.gz") for name in ("cliff_mended", "cliff")]
    assert "The system changed (candidate only: Steps take" in sb.compare.compare_runs(*runs).headline


def test_a_worker_with_a_slow_link_is_an_anomaly_and_its_repair_is_the_advice():
    summary = sb.summarise(sb.explain(sb.kv.synthetic_dump("slow_worker", transfers=200, slow_factor=3)))
    [anomaly] = summary.subject.anomalies.to_dict("records")
    assert (anomaly["kind"], anomaly["large"]) == ("worker", True)
    assert anomaly["facts"]["factor"] == pytest.approx(3, rel=0.05)
    assert summary.findings.numbers.advice == anomaly["lever"] == "mend_slow_worker"
    assert "d1" in summary.headline
