import json
from itertools import count

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

import servebench_lib as sb
from servebench_lib import balance as b

STEP = b.StepTime(1.0, 1 / 64)  # exact in binary, so both simulators see the same instants
RECORDERS = (b.BatchSizeBalancednessRecorder, b.AttentionComputeBalancednessRecorder, b.AvgBatchSizeRecorder)


def use(running):
    groups = [r["group"] for r in running]
    return sum(
        r["length"] - r["prefix_length"] * bool(r["group"] and r["group"] in groups[:i]) for i, r in enumerate(running)
    )


def step_by_step(rows, ranks, capacity, stop, max_steps, by_tokens):
    """The rules in docs/balance.md, one step at a time. Gives each step's loads and each latency."""
    coming = [row | {"length": row["input_length"], "made": 0} for row in rows]
    everyone, now, loads, sent = list(coming), 0.0, [], count()
    queues, running = [[] for _ in range(ranks)], [[] for _ in range(ranks)]
    while True:
        while coming and coming[0]["arrival_s"] <= now:
            held = [(sum(r["length"] for r in q + run), len(q + run)) for q, run in zip(queues, running, strict=True)]
            queues[held.index(min(held)) if by_tokens else next(sent) % ranks].append(coming.pop(0))
        for queue, run in zip(queues, running, strict=True):
            while use(run) > capacity:
                queue.insert(0, run.pop())
            for request in list(queue):
                if use([*run, request]) <= capacity:
                    queue[:] = [r for r in queue if r is not request]
                    run.append(request)
        over = not any(queues + running) if stop == "all_done" else not all(queues)
        if len(loads) == max_steps or (over and not coming):
            return loads, [r.get("done", np.nan) - r["arrival_s"] for r in everyone]
        if not any(running):
            now = coming[0]["arrival_s"]
            continue
        now += STEP.base_s + STEP.per_token_s * max(sum(r["length"] for r in run) for run in running)
        for run in running:
            for r in run:
                r["length"], r["made"] = r["length"] + 1, r["made"] + 1
                if r["made"] >= r["output_length"]:
                    r["done"] = now
            run[:] = [r for r in run if "done" not in r]
        loads.append([(len(run), sum(r["length"] for r in run)) for run in running])


REQUEST = st.tuples(st.integers(0, 15), st.integers(0, 15), st.integers(0, 20), st.sampled_from([None, "a", "b"]))


@settings(max_examples=400)
@given(
    st.lists(REQUEST, min_size=1, max_size=30),
    st.integers(1, 3),
    st.integers(49, 90),
    st.sampled_from(["all_done", "exist_no_pending"]),
    st.none() | st.integers(0, 60),
    st.sampled_from([0, 0.25, 3]),
)
@pytest.mark.long
def test_it_equals_a_plain_implementation(requests, ranks, capacity, stop, max_steps, gap):
    rows = [
        {"input_length": p + q, "prefix_length": p, "output_length": out, "group": group, "arrival_s": i * gap}
        for i, (p, q, out, group) in enumerate(requests)
    ]
    by_tokens = gap == 0 and capacity % 2 == 0
    loads, latencies = step_by_step(rows, ranks, capacity, stop, max_steps, by_tokens)
    result = b.simulate(
        pd.DataFrame(rows),
        ranks=ranks,
        max_total_tokens=capacity,
        stop=stop,
        max_steps=max_steps,
        step_time=STEP,
        arrivals="trace" if gap else "all-at-once",
        router="total_tokens" if by_tokens else "round_robin",
    )
    assert result.steps == len(loads)
    assert np.dstack([result.loads.batch, result.loads.tokens]).tolist() == np.array(loads).tolist()
    assert result.requests["latency_s"].tolist() == pytest.approx(latencies, nan_ok=True)


@pytest.mark.parametrize("seed", range(20))
def test_a_crowded_rank_with_groups_equals_the_plain_implementation(seed):
    """In a long queue, some member of a running group fits the free tokens exactly."""
    rng = np.random.default_rng(seed)
    rows = [
        {"input_length": p + q, "prefix_length": p, "output_length": out, "group": group, "arrival_s": 0}
        for (p, q, out), group in zip(rng.integers(0, 40, (40, 3)).tolist(), [None, "a", "b", "c"] * 10, strict=True)
    ]
    loads, _ = step_by_step(rows, 1, 200, "all_done", None, by_tokens=False)
    result = b.simulate(pd.DataFrame(rows), ranks=1, max_total_tokens=200)
    assert np.dstack([result.loads.batch, result.loads.tokens]).tolist() == np.array(loads).tolist()


def test_it_gives_sglangs_results(shared):
    for case in json.loads((shared / "data/schedule-cases.json").read_text()):
        options = {name: case[name] for name in ("ranks", "max_total_tokens", "stop", "max_steps", "router")}
        result = b.simulate(pd.DataFrame(case["requests"]), **options)
        assert result.steps == case["steps"]
        assert {key: result.summary[key] for key in case["summary"]} == pytest.approx(case["summary"], 1e-12)


