"""The advice for runs whose trouble is known, checked on a SimPy server on which the change is really made."""

import inspect
from dataclasses import replace
from functools import cache

import pandas as pd
import pytest
from plain_engine import Server, serve, traffic
from system import System as Staged, read, simulate

import servebench_lib as sb
from servebench_lib.capacity.baseline import Baseline
from servebench_lib.capacity.levers import CHANGES, Levers
from servebench_lib.capacity.plans import option_flags
from servebench_lib.engine.system import System
from servebench_lib.pipeline.anomaly import Anomaly

CAP = "max_num_seqs"
BUDGET = "max_num_batched_tokens"
KV_CACHE = "kv_cache_tokens"
CAPPED = Server(max_num_seqs=12)
FULL = Server(kv_cache_tokens=9000)
SMALL_BUDGET = Server(max_num_seqs=32, max_num_batched_tokens=64)


@cache
def run_of(server, per_s, **lengths):
    return read(serve(server, traffic(200, per_s, **lengths)))


@cache
def budget_of(server, per_s, *given, **lengths):
    return sb.explain(run_of(server, per_s, **lengths), ran_with={name: getattr(server, name) for name in given})


def with_baseline(monkeypatch, change):
    """Make every question start from a baseline that `change` has altered."""
    original = Baseline.of
    monkeypatch.setattr(Baseline, "of", lambda *args, **options: change(original(*args, **options)))


def test_every_change_is_a_field_a_keyword_and_a_flag(cli):
    assert set(CHANGES) == set(Levers._fields) <= set(inspect.signature(sb.capacity.what_if).parameters)
    assert cli("explain", sb.sample(), "--fix-faults", "--json")[1]["declined"][0]["lever"] == "fix_faults"


def test_a_free_change_comes_before_a_larger_gain_that_costs_gpus():
    result = sb.capacity.what_if(budget_of(CAPPED, 8))
    free, paid = result.made[:2]
    assert (free.lever, free.gpus, paid.lever, paid.gpus) == ("max_num_seqs=24", 1, "replicas=2", 2)
    assert paid.p50_s < free.p50_s and result.advice == free.lever
    assert "tpot_p50_s" in free.worse and not paid.worse
    assert not any("prefill_speed" in lever for lever in result.changes)


@pytest.mark.parametrize(("optimize", "advice"), [("tpot", "replicas=2"), ("throughput", "max_num_seqs=24")])
def test_the_advice_follows_the_objective(optimize, advice):
    budget = budget_of(replace(CAPPED, per_sequence_s=5e-4), 5)
    assert sb.capacity.what_if(budget, optimize=optimize).advice == advice


def test_an_unknown_objective_is_an_error():
    with pytest.raises(sb.InputError, match="optimize"):
        sb.capacity.what_if(budget_of(CAPPED, 8), optimize="cost")


@pytest.mark.parametrize("optimize", ["ttft", "tpot", "throughput"])
def test_a_light_run_is_healthy_although_replicas_would_help(optimize):
    result = sb.capacity.what_if(budget_of(Server(), 3), optimize=optimize)
    assert result.healthy and result.advice is None
    assert "tpot_p50_s" in result.rows.set_index("lever")["better"]["replicas=2"]


@pytest.mark.parametrize("large", [False, True])
def test_a_large_anomaly_is_not_healthy(large, monkeypatch):
    budget = budget_of(Server(), 3)
    monkeypatch.setattr(type(budget), "anomalies", pd.DataFrame({"kind": ["time"], "large": [large]}))
    result = sb.capacity.what_if(budget)
    assert result.healthy == ("healthy" in result.headline) == (not large)


def test_a_run_with_many_failures_is_not_healthy():
    dump = serve(Server(), traffic(200, 3)).assign(outcome=["ok"] * 180 + ["error"] * 20)
    assert not sb.capacity.what_if(sb.explain(read(dump))).healthy


def test_no_budget_is_tried_above_one_that_is_only_assumed():
    def budgets(*given):
        changes = sb.capacity.what_if(budget_of(Server(), 3, *given)).changes.values()
        return {levers.max_num_batched_tokens for levers in changes} - {None}

    assert budgets() == {512}
    assert budgets(BUDGET) == {512, 8192}


def test_without_chunked_prefill_a_budget_of_the_models_length_is_left_alone(monkeypatch):
    def unchunked(baseline):
        ran_with = baseline.model.ran_with
        rules = replace(ran_with.rules, chunked_prefill=False, least_budget=32_768)
        return replace(baseline, model=replace(baseline.model, ran_with=replace(ran_with, rules=rules)))

    with_baseline(monkeypatch, unchunked)
    budget = budget_of(Server(max_num_batched_tokens=32_768), 3, CAP, BUDGET)
    assert list(sb.capacity.what_if(budget).changes) == ["replicas=2"]
    assert option_flags(Baseline.of(budget.pipeline, None).model, Levers(replicas=2)) == "--max-num-seqs 256"


