"""Predictions and plans against a SimPy system, and real runs, in which the change was really made."""

import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from capacity import changed, true_ttft_s
from plain_engine import Server, serve, traffic
from system import System, read, simulate, troubled

import servebench_lib as sb
from servebench_lib.capacity import outcomes
from servebench_lib.core.words import seconds
from servebench_lib.engine.link import ProcessorSharing

MIXED = replace(troubled(3, ("prefill", "memory", "link")), transfers=400, slow_factor=1.8)
QUIET = System(transfers=150, per_s=0.01)


@cache
def budget_of(system, named=True):
    return sb.explain(read(simulate(system, named=named)[0]))


def predict(budget, **levers):
    return sb.capacity.what_if(budget, **levers).predictions[0]


@pytest.mark.parametrize(
    "levers",
    [
        {"link_speed": 2},
        {"traffic": 0.7},
        {"decode_memory": 2},
        {"skip_cached": True},
        {"prefill_workers": MIXED.prefill_workers + 1},
        {"decode_workers": MIXED.decode_workers + 1},
        {"prefill_speed": 2},
        {"mend_slow_worker": True},
        {"offload_above": 20_000},
        {"link_speed": 3, "traffic": 1.2, "prefill_speed": 2},
    ],
    ids=str,
)
def test_a_lever_is_predicted(levers):
    p = predict(budget_of(MIXED), **levers)
    truth_s = true_ttft_s(replace(changed(MIXED, **levers), rerun=False), 0.5, both_routes="offload_above" in levers)
    assert p.p50_s == pytest.approx(truth_s, rel=0.15)
    assert p.p50_low_s < truth_s < p.p50_high_s


@pytest.mark.parametrize(
    ("system", "named", "levers", "reason"),
    [
        (QUIET, True, {"traffic": 3}, "no contention"),
        (QUIET, True, {"decode_memory": 0.5}, "never seen to run short"),
        (QUIET, True, {"mend_slow_worker": True}, "no worker was found to be slow"),
        (QUIET, True, {"fix_faults": True}, "no fault"),
        (QUIET, True, {"clients": 4}, "closed loop"),
        (QUIET, False, {"decode_workers": 4}, "names no decode workers"),
        (replace(QUIET, sends_cached=False, transfers=5), True, {"link_speed": 2}, "at least"),
        (MIXED, True, {"decode_memory": 0.01}, "would not fit"),
        (System(transfers=300, capacity=150_000), False, {"decode_memory": 2}, "is unexplained"),
    ],
)
def test_a_lever_with_no_evidence_is_declined(system, named, levers, reason):
    result = sb.capacity.what_if(budget_of(system, named), **levers)
    assert result.to_dict()["what_if"] is None and reason in result.headline


def test_nothing_is_predicted_when_the_simulation_misses(monkeypatch):
    budget = sb.explain(sb.load_requests(sb.sample()))
    monkeypatch.setattr(ProcessorSharing, "add", lambda link, job, seconds: link._on_done(job))
    assert "does not reproduce" in predict(budget, link_speed=2).declined


def closed_loop(clients, count=400):
    """Clients that think, and one server that takes prompts in turn."""
    rng, ready, free, rows = np.random.default_rng(0), np.arange(clients) * 0.1, 0.0, []
    for length in rng.integers(1000, 9000, count).tolist():
        client = ready.argmin()
        free = max(free, ready[client]) + length * 1e-4 * rng.lognormal(0, 0.05)
        rows.append({"input_length": length, "t_proxy_recv": ready[client], "t_first_token": free, "t_done": free + 1})
        ready[client] = free + 1 + rng.exponential(0.5)
    return read(pd.DataFrame(rows))


@pytest.mark.parametrize("clients", [2, 12])
def test_a_closed_loop_is_found_and_its_clients_wait_for_their_answers(clients):
    result, truth = sb.capacity.what_if(sb.explain(closed_loop(6)), clients=clients), closed_loop(clients)
    assert result.baseline.clients == 6 and "closed_loop" in result.findings
    assert result.made[0].p50_s == pytest.approx(truth["ttft_s"].median(), rel=0.1)
    assert result.made[0].requests_per_s == pytest.approx(len(truth) / truth["t_done"].max(), rel=0.1)


