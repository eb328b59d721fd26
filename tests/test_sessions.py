"""Sessions and RL steps, against hand-worked cases and SimPy engines with a cache of blocks."""

import json
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from agent_system import ENGINE, Fleet, serve_sessions, session_traffic
from sessions import TOLERANCES, measured, one_study
from system import read

import servebench_lib as sb
from servebench_lib.engine.simulation import simulate
from servebench_lib.engine.system import Engine, Pool, StepCost, System, Workload

BUSY = Fleet(kv_cache_tokens=60_000)
SCATTERED = Fleet(replicas=3, kv_cache_tokens=60_000)
DRIVEN = Fleet(replicas=2, kv_cache_tokens=900_000, router="affinity", reply_per_token_s=4e-5)
COLUMNS = [
    "session_id",
    "decode_worker",
    "input_length",
    "cache_hit",
    "t_proxy_recv",
    "t_first_token",
    "t_done",
    "tool_s",
]
TURNS = pd.DataFrame(
    [
        ("a", "w0", 1000, 0, 0.5, 1.5, 3.5, 1),
        ("a", "w0", 3000, 400, 5.5, 6.5, 9.5, 2),  # 600 were evicted
        ("a", "w1", 4000, 0, 12.5, 13.5, 14.5, 0),  # 3,000 are on the other worker
        ("b", "w1", 2000, 0, 1.5, 3.5, 4.5, 1),
        ("b", "w1", 500, 500, 6.5, 7.5, 8.5, 0),  # its history was cut
    ],
    columns=COLUMNS,
)


@cache
def dump_of(fleet, per_s, count=50):
    return serve_sessions(fleet, session_traffic(count, per_s, seed=2))


@cache
def budget_of(fleet, per_s, count=50):
    return sb.explain(read(dump_of(fleet, per_s, count)))


def assert_close(prediction, run):
    for key, true in measured(read(run)).items():
        found = getattr(prediction, key.removeprefix("ttft_"))
        error = abs(found - true) if key == "hit_rate" else max(found / true, true / found)
        assert error <= TOLERANCES[key], (key, found, true)


def test_hits_misses_and_time_by_hand(cli, write):
    found = cli("explain", write(TURNS.sample(frac=1, random_state=0).to_csv(), "run.csv"), "--json")[1]["sessions"]
    assert (found["count"], found["session_p50_s"], found["makespan_s"]) == (2, 10.5, 14)
    assert [found["hit_rate"], found["achievable_hit_rate"]] == pytest.approx([900 / 10_500, 4500 / 10_500])
    assert found["misses"] == pytest.approx(
        {"new": 6000 / 9600, "evicted": 600 / 9600, "routed_elsewhere": 3000 / 9600}
    )
    assert found["time"] == pytest.approx({"ttft": 6 / 21, "decode": 8 / 21, "between_turns": 7 / 21})
    assert found["tool_share"] == pytest.approx(4 / 21)


@pytest.mark.parametrize(
    ("lacking", "code"),
    [
        (["cache_hit"], "no_cache_hits"),
        (["cache_hit", "input_length"], "no_lengths"),
        (["decode_worker"], "no_cache_workers"),
    ],
)
def test_a_file_with_fewer_columns_gives_the_rest_and_says_what_to_log(write, lacking, code):
    path = write(TURNS.drop(columns=lacking).rename(columns={"session_id": "user"}).to_csv(), "run.csv")
    found = sb.sessions.analyse(sb.load_requests(path, fields={"session_id": "user"})).findings
    assert code in found and math.isnan(found.numbers.misses["evicted"])
    assert found.numbers.time["decode"] == pytest.approx(8 / 21)


def test_ids_whose_requests_overlap_are_no_sessions():
    run = sb.load_requests(sb.sample("one_server.csv"))
    assert sb.sessions.analyse(run.assign(session_id="one tenant")).sessions is None


@pytest.mark.parametrize(
    ("host_tokens", "uncached", "first"),
    [(0, [100, 100, 80], 3.35), (1000, [100, 100, 20], 2.81)],
)
def test_a_turn_follows_the_last_and_finds_what_was_not_evicted(host_tokens, uncached, first):
    """The second session leaves the first 40 of its 100 tokens. The host tier reloads the other 60 in 0.06 s."""
    cost = StepCost(per_prefill_token_s=0.01, step_s=0.0)
    engine = Engine(cost, kv_cache_tokens=140, host_cache_tokens=host_tokens, host_per_token_s=0.001)
    follows = np.array([False, True, False])
    workload = Workload.of(
        [0, 1.55, 1.2], [100, 120, 100], 1, session=[0, 0, 1], follows=follows, reusable=[0, 100, 0], shared_tokens=0
    )
    stamps = simulate(System(Pool(engine)), workload)
    assert stamps.uncached[[0, 2, 1]].tolist() == uncached
    assert [stamps.arrived[1], stamps.first[1]] == pytest.approx([2.55, first])