def test_a_small_token_budget_is_named_and_raised_to_a_useful_one():
    result = sb.capacity.what_if(budget_of(SMALL_BUDGET, 0.5, CAP, BUDGET, prompt=2000))
    truth = run_of(replace(SMALL_BUDGET, max_num_batched_tokens=2048), 0.5, prompt=2000)
    assert result.advice == f"{BUDGET}=2048" and "(now 64)" in result.headline
    assert result.made[0].p50_s == pytest.approx(truth["ttft_s"].median(), rel=0.25)


def test_a_small_token_budget_is_named_even_if_nothing_can_be_predicted(monkeypatch):
    with_baseline(monkeypatch, lambda baseline: replace(baseline, declined="the fit fails"))
    small = sb.capacity.what_if(budget_of(SMALL_BUDGET, 0.5, CAP, BUDGET, prompt=2000))
    found = small.findings.numbers.small_budget
    assert (found["today"], found["larger"], small.made, small.healthy) == (64, 2048, [], False)
    assert sb.capacity.what_if(budget_of(Server(), 3, BUDGET)).findings.numbers.small_budget is None


@pytest.mark.parametrize(("dtype", "flags", "gpus"), [("auto", "--kv-cache-dtype fp8", 1), ("fp8_e4m3", "", 2)])
def test_a_larger_kv_cache_comes_with_a_way_to_get_it(write, dtype, flags, gpus):
    dump = serve(FULL, traffic(200, 6))
    noon = 1_798_718_400  # 2026-12-31 12:00 UTC
    dump = dump.assign(**{name: dump[name] + noon for name in ("t_proxy_recv", "t_first_token", "t_done")})
    messages = [f"non-default args: {{'kv_cache_dtype': '{dtype}'}}", "GPU KV cache size: 9,000 tokens"]
    log = "".join(f"INFO 12-31 11:50:00 [a.py:1] {text}\n" for text in messages)
    log += "INFO 12-31 12:30:00 [a.py:1] Shutting down\n"
    result = sb.capacity.what_if(sb.explain(read(dump), logs=[write(log, "server.log")]))
    row = result.rows.set_index("lever").loc[f"{KV_CACHE}=18000"]
    assert (row["flags"], row["gpus"]) == (flags, gpus)
    assert row["change"] == (flags or "2× the tensor parallelism") and "kv_cache_size" in result.findings


def test_a_quiet_disaggregated_run_lists_no_larger_kv_cache():
    budget = sb.explain(read(simulate(Staged(transfers=150, per_s=0.01))[0]))
    assert "decode_memory=2" not in sb.capacity.what_if(budget).changes


def with_a_fault(monkeypatch, slowdown):
    """Make the fitted engine a faulty one, whose decoding is `slowdown` times as slow as it should be."""

    def without_faults(system):
        cost = system.decode.engine.cost
        return system.with_decode(cost=cost._make([*(term / slowdown for term in cost[:3]), *cost[3:]]))

    monkeypatch.setattr(System, "without_faults", without_faults)
    anomalies = [Anomaly("worker", "pod2 is slow", "Restart it.", "restarting pod2")]
    with_baseline(monkeypatch, lambda old: replace(old, model=replace(old.model, anomalies=anomalies)))


@pytest.mark.parametrize("optimize", ["ttft", "tpot", "throughput"])
def test_removing_a_fault_leads_whatever_is_optimized(monkeypatch, optimize):
    with_a_fault(monkeypatch, 1.25)
    result = sb.capacity.what_if(budget_of(CAPPED, 8), optimize=optimize)
    first = result.made[0]
    truth = run_of(replace(CAPPED, step_s=0.012, per_sequence_s=8e-5, per_context_token_s=8e-8), 8)
    assert (result.advice, first.change, first.gpus) == ("fix_faults", "restarting pod2", 1)
    assert first.tpot_p50_s == pytest.approx((truth["decode_s"] / (truth["output_length"] - 1)).median(), rel=0.1)


def test_a_fault_that_hardly_matters_does_not_lead(monkeypatch):
    with_a_fault(monkeypatch, 1.01)
    result = sb.capacity.what_if(budget_of(CAPPED, 8))
    assert "fix_faults" in result.changes and result.advice == "max_num_seqs=24"


@pytest.mark.long
@pytest.mark.parametrize(("slowdown", "listed"), [(2, True), (1.001, False)])
def test_a_plan_lists_the_fix_first_if_it_saves_gpus(monkeypatch, slowdown, listed):
    with_a_fault(monkeypatch, slowdown)
    options = sb.capacity.plan(budget_of(Server(), 3), slo_tpot_s=0.024, traffic=3, progress=False).options
    assert options["fix_faults"][0] == options["fix_faults"].any() == listed
    assert not options["fix_faults"].all()
    assert (options["gpus"][0] < options.query("not fix_faults")["gpus"].min()) == listed
