"""Plans against SimPy systems on which the plan is really carried out, and against queueing theory."""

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

SERVER = Server(max_num_seqs=32, noise=0.03)
LENGTHS = {"prompt": 400, "output": 40}
SETTINGS = {"max_num_seqs": 32, "max_num_batched_tokens": 2048, "scheduler": "vllm"}


@cache
def budget_of(system):
    return sb.explain(read(simulate(system)[0]))


@cache
def one_server(per_s=4, server=SERVER):
    return sb.explain(read(serve(server, traffic(300, per_s, **LENGTHS))), ran_with=SETTINGS)


@cache
def planned():
    goal = {"slo_ttft_s": 0.5, "slo_tpot_s": 0.03, "traffic": 6, "gpus": 2, "gpu_hour_price": 3}
    return sb.capacity.plan(one_server(), **goal, progress=False)


def true_p90s(server, per_s):
    run = read(serve(server, traffic(3000, per_s, seed=9, **LENGTHS)))
    return np.array([run["ttft_s"].quantile(0.9), (run["decode_s"] / (run["output_length"] - 1)).quantile(0.9)])


@pytest.mark.long
def test_one_server_holds_the_planned_rate_and_no_more():
    _, low, high = planned().max_requests_per_s
    assert planned().gives_out == "tpot"
    assert true_p90s(SERVER, low)[1] < 0.03 < true_p90s(SERVER, high)[1]


@pytest.mark.long
def test_the_first_option_meets_both_slos_at_the_cost_that_it_states():
    first = planned().options.to_dict("records")[0]
    deployed = replace(
        SERVER, **{name: int(first[name]) for name in ("replicas", "max_num_seqs", "max_num_batched_tokens")}
    )
    per_s = 6 * 300 / np.ptp(one_server().pipeline.requests["t_proxy_recv"])
    assert first["replicas"] > 1 and (true_p90s(deployed, per_s) < 1.1 * np.array([0.5, 0.03])).all()
    tokens_an_hour = 3600 * per_s * one_server().pipeline.requests["output_length"].mean()
    assert first["gpus"] == 2 * first["replicas"]
    assert first["cost_per_million_tokens"] == pytest.approx(3 * first["gpus"] / tokens_an_hour * 1e6, rel=0.03)
    assert f"--max-num-seqs {first['max_num_seqs']}" in planned().details["Flags of each option"]["flags"][0]


@pytest.mark.long
def test_a_heavier_run_narrows_the_plan_and_another_servers_is_refused():
    def width(*budgets):
        most = sb.capacity.plan(budgets, slo_tpot_s=0.04, progress=False).max_traffic
        return most.high / most.low

    assert width(one_server(1), one_server(14)) < width(one_server(1))
    other = one_server(4, replace(SERVER, step_s=0.03))
    assert "not of one system" in sb.capacity.plan([one_server(), other], slo_tpot_s=0.04, progress=False).declined


@pytest.mark.long
def test_a_slow_link_makes_replicas_the_better_layout():
    slow = sb.capacity.layouts(planned(), link_gbps=0.5, kv_bytes_per_token=100_000, replicas=2, progress=False)
    assert slow.better == "replicas" and "simulation" in slow.headline
    assert slow.table["requests_per_s"][1] < 0.5e9 / 8 / 100_000 / 400  # what the link alone could carry