def test_more_clients_than_a_short_run_can_feed_are_as_uncertain_as_its_few_requests():
    """With 12 clients the server is never idle, so throughput is one over the mean prompt's cost."""
    short = closed_loop(6, count=40)
    p = predict(sb.explain(short), clients=12, closed_loop=6)
    standard_error = short["input_length"].sem() / short["input_length"].mean()
    long = predict(sb.explain(closed_loop(6)), clients=12, closed_loop=6)
    widths = [np.log(each.requests_per_s_high / each.requests_per_s_low) for each in (p, long)]
    assert widths[0] > widths[1] + standard_error / 2 and p.requests_per_s_low < 2 < p.requests_per_s_high


def test_a_usual_lever_that_moves_nothing_is_simulated_once(monkeypatch):
    budget, draws = budget_of(QUIET), []
    simulated = outcomes.changed
    monkeypatch.setattr(outcomes, "changed", lambda *args: draws.append(args[1].key) or simulated(*args))
    usual = {p.lever: p for p in sb.capacity.what_if(budget).made}["prefill_workers=4"]
    assert draws.count("prefill_workers=4") == 1 < draws.count("link_speed=2")
    asked = predict(budget, prefill_workers=4)
    assert (usual.effect, usual.p50_s) == (asked.effect, pytest.approx(asked.p50_s))
    assert usual.p50_high_s == pytest.approx(asked.p50_high_s, rel=0.02)


def test_explain_ranks_the_levers_and_a_flag_asks_for_one(cli):
    ranked = cli("explain", sb.sample(), "--json")[1]
    assert [lever["lever"] for lever in ranked["levers"]] == ["link_speed=2", "skip_cached", "decode_workers=5"]
    assert (ranked["advice"], ranked["healthy"], ranked["what_if"]) == ("link_speed=2", False, None)
    assert cli("explain", sb.sample(), "--link-speed", 2, "--json")[1]["what_if"] == ranked["levers"][0]


@pytest.mark.parametrize(
    "flags", [("--prefill-workers", 0), ("--traffic", "nan"), ("--closed-loop", -1), ("--optimize", "cost")]
)
def test_a_meaningless_lever_is_an_error(cli, flags):
    status, _, error = cli("explain", sb.sample(), *flags)
    assert status == 2 and flags[0] in error


@pytest.mark.parametrize(
    ("before", "levers", "after", "within"),
    [
        ("dynamo/copy_bound", {"link_speed": 2}, "dynamo/copy_bound_2x_link", 0.15),
        ("dynamo/prefill_bound", {"prefill_workers": 4}, "dynamo/prefill_bound_4_workers", 0.15),
        ("aiperf/glm52_pd_c8_profile_export", {"clients": 2}, "aiperf/glm52_pd_c2_profile_export", 0.3),
    ],
)
def test_real_changes(shared, before, levers, after, within):
    was, became = (sb.explain(sb.load_requests(shared / f"data/{name}.jsonl.gz")) for name in (before, after))
    assert predict(was, **levers).p50_s == pytest.approx(became.time["p50_s"], rel=within)


def test_another_simulations_changes(shared):
    truth = json.loads((shared / "data/mixed-cause/truth.json").read_text())["memory_link"]["ttft_p50_s_if"]
    budget = sb.explain(sb.load_requests(shared / "data/mixed-cause/memory_link.json.gz"))
    for name, value in (("link_speed", 2), ("decode_memory", 2), ("traffic", 0.7)):
        assert predict(budget, **{name: value}).p50_s == pytest.approx(truth[f"{name}={value}"], rel=0.1)


def one_server(seed, own_s, lengths):
    """Arrivals and ends, by Lindley's recursion."""
    rng = np.random.default_rng(seed)
    came, own = rng.exponential(1, 200).cumsum(), own_s * lengths / 8000 * rng.lognormal(0, 0.08, 200)
    first = own.cumsum() + np.maximum.accumulate(came - own.cumsum() + own)
    return pd.DataFrame({"t_proxy_recv": came, "t_first_token": first, "input_length": lengths})