def test_the_cache_size_is_found_and_a_larger_one_is_predicted():
    budget = budget_of(BUSY, 0.3)
    assert budget.engine["kv_cache_tokens"] == pytest.approx(BUSY.kv_cache_tokens, rel=0.05)
    assert "hit rate" in budget.headline and budget.sessions.misses["routed_elsewhere"].value == 0
    [larger] = sb.capacity.what_if(budget, kv_cache_tokens=180_000).predictions
    assert_close(larger, dump_of(replace(BUSY, kv_cache_tokens=180_000), 0.3))


def test_a_step_that_evicts_every_history_shows_its_cache_by_its_waits():
    cramped = Fleet(kv_cache_tokens=40_000)
    budget = budget_of(cramped, math.inf)
    by_hits = budget.pipeline.session_cache.tokens
    assert by_hits.low < cramped.kv_cache_tokens < by_hits.high / 1.2
    assert budget.engine["kv_cache_tokens"] == pytest.approx(cramped.kv_cache_tokens, rel=0.1)
    assert budget.pipeline.steps.cost.step_s == pytest.approx(ENGINE.step_s, rel=0.15)
    [larger] = sb.capacity.what_if(budget, replicas=2).predictions
    assert_close(larger, dump_of(replace(cramped, replicas=2), math.inf))


def test_a_router_that_scatters_sessions_is_told_to_keep_them_and_that_is_the_systems_merit(cli, write):
    after = dump_of(replace(SCATTERED, router="affinity"), 0.3)
    advice = sb.capacity.what_if(budget_of(SCATTERED, 0.3))
    assert (budget_of(SCATTERED, 0.3).sessions.router, advice.advice) == ("round-robin", "router=affinity")
    assert_close(advice.leading, after)
    paths = [write(run.to_csv(), name) for run, name in ((dump_of(SCATTERED, 0.3), "a.csv"), (after, "b.csv"))]
    status, out, _ = cli("compare", *paths, "--fail-if-worse", "--json")
    assert (status, out["verdict"], out["changed"]) == (0, "better", ["system"]) and "hit rate rose" in out["headline"]


def test_a_cache_that_an_earlier_run_warmed_is_not_comparable():
    cold = dump_of(SCATTERED, 0.3)
    warm = cold.assign(cache_hit=np.maximum(cold["cache_hit"], cold["input_length"] * 0.9).astype(int))
    warm["t_first_token"] = warm["t_proxy_recv"] + (cold["t_first_token"] - cold["t_proxy_recv"]) / 4
    assert not sb.compare.compare_runs(read(cold), read(warm)).comparable


def test_a_cache_that_never_evicted_gives_a_lower_bound_and_an_interval_that_holds_any_larger_one():
    roomy = Fleet(kv_cache_tokens=2_000_000)
    budget = budget_of(roomy, 0.1)
    assert budget.engine["basis"]["kv_cache_tokens"] == "lower bound"
    [busier] = sb.capacity.what_if(budget, traffic=3).predictions
    truth = measured(read(dump_of(roomy, 0.3)))
    assert busier.at_worst and busier.p50_low_s < truth["ttft_p50_s"] < busier.p50_s
    assert not sb.capacity.what_if(budget, traffic=0.5).predictions[0].at_worst


def test_many_hits_without_session_ids_get_no_prediction_that_would_move_them():
    budget = sb.explain(read(dump_of(Fleet(kv_cache_tokens=2_000_000), 0.1).drop(columns="session_id")))
    for change in ({"traffic": 2}, {"replicas": 2}, {"kv_cache_tokens": 90_000}, {"router": "affinity"}):
        assert "session_id" in sb.capacity.what_if(budget, **change).predictions[0].declined
    assert sb.capacity.what_if(budget, max_num_batched_tokens=512).made


