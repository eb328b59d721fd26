"""The fit of one engine, and predictions from it, against a plain step loop on SimPy and against real runs."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from plain_engine import Server, serve, traffic
from real_runs import loads, pairs, predicted
from system import read

import servebench_lib as sb
from servebench_lib.present.figures import chart_of

LIGHT = Server(noise=0.02)
CAPPED, FULL = replace(LIGHT, max_num_seqs=12), replace(LIGHT, kv_cache_tokens=9000)


@cache
def run_of(server, per_s=4, clients=0):
    return read(serve(server, traffic(300, per_s), clients=clients))


@cache
def budget_of(server, per_s=4, clients=0):
    return sb.explain(run_of(server, per_s, clients))


def tpot_s(run):
    return (run["decode_s"] / (run["output_length"] - 1)).median()


def test_the_costs_are_found_and_no_limit_is_invented():
    budget = budget_of(LIGHT, 8)
    assert budget.limit is None and budget.engine["max_num_seqs"] is None
    for name in ("step_s", "per_prefill_token_s"):
        assert budget.engine[name] == pytest.approx(getattr(LIGHT, name), rel=0.05)
    assert budget.tpot["p50_s"] == pytest.approx(tpot_s(run_of(LIGHT, 8)))
    assert budget.tpot_parts["mean_s"].sum() == pytest.approx(budget.tokens["tpot_s"].mean())
    assert budget.tpot_parts["mean_s"]["alone"] == pytest.approx(0.0152, rel=0.05)


@pytest.mark.parametrize(
    ("server", "limit", "setting", "part", "flag"),
    [
        (CAPPED, "max_num_seqs", "max_num_seqs", "slot_wait", "--max-num-seqs"),
        (FULL, "kv_cache", "kv_cache_tokens", "memory_wait", "--kv-cache-dtype fp8"),
    ],
)
def test_the_limit_is_named_with_its_value_and_its_flag(server, limit, setting, part, flag):
    budget = budget_of(server, 6)
    assert (budget.limit, budget.largest) == (limit, part) and flag in str(sb.summarise(budget))
    assert budget.engine[setting] == pytest.approx(getattr(server, setting), rel=0.05)
    assert set(sb.explain_request(budget).waited_for["part"]) >= {part}
    drawn = chart_of(sb.pipeline.plot_engine(budget)).data
    assert drawn["running" if part == "slot_wait" else "kv_tokens"].median() > 0.8 * getattr(server, setting)


@pytest.mark.parametrize(
    ("server", "per_s", "levers"),
    [
        (LIGHT, 3, {"traffic": 3}),
        (LIGHT, 8, {"max_num_batched_tokens": 256}),
        (LIGHT, 8, {"max_num_seqs": 16}),
        (LIGHT, 8, {"replicas": 2}),
        (CAPPED, 6, {"max_num_seqs": 64}),
        (FULL, 6, {"kv_cache_tokens": 30_000}),
    ],
    ids=str,
)
def test_a_change_is_predicted(server, per_s, levers):
    [p] = sb.capacity.what_if(budget_of(server, per_s), **levers).made
    settings = {name: value for name, value in levers.items() if name != "traffic"}
    truth = run_of(replace(server, **settings), per_s * levers.get("traffic", 1))
    assert p.p50_s == pytest.approx(truth["ttft_s"].median(), rel=0.2)
    assert (
        p.tpot_p50_s == pytest.approx(tpot_s(truth), rel=0.1) and p.tpot_p50_low_s < tpot_s(truth) < p.tpot_p50_high_s
    )
    assert p.output_tokens_per_s == pytest.approx(truth["output_length"].sum() / truth["t_done"].max(), rel=0.05)


def test_more_clients_are_predicted():
    [p], truth = sb.capacity.what_if(budget_of(LIGHT, clients=8), clients=32).made, run_of(LIGHT, clients=32)
    assert p.tpot_p50_s == pytest.approx(tpot_s(truth), rel=0.1)
    assert p.requests_per_s == pytest.approx(len(truth) / truth["t_done"].max(), rel=0.1)


def test_a_trade_off_and_the_assumed_limits_are_said():
    found = sb.capacity.what_if(budget_of(CAPPED, 12), max_num_seqs=128).findings
    assert "but TPOT rises" in found.headline and "unlimited KV cache" in found["assumed_settings"]


def test_prompts_of_one_length_leave_the_split_of_a_step_open():
    alike = traffic(200, 3).assign(input_length=800, output_length=100)
    [p] = sb.capacity.what_if(sb.explain(read(serve(LIGHT, alike))), traffic=2.5).made
    assert (
        p.tpot_p50_low_s
        < tpot_s(read(serve(LIGHT, alike.assign(t_proxy_recv=alike["t_proxy_recv"] / 2.5))))
        < p.tpot_p50_high_s
    )


@pytest.mark.parametrize("seed", [0, 3])
def test_unexplained_time_is_no_token_budget_and_is_not_copied_into_a_prediction(seed):
    run = serve(LIGHT, traffic(200))
    run["t_proxy_recv"] -= np.random.default_rng(seed).exponential(1, len(run))
    budget = sb.explain(read(run))
    assert budget.engine["max_num_batched_tokens"] is None and budget.largest == "unexplained"
    assert "unexplained" in sb.capacity.what_if(budget, traffic=2).predictions[0].declined


def test_replicas_split_a_prefix_cache():
    requests = traffic(120).assign(input_length=2100, cache_hit=np.r_[0, [2048] * 119])
    run = serve(LIGHT, requests.assign(input_length=requests["input_length"] - requests["cache_hit"]))
    run = read(run.assign(input_length=2100, hash_ids=[[1, 2, 3, 4, 100 + i] for i in range(120)]))
    result = sb.capacity.what_if(sb.explain(run), replicas=40)
    assert result.made[0].p90_s > 2 * result.made[0].baseline_p90_s  # each replica computes the prefix once


def test_settings_come_from_a_flag_or_a_log(cli, write):
    dump = write(serve(LIGHT, traffic(100)).to_csv(index=False), "run.csv")
    log = write(
        "[2026-01-01 00:00:00] server_args=ServerArgs(dp_size=2, chunked_prefill_size=4096)\n"
        "[2026-01-01 00:01:00 DP0 TP0] max_total_num_tokens=50000, chunked_prefill_size=4096, "
        "max_prefill_tokens=16384, max_running_requests=48, context_len=8192\n",
        "server.log",
    )
    engine = cli("explain", dump, "--log", log, "--ran-with", "max_num_batched_tokens=2048", "--json")[1]["engine"]
    assert [engine[name] for name in engine["basis"]] == [96, 4096, 100_000]
    assert list(engine["per_engine"].values()) == [48, 2048, 50_000]
    for wrong in ("max_seqs=3", "max_num_seqs=many", "scheduler=tgi"):
        status, _, error = cli("explain", dump, "--ran-with", wrong)
        assert status == 2 and "--ran-with" in error and wrong.split("=")[0] in error


@pytest.mark.parametrize(
    ("name", "limit", "value"),
    [
        ("cap_128", "max_num_seqs", 128),
        ("cap_128_on_two_engines", "max_num_seqs", 256),
        ("kv_full", "kv_cache", 41_408),
    ],
)
def test_real_limits(shared, name, limit, value):
    budget = sb.explain(sb.load_requests(shared / f"data/vllm_saturated/{name}.csv.gz"))
    assert budget.limit == limit
    assert budget.engine["kv_cache_tokens" if limit == "kv_cache" else limit] == pytest.approx(value, rel=0.05)


def test_real_loads(shared):
    rows = pd.DataFrame(
        row for case in pairs(loads(shared / "data/a40").query("kind == 'r'")) for row in predicted(case)
    )
    errors = (rows[["output_tokens_per_s", "tpot_p50_s", "ttft_p50_s", "ttft_p90_s"]] - 1).abs().median()
    assert (errors <= [0.03, 0.06, 0.08, 0.12]).all() and rows["interval holds"].mean() >= 0.75
    assert not rows["declined"].any()


@pytest.mark.parametrize(("outside_s", "one_length"), [(0.2, False), (0.03, True)])
def test_a_small_model_behind_a_slower_network_is_one_server(outside_s, one_length):
    requests = traffic(200, 2)
    dump = serve(
        Server(0.004, 2e-5, 0, 3e-6, noise=0.02), requests.assign(input_length=256) if one_length else requests
    )
    dump[["t_first_token", "t_done"]] += outside_s
    assert sb.explain(read(dump)).engine["step_s"] == pytest.approx(0.004, rel=0.05)
    assert not sb.capacity.what_if(sb.explain(read(dump)), traffic=2).predictions[0].declined


def test_with_requests_of_one_length_an_odd_ceiling_is_the_kv_cache_and_may_be_either():
    requests = traffic(120, per_s=1.5, seed=3).assign(input_length=21_000, output_length=100)
    budget = sb.explain(read(serve(Server(kv_cache_tokens=70_000, per_prefill_token_s=1e-5, step_s=0.03), requests)))
    assert budget.limit == "kv_cache" and "either_limit" in budget.findings
