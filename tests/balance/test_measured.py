import numpy as np
import pandas as pd
import pytest
from builders import table
from scipy import stats

import servebench_lib as sb
from servebench_lib import balance as b
from servebench_lib.balance.loads import RankLoads
from servebench_lib.balance.sweep import SweepSettings
from servebench_lib.present.figures import chart_of


def line(second, rank, tokens="#token: 100", tp=0):
    return (
        f"[2026-01-01 00:{second // 60:02}:{second % 60:02} DP{rank} TP{tp}] Decode batch [40], #running-req: 2, "
        f"{tokens}, #queue-req: 0\n"
    )


def test_silent_ranks_count_as_idle(write):
    busy = [line(s, 0) + line(s, 0, tp=1) for s in range(100)]
    halfway = [line(s, 1, "#full token: 100, #swa token: 7") for s in range(50)]
    loads = b.loads_from_log(write("args(tp_size=8, dp_size=4)\n" + "".join(busy + halfway)))
    assert b.work_weighted(loads.tokens) == pytest.approx(1.5 / 4)
    assert loads.findings.numbers.records["skipped"] == {"copy from another TP or PP rank": 100}
    assert loads.caveats["code"].tolist() == ["silence_is_idle"]


def test_prefill_chunks_are_summed(write):
    text = "".join(
        f"[2026-01-01 00:00:0{s} DP{rank}] Prefill batch. #new-seq: 1, #new-token: 8, #cached-token: 0\n"
        for s in range(5)
        for rank in (0, 0, 1)
    )
    assert b.work_weighted(b.loads_from_log(write(text)).tokens) == 0.75


def test_workers_of_a_request_table():
    rows = [
        {"decode_worker": worker, "input_length": n, "t_first_token": 0, "t_done": end}
        for worker, n, end in (("a", 10_000, 10), ("b", 1000, 10), ("b", 1000, 10))
    ]
    loads = b.loads_from_requests(table(rows))
    assert (b.work_weighted(loads.batch), b.work_weighted(loads.tokens)) == pytest.approx((0.75, 0.6))
    assert b.loads_from_requests(table(rows).assign(decode_worker=None)) is None


def test_experts_from_counts_and_from_ids(write):
    layers = b.expert_balance(write({"layers": [0, 7], "logical_count": [[0, 0, 0, 0], [4, 4, 1, 1]]}), ep_size=2)
    assert layers.to_numpy().tolist() == [[7, 5 / 8, 1, 1.6]]
    ids = np.array([[[0], [e]] for e in [0] * 4 + [1] * 4 + [2, 3, -1]])
    from_ids = b.expert_balance(ids, ep_size=2, model=sb.ModelShape("m", 2, (0,), 1, 4, 9))
    assert from_ids["balancedness"].tolist() == [5 / 8]
    for content, message in (({"logical_count": [[1, 2, 3]]}, "does not divide"), (b"\x80\x04pickle", "never opened")):
        with pytest.raises(sb.InputError, match=message):
            b.expert_balance(write(content), ep_size=2)


def test_a_router_is_recommended_only_when_it_helps():
    options = {"max_total_tokens": 300_000, "ranks": [4], "loads": [0.7], "requests_per_rank": 60, "progress": False}
    uneven = b.as_workload(sb.load_requests(sb.sample("workload.csv")))
    sweep = b.sweep_routers(uneven, routers=["round_robin", "total_tokens", "oracle"], **options)
    assert b.recommend(sweep).numbers.router == "total_tokens"
    assert set(b.recommend(sweep).caveats["code"]) == {"assumed_costs", "oracle"}
    starving = sweep.assign(wait_p99_s=sweep["wait_p99_s"] + 60 * (sweep["router"] == "total_tokens"))
    assert b.recommend(starving).numbers.router == "round_robin"
    slower = sweep.assign(tokens_per_s=sweep["tokens_per_s"] / (1 + (sweep["router"] == "total_tokens")))
    assert b.recommend(slower).numbers.router == "round_robin"
    even = pd.DataFrame({"input_length": 5000, "output_length": 100, "arrival_s": np.arange(1200.0)})
    assert b.recommend(b.sweep_routers(even, **options)).numbers.router == "round_robin"


def test_the_routers_bars_leave_out_what_differs_between_stretches():
    work = b.random_requests(40, 100, 10)
    options = {"max_total_tokens": 1000, "ranks": [2], "loads": [0.5], "progress": False}
    sweep = b.sweep_routers(work, routers=["round_robin", "random"], **options)
    gaps = np.array([1, 2, 3, 4, 5.0])
    sweep["latency_mean_s"] = 100 * sweep["seed"] + gaps[sweep["seed"]] * (sweep["router"] == "random")
    bars = chart_of(b.plot_routers(sweep, measure="latency_mean_s")).data[["low", "high"]].to_numpy()
    assert bars - 200 == pytest.approx(np.array([(0, 0), stats.ttest_1samp(gaps, 0).confidence_interval()]))


def test_a_long_step_is_not_drawn_as_idle():
    moments = np.r_[np.arange(20) * 0.02, 0.4 + np.arange(20) * 0.01]
    loads = pd.DataFrame(5, moments, range(2))
    assert (chart_of(b.plot_loads(RankLoads(loads, loads))).data[[0, 1]] == 5).all(axis=None)