@pytest.mark.parametrize("seed", range(3))
def test_transfers_of_one_size_get_a_prediction_at_best_and_those_of_none_get_none(seed):
    def run(copy_s):
        came = (dump := one_server(seed, copy_s, 8000))["t_proxy_recv"]
        return dump.assign(t_proxy_recv=came - 0.2, t_prefill_sent=came - 0.2, t_prefill_done=came)

    p = predict(sb.explain(read(run(0.7))), link_speed=2)
    assert p.at_best and p.p50_s == pytest.approx(read(run(0.35))["ttft_s"].median(), rel=0.05)
    assert "at best" in str(sb.kv.what_if(sb.kv.diagnose(read(run(0.7))), link_speed=2).findings)
    assert "no input_length" in predict(sb.explain(read(run(0.7).drop(columns="input_length"))), link_speed=2).declined


@pytest.mark.parametrize("seed", range(3))
def test_a_prefix_that_all_share_does_not_pass_for_a_copy(seed):
    lengths = np.random.default_rng(seed).integers(7200, 8800, 200)
    was, became = (read(one_server(seed, own_s, lengths).assign(cache_hit=4000)) for own_s in (0.7, 0.35))
    assert predict(sb.explain(was), prefill_speed=2).p50_s == pytest.approx(became["ttft_s"].median(), rel=0.05)


def test_a_decode_worker_that_is_busy_prefilling_is_contention_too():
    system = troubled(2003)
    assert system.troubles == ("busy",)
    predicted = predict(sb.explain(read(simulate(system)[0])), traffic=1.15)
    busier = read(simulate(replace(system, per_s=1.15 * system.per_s, rerun=True))[0])
    assert predicted.p50_s == pytest.approx(busier.dropna(subset="kv_s")["ttft_s"].median(), rel=0.2)


def test_every_refit_keeps_the_stalls_of_colocated_prompts():
    model = sb.capacity.what_if(budget_of(troubled(2023)), link_speed=1).baseline.model
    assert model.shares["worker_wait"] > 0.05
    assert all(draw.system.local_prefill for draw in model.draws)


def test_chunks_that_cost_more_than_the_run_could_show_are_inside_the_interval():
    server = Server(step_s=0.02, per_prefill_token_s=2e-5, max_num_batched_tokens=8192)
    requests = traffic(500, per_s=6.2, prompt=2000, output=30)
    budget = sb.explain(read(serve(server, requests)), ran_with={"max_num_batched_tokens": 8192})
    result = sb.capacity.what_if(budget, max_num_batched_tokens=512)
    [prediction] = result.made
    chunked = replace(server, max_num_batched_tokens=512)
    costlier = replace(chunked, per_prefill_token_s=2.8e-5)
    linear_s, costlier_s = (read(serve(each, requests))["ttft_s"].median() for each in (chunked, costlier))
    assert costlier_s > 2 * linear_s and prediction.p50_s == pytest.approx(linear_s, rel=0.3)
    assert prediction.p50_high_s > costlier_s and seconds(prediction.p50_high_s) in result.headline


def test_a_cost_that_falls_away_below_the_runs_batches_is_inside_the_interval():
    experts = Server(step_s=0.008, cliff=(15, 0.006), noise=0.02)  # the run's batches are all above the cliff
    requests = traffic(1000, per_s=16)
    prediction = predict(sb.explain(read(serve(experts, requests))), replicas=4)
    truth = read(serve(replace(experts, replicas=4), requests))
    tpot_s = (truth["decode_s"] / (truth["output_length"] - 1)).median()
    assert prediction.tpot_p50_low_s < tpot_s < prediction.tpot_p50_s / 1.3


def test_the_spread_of_the_overhead_reaches_p90():
    dump = serve(Server(), traffic(600, per_s=1, prompt=50))
    overhead_s = np.random.default_rng(1).lognormal(np.log(0.04), 0.5, len(dump))
    requests = read(dump.assign(t_proxy_recv=dump["t_proxy_recv"] - overhead_s))
    budget = sb.explain(requests)
    assert budget.pipeline.engine.overhead_spread == pytest.approx(0.5, abs=0.15)
    assert predict(budget, traffic=1.01).p90_s == pytest.approx(requests["ttft_s"].quantile(0.9), rel=0.1)


@pytest.mark.long
def test_draws_in_other_processes_give_the_same_predictions():
    budget = budget_of(replace(MIXED, transfers=1100))
    with ProcessPoolExecutor(2) as pool:
        parallel = sb.capacity.what_if(budget, link_speed=2, executor=pool)
    pd.testing.assert_frame_equal(parallel.table, sb.capacity.what_if(budget, link_speed=2).table)
    assert not parallel.baseline.unchanged(both_routes=True).empty  # after the pool is gone