def test_recorders_agree_with_the_array_functions():
    work = b.shared_prefix_requests(4, 10, 50, 40, 30, range_ratio=0.3)
    recorders = [make() for make in RECORDERS]
    plain = b.simulate(work, ranks=3, max_total_tokens=300).summary
    b.simulate(work, ranks=3, max_total_tokens=300, recorders=recorders)
    recorded = {key: value for recorder in recorders for key, value in recorder.get_summary().items()}
    assert len(recorded) == 7 and recorded == pytest.approx({key: plain[key] for key in recorded})


def test_metric_edge_cases():
    empty = [make().get_summary() for make in RECORDERS]
    assert empty == [
        {"batch_size_balancedness_mean": 0.0},
        {"attention_compute_balancedness_mean": 0.0},
        {"avg_batch_size": 0.0},
    ]
    recorder = b.BalancednessRecorder("x", float)
    for step, values in enumerate(([], [0, 0], [10_000, 2000])):
        recorder.on_step_end(step, values)
    assert recorder.get_summary() == pytest.approx({"x_mean": 2.6 / 3, "x_min": 0.6, "x_max": 1})
    summary = b.summarise([[0, 0], [10, 2], [1, 1]], "x")
    assert (summary["x_mean"], summary["x_work_weighted"], summary["x_waiting_share"]) == pytest.approx(
        (2.6 / 3, 7 / 11, 4 / 11)
    )


@pytest.mark.parametrize(("age_s", "seen"), [(0, (0, 0)), (2.5, (1, 13)), (9, (1, 10))])
def test_a_stale_report_shows_the_past_plus_own_dispatches(age_s, seen):
    views = []

    def spy(request, loads, rng):
        views.append((loads.requests[0], loads.tokens[0]))
        assert not hasattr(request, "output_length")
        return 0

    work = pd.DataFrame({"input_length": [10, 1], "output_length": [5, 1], "arrival_s": [0, 6.0]})
    b.simulate(
        work, ranks=1, max_total_tokens=99, router=spy, arrivals="trace", step_time=b.StepTime(1, 0), report_age_s=age_s
    )
    assert views == [(0, 0), seen]


def test_waiting_and_throughput_worked_by_hand():
    work = pd.DataFrame({"input_length": [8, 8], "output_length": [2, 3]})
    result = b.simulate(work, ranks=1, max_total_tokens=10, step_time=b.StepTime(1, 0))
    assert result.requests["wait_s"].tolist() == [0, 2] and result.summary["tokens_per_s"] == 1


def test_sticky_keeps_groups_together():
    work = b.shared_prefix_requests(12, 5, 50, 10, 5)
    ranks = b.simulate(work, ranks=4, max_total_tokens=999, router="sticky").requests["rank"]
    assert ranks.groupby(work["group"]).nunique().eq(1).all() and ranks.nunique() > 1


@pytest.mark.parametrize("stop", ["all_done", "exist_no_pending"])
def test_a_request_that_outgrows_the_rank_is_an_error(stop):
    work = pd.DataFrame({"input_length": [5, 8, 11], "output_length": [1, 4, 1]})
    with pytest.raises(sb.InputError, match="request 2 grows to 11 tokens"):
        b.simulate(work, ranks=1, max_total_tokens=10, stop=stop)


def test_hash_groups_only_on_request(write, cli):
    hashes = [[0, 1, 2, 3], [0, 1, 2, 4], [0, 5, 6, 7]]
    path = write([{"timestamp": 0, "input_length": 2000, "output_length": 4, "hash_ids": ids} for ids in hashes])
    assert b.as_workload(sb.load_requests(path), hash_groups=True)["prefix_length"].tolist() == [1536, 1536, 0]
    command = ("balance", path, "--ranks", 1, "--max-total-tokens", 2600, "--json")
    assert (cli(*command)[1]["steps"], cli(*command, "--hash-groups")[1]["steps"]) == (12, 8)


def test_a_recommendation_leads_with_the_traces_own_rate():
    requests = sb.load_requests(sb.sample("workload.csv"))[:600]
    study = sb.balance.study(requests, ranks=[2], loads=[0.9], seeds=3, routers=["round_robin", "total_tokens"])
    own, means = study.sweep[study.sweep["own_rate"]], study.routers.set_index("router")["latency_mean_s"]
    steps = (requests["output_length"] * (requests["input_length"] + requests["output_length"] / 2)).sum()
    assert own["load"].iloc[0] == pytest.approx(steps * 0.04 / 2e6 / np.ptp(requests["t_proxy_recv"]), rel=0.01)
    assert study.findings.numbers.own_rate and [row["load"] for row in study.findings.numbers.by_load] == [0.9]
    assert study.findings.numbers.latency_change.value == pytest.approx(means[study.router] / means.iloc[0] - 1)