def test_filler_rows_are_not_routing(write):
    ids = np.argsort(np.random.default_rng(0).random((300, 32, 8)))[..., :2]
    clean, stale = (
        sb.balance.expert_balance(ids, ep_size=8, model="mixtral-8x7b"),
        np.tile(ids[:4, :, ::-1], (50, 1, 1)),
    )
    cached = {"meta_info": {"cached_tokens": 9, "routed_experts": np.r_[ids[:9], ids].tolist()}}
    for given in (np.r_[stale, ids], write(cached)):
        assert sb.balance.expert_balance(given, ep_size=8, model="mixtral-8x7b").equals(clean)
    with pytest.raises(sb.InputError, match="no routing was captured"):
        sb.wire.build_sample(100, "mixtral-8x7b", routing=ids * 0)


def test_a_rollout_is_held_by_its_longest_reply():
    replies = [("a", 100), ("a", 1000), ("b", 100), ("b", 500)]
    start = {"input_length": 9, "t_proxy_recv": 0, "t_first_token": 0}
    rows = [start | {"decode_worker": worker, "output_length": n, "t_done": n / 50} for worker, n in replies]
    found = sb.balance.loads_from_requests(table(rows)).findings
    assert found.numbers.rollout_idle_share == 0.25 and found.numbers.one_reply_sets_the_end
    study = b.study(table(rows * 5), ranks=[2], loads=[0.5], seeds=2)
    assert study.router is None and "longest_reply" in study.findings


def test_the_log_gives_the_router_and_the_kv_size_and_is_read_over_the_runs_time(tmp_path):
    settings = "server_args=ServerArgs(dp_size=2, load_balance_method='total_tokens')\nmax_total_num_tokens=50000, x\n"
    lines = [
        f"[2026-01-01 00:{minute:02}:{second:02} DP{rank} TP{rank}] Decode batch, #running-req: 1, #token: 900, x\n"
        for minute, ranks in ((0, (0, 1)), (5, (0,)))
        for second in range(60)
        for rank in ranks
    ]
    (log := tmp_path / "decode.log").write_text(f"[2026-01-01 00:00:00] {settings}{''.join(lines)}")
    came = pd.Timestamp("2026-01-01 00:05:00").timestamp() + np.arange(55)
    run = table(
        [
            {"t_proxy_recv": at, "t_first_token": at + 0.1, "t_done": at + 1.5, "input_length": 900, "output_length": 9}
            for at in came
        ]
    )
    study = sb.balance.study(run, log=log, loads=[0.5], seeds=2)
    assert study.findings.numbers.batch_balance.value == 0.5 and study.findings.numbers.baseline == "total_tokens"
    assert study.findings.numbers.batch_ceiling == 0.5 and set(study.sweep["ranks"]) == {2}
    assert SweepSettings.of(study.sweep).max_total_tokens == 50_000


def test_the_command_takes_what_its_flags_leave_open_from_the_log(write, cli):
    settings = "server_args=ServerArgs(dp_size=2, load_balance_method='total_tokens')\nmax_total_num_tokens=120, x\n"
    log = write(settings + line(0, 0), "decode.log")
    trace = write([{"input_length": n, "output_length": 5} for n in (100, 10, 100)])
    command = ("balance", trace, "--log", log, "--json")
    # By tokens, the long requests run side by side. Round robin queues one behind the other.
    assert cli(*command, "--stop", "all_done")[1]["steps"] == 5
    assert cli(*command, "--router", "round_robin")[1]["steps"] == 10
    assert cli(*command, "--router", "round_robin", "--max-total-tokens", 300)[1]["steps"] == 5


def test_a_study_says_what_its_inputs_cannot_give():
    study = b.study(experts=sb.sample("expert_counts.json"))
    assert {"not_measured", "not_simulated"} <= set(study.findings)
    assert (study.router, study.findings.numbers.moe_layers) == (None, len(study.experts))


@pytest.mark.parametrize(("per_prefill_token_s", "declined"), [(0, True), (1e-5, False)])
def test_without_prefill_costs_no_router_is_recommended_for_a_run_that_is_mostly_ttft(per_prefill_token_s, declined):
    lengths = {"input_length": 900, "output_length": 9}
    run = table([lengths | {"t_proxy_recv": at, "t_first_token": at + 3, "t_done": at + 4} for at in range(20)])
    study = b.study(run, ranks=[2], loads=[0.5], seeds=2, step_time=b.StepTime(per_prefill_token_s=per_prefill_token_s))
    assert ("ttft_dominates" in study.findings, study.router is None) == (declined, declined)


def test_a_saved_sweep_gives_the_same_choice_even_without_a_later_measure(tmp_path):
    work = b.random_requests(100, 900, 50, range_ratio=0.1)
    sweep = b.sweep_routers(work, max_total_tokens=3000, ranks=[2], loads=[0.9], progress=False)
    saved = sb.load_table(sb.save_table(sweep.drop(columns="tpot_mean_s"), tmp_path / "sweep.parquet"))
    assert b.recommend(saved).numbers.latency_change == b.recommend(sweep).numbers.latency_change