@pytest.mark.long
def test_an_rl_step_that_waits_for_its_driver_is_not_told_to_add_replicas():
    budget = budget_of(DRIVEN, math.inf)
    advice = sb.capacity.what_if(budget)
    assert (advice.optimize, advice.advice) == ("makespan", "parallel_replies")
    [doubled] = [each for each in advice.made if each.lever == "replicas=4"]
    assert_close(doubled, dump_of(replace(DRIVEN, replicas=4), math.inf))
    free = measured(read(dump_of(replace(DRIVEN, reply_per_token_s=0), math.inf)))
    assert advice.leading.makespan_s == pytest.approx(free["makespan_s"], rel=0.15)
    summary = sb.summarise(budget, advice)
    assert "outside the engine" in summary.headline and "more replicas would not help" in summary.headline
    bill = summary.findings.numbers.payloads.set_index("fix")["gb"]
    tokens = (dump_of(DRIVEN, math.inf)[["input_length", "output_length"]]).to_numpy().sum()
    assert bill["today"] == pytest.approx(sb.wire.field_sizes(10_000)["bytes"].sum() * tokens / 1e13, rel=0.02)
    ends_s = np.sort(dump_of(DRIVEN, math.inf).groupby("session_id")["t_done"].max())
    assert budget.sessions.tail_share == pytest.approx(1 - ends_s[44] / ends_s[-1])


@pytest.mark.long
def test_more_traffic_thrashes_the_cache_and_a_plan_finds_where():
    fleet = Fleet(kv_cache_tokens=80_000)
    budget = sb.explain(read(dump_of(fleet, 0.12, 100)), ran_with={"kv_cache_tokens": 80_000})
    assert_close(sb.capacity.what_if(budget, traffic=4).predictions[0], dump_of(fleet, 0.48, 100))
    plan = sb.capacity.plan(budget, slo_ttft_s=2, progress=False)
    onset = plan.thrash_sessions_per_s.value
    light, below, above = (1 - measured(read(dump_of(fleet, onset * k, 200)))["hit_rate"] for k in (0.2, 0.7, 1.4))
    assert below < 1.5 * light < above
    assert plan.max_sessions_per_s.value == pytest.approx(
        plan.max_requests_per_s.value * 100 / len(budget.requests), rel=0.1
    )


@pytest.mark.long
def test_a_plan_that_changes_only_the_router_draws_its_curve():
    budget = budget_of(SCATTERED, 0.3)
    sticky_s = read(dump_of(replace(SCATTERED, router="affinity"), 0.3))["ttft_s"].quantile(0.9)
    plan = sb.capacity.plan(budget, slo_ttft_s=1.5 * sticky_s, progress=False)
    option = plan.options.iloc[0]
    point = plan.curve[plan.curve["system"] == option["change"]].set_index("traffic").loc[1]
    assert (option["router"], option["replicas"]) == ("affinity", 3)
    assert point["ttft_s"] == pytest.approx(sticky_s, rel=0.3)


def test_the_cache_curve_needs_no_hashes_and_passes_through_the_run():
    run = read(dump_of(BUSY, 0.3))
    fitted_tokens = sb.capacity.cache_curve(run).fitted_tokens
    assert fitted_tokens == pytest.approx(BUSY.kv_cache_tokens, rel=0.1)
    curve = sb.capacity.cache_curve(run, capacities=[fitted_tokens, 1e9])
    roomy = measured(read(dump_of(replace(BUSY, kv_cache_tokens=10**9), 0.3)))["hit_rate"]
    assert curve.observed.value == pytest.approx(measured(run)["hit_rate"])
    assert curve.curve["hit_rate"].tolist() == pytest.approx([curve.observed.value, roomy], abs=0.03)


def test_the_real_runs(shared):
    for path in (shared / "data/aiperf").iterdir():
        sessions = sb.sessions.analyse(sb.load_requests(path)).sessions
        assert sessions.wastes_the_cache == ("round_robin" in path.name)
        if sessions.wastes_the_cache:
            assert [sessions.hit_rate.value, sessions.achievable_hit_rate.value] == pytest.approx(
                [0.124, 0.53], abs=0.02
            )
    truth = json.loads((shared / "data/agents/truth.json").read_text())
    step = sb.capacity.what_if(sb.explain(sb.load_requests(shared / "data/agents/rl_step.csv.gz")))
    assert step.leading.makespan_s == pytest.approx(truth["rl_step, no encoding"]["makespan_s"], rel=0.12)


def test_a_study_of_another_simulator(shared):
    settings = {
        "kv_cache_tokens": 196_608,
        "host_cache_tokens": 1_572_864,
        "host_gbps": 200,
        "kv_bytes_per_token": 131_072,
    }
    rows = pd.DataFrame(one_study(shared / "data/aisimulate", "thrash", settings))
    assert rows["cache"].between(0.9, 1.1).all() and rows["hit_rate"].abs().max() < 0.08
    assert rows["ttft_p50_s"].between(1 / 1.5, 1.5).all() and rows["makespan_s"].between(0.88, 1.12).all()