@pytest.mark.long
def test_layouts_are_not_compared_at_the_sequence_limit_of_the_run():
    capped = replace(SERVER, max_num_seqs=4)
    budget = sb.explain(read(serve(capped, traffic(300, 4, **LENGTHS))), ran_with=SETTINGS | {"max_num_seqs": 4})
    plan = sb.capacity.plan(budget, slo_ttft_s=2, slo_tpot_s=0.05, progress=False)
    table = sb.capacity.layouts(plan, link_gbps=400, kv_bytes_per_token=100_000, replicas=2, progress=False).table
    assert table["flags"].str.contains("--max-num-seqs").all()
    assert (table["requests_per_s"] > 4 * plan.max_requests_per_s.value).all()
    words = table["flags"][0].split()
    tuned = {flag[2:].replace("-", "_"): int(value) for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert (true_p90s(replace(capped, replicas=2, **tuned), 0.8 * table["requests_per_s"][0]) < [2, 0.05]).all()


@pytest.mark.long
def test_an_option_states_no_assumed_setting():
    budget = sb.explain(read(serve(Server(), traffic(300, 4, **LENGTHS))))
    plan = sb.capacity.plan(budget, slo_ttft_s=5, progress=False)
    [option] = plan.options.to_dict("records")
    assert option["flags"] == "" and np.isnan([option["max_num_seqs"], option["max_num_batched_tokens"]]).all()
    assert "Flags of each option" not in plan.details


@pytest.mark.long
def test_a_plan_holds_on_the_true_system_and_is_the_same_in_parallel():
    system = replace(troubled(5, ("link",)), transfers=250)
    goal = {"slo_ttft_s": 1.2 * budget_of(system).time["p90_s"], "traffic": 2, "progress": False}
    plan = sb.capacity.plan(budget_of(system), **goal)
    first = plan.options.to_dict("records")[0]
    assert plan.gives_out == "link_wait" and plan.options["gpus"].is_monotonic_increasing
    assert true_ttft_s(changed(system, traffic=2, **first), 0.9) / plan.slo_ttft_s < 1.2
    for_hours, (_, low, high) = replace(system, transfers=4000), plan.max_traffic
    at_limit_s, beyond_s = (true_ttft_s(changed(for_hours, traffic=factor), 0.9) for factor in (low, 1.15 * high))
    assert at_limit_s < plan.slo_ttft_s < beyond_s
    with ProcessPoolExecutor(2) as pool:
        assert sb.capacity.plan(budget_of(system), **goal, executor=pool).options.equals(plan.options)


@pytest.mark.long
def test_a_plan_says_when_nothing_meets_the_slo_and_when_nothing_is_needed(cli):
    never, already = (cli("plan", sb.sample(), "--slo-ttft", slo, "--json")[1] for slo in (0.01, 60))
    assert (never["max_traffic"], never["options"]) == (0, []) and "No change that was tried" in never["headline"]
    assert already["max_traffic"] > 1 and [option["size"] for option in already["options"]] == [1]


def test_a_burst_that_ends_before_its_backlog_shows_is_saturated():
    arrived = np.arange(60) * 0.5  # a prompt takes 1 s, so one server holds half this traffic
    burst = pd.DataFrame({"t_proxy_recv": arrived, "t_first_token": np.arange(60) + 1.0, "input_length": 1000})
    plan = sb.capacity.plan(sb.explain(read(burst)), slo_ttft_s=100, closed_loop=0, progress=False)
    assert plan.saturates_first and plan.max_traffic.value == pytest.approx(0.5, rel=0.05)
    assert "saturates_first" in plan.findings
    today = plan.curve[plan.curve["system"] == "today's system"]
    assert today["saturated"].equals(today["traffic"] > 0.5)


def test_the_curve_has_intervals_that_hold_the_truth_until_a_backlog_grows():
    curve = sb.capacity.plan(one_server(), slo_ttft_s=5, progress=False).curve_with_intervals
    steady = curve[~curve["saturated"]]
    assert len(steady) >= 4 and curve.loc[curve["saturated"], "ttft_high_s"].isna().all()
    assert steady["ttft_low_s"].min() == steady["ttft_low_s"].iloc[0] > SERVER.step_s
    for point in steady.iloc[[0, 3]].itertuples():
        run = read(serve(SERVER, traffic(2000, point.requests_per_s, seed=1, **LENGTHS)))
        assert point.ttft_low_s < run["ttft_s"].quantile(0.9) < point.ttft_high_s
        assert point.tpot_low_s < (run["decode_s"] / (run["output_length"] - 1)).quantile(0.9) < point.tpot_high_s


def test_a_quiet_run_gives_no_limit():
    plan = sb.capacity.plan(budget_of(System(transfers=150, per_s=0.01)), slo_ttft_s=60, traffic=5, progress=False)
    assert np.isnan(plan.max_traffic.value) and plan.options.empty and "no contention" in plan.headline
