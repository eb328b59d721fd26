"""What current versions of the engines and benchmarks write."""

import json
import re
import tracemalloc

import numpy as np
import pytest
from builders import record, table

import servebench_lib as sb
from servebench_lib.balance import simulator


def lines(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def test_a_clients_own_queue_counts(write):
    """Eight requests are due 0.1 s apart, and each takes 0.5 s on the one slot."""
    arrays = {"input_lens": [9] * 8, "ttfts": [0.1] * 8, "latencies": [0.5] * 8}
    vllm = arrays | {"start_times": [100 + i / 2 for i in range(8)], "queue_times": [0.4 * i for i in range(8)]}
    metrics = {"request_latency": {"value": 500}, "time_to_first_token": {"value": 100}}
    stamps = [{"credit_issued_ns": (10 + i) * 10**8, "request_start_ns": (10 + 5 * i) * 10**8} for i in range(8)]
    for content in (vllm, lines({"metadata": each, "metrics": metrics} for each in stamps)):
        requests = sb.load_requests(write(content))
        assert requests[["queue_s", "e2e_s"]].mean().tolist() == pytest.approx([1.4, 1.9])
        assert sb.explain(requests).largest == "queue"


def dynamo(schema="request", **request):
    request |= {"request_received_ms": 1_790_000_000_000, "output_tokens": 3, "replay": {"input_length": 900}}
    return {"schema": f"dynamo.{schema}.trace.v1", "event_type": "request_end", "request": request}


def test_dynamo_errors_cancellations_and_older_traces(write):
    reasons = [{"finish_reason": "stop"}, {"backend_finish_reason": {"error": "oom"}}, {"finish_reason": "cancelled"}]
    timed = [dynamo("agent", ttft_ms=5, total_time_ms=9, finish_reason_metadata=reason) for reason in reasons]
    assert sb.load_requests(write(lines(timed)))["outcome"].tolist() == ["ok", "error", "cancelled"]
    with pytest.warns(sb.DataWarning, match=r"no timings.*1\.6\.1"):
        workload = sb.load_requests(write(lines([dynamo()] * 2)))
    assert workload[["outcome", "input_length"]].to_numpy().tolist() == [["ok", 900]] * 2


def test_trtllm_output_folder_and_aggregated_worker(write, tmp_path):
    def worker(timing, **more):
        return {"perf_metrics": {"timing_metrics": timing}} | more

    context, generation = {"arrival_time": 1, "first_token_time": 2}, {"first_token_time": 4, "last_token_time": 5}
    copy = {"kv_cache_size": 7, "kv_cache_transfer_start": 2.5, "kv_cache_transfer_end": 3}
    server = {
        "disagg_request_id": 2**62 + 1,
        "ctx_perf_metrics": worker(context),
        "gen_perf_metrics": worker(generation),
    }
    write(lines([server]), "run/perf_metrics-disagg.jsonl")
    write(lines([worker(generation | copy, disagg_request_id=2**62 + 1)]), "run/perf_metrics-generation.jsonl")
    assert sb.load_requests(tmp_path / "run").loc[0, ["kv_bytes", "kv_copy_s", "kv_s"]].tolist() == [7, 0.5, 2]
    whole = {"phases": {"server": {"timing_metrics": context | {"last_token_time": 5}}}}
    assert sb.load_requests(write(lines([whole] * 2)))["ttft_s"].tolist() == [1, 1]


def stats(kind, body, room=""):
    return f"[2026-12-01 10:00:00 TP0] ReqTimeStats(rid=r, {room}input_len=900, output_len=9, type={kind}): {body}"


def test_a_unified_servers_queue_is_the_finding_and_its_aborts_are_failures(write):
    bodies = [(3000, 1000), (-500, 1000), (0, 0)]
    log = lines(
        stats("unified", f"queue_duration={q}ms, forward_duration={f}ms, entry_time={9 + i}.5")
        for i, (q, f) in enumerate(bodies)
    )
    requests = sb.load_requests(write(log))
    assert requests["outcome"].tolist() == ["ok", "ok", "cancelled"] and requests["e2e_s"][:2].tolist() == [4, 1]
    assert sb.explain(requests).headline.startswith("Queueing is 75%")
    assert re.search(r"derived from durations +t_done\n", f"{sb.accounting(requests)}\n")


@pytest.mark.parametrize(("transfer_ms", "ttft_s"), [(500, 1.1), (1100, 1.7)], ids=["optimistic", "in turn"])
def test_prefill_that_overlaps_its_bootstrap(write, transfer_ms, ttft_s):
    tail, room = "queue_duration=0ms, forward_duration=1100ms, entry_time=1790000000.5", "bootstrap_room=7, "
    write(
        stats("prefill", f"bootstrap_duration=600ms, {tail}, transfer_speed=1 GB/s, transfer_total=102.4 MB", room),
        "run/p.log",
    )
    decode = f"bootstrap_duration=1ms, alloc_wait_duration=599ms, transfer_duration={transfer_ms}ms, {tail}"
    folder = write(stats("decode", decode, room), "run/d.log").parent
    assert sb.load_requests(folder)["ttft_s"][0] == pytest.approx(ttft_s, abs=1e-3)


def test_a_fixed_state_is_not_bytes_a_token():
    lengths = np.geomspace(200, 60_000, 60).astype(int)
    rows = [
        record(i, (75e6 + 24_576 * n) / 2e9, input_length=n, kv_bytes=75e6 + 24_576 * n) for i, n in enumerate(lengths)
    ]
    assert sb.kv.analyse(table(rows)).gb_per_s.value == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "working", "balance"),
    [
        ("{'tp_size': 4, 'dp_size': 1, 'attn_dp_size': 4, 'moe_dp_size': 2}", [0, 1], 0.5),
        ("ServerArgs(nnodes=2, node_rank=0, dp_size=4)", [0, 1], 1),
        ("ServerArgs(nnodes=2, node_rank=1, dp_size=4)", [2], 0.5),
    ],
)
def test_the_servers_size_from_its_settings(write, settings, working, balance):
    batches = [
        f"[2026-12-01 10:00:{s:02} DP{r} TP{r}] Decode batch, #running-req: 1, #token: 5, x"
        for s in range(9)
        for r in working
    ]
    loads = sb.balance.loads_from_log(write(lines([f"server_args={settings}", *batches])))
    assert sb.balance.work_weighted(loads.tokens) == balance
    assert ("another node's log" in str(loads.findings)) == ("nnodes" in settings)


def test_ids_are_not_counts_and_filler_rows_are_left_out():
    ids = np.argsort(np.random.default_rng(0).random((200, 48, 128)))[..., :8]
    with pytest.raises(sb.InputError, match="model="):
        sb.balance.expert_balance(ids, ep_size=8)
    clean = sb.balance.expert_balance(ids, ep_size=8, model="qwen3-30b-a3b")
    with pytest.warns(sb.DataWarning, match="repeat one expert id"):
        assert sb.balance.expert_balance(np.r_[ids * 0, ids], ep_size=8, model="qwen3-30b-a3b").equals(clean)


def test_a_simulations_memory_does_not_follow_steps_times_ranks(monkeypatch):
    def run():
        tracemalloc.start()
        work = sb.balance.random_requests(300, 100, 8000, range_ratio=0.1)
        summary = sb.balance.simulate(work, ranks=256, max_total_tokens=20_000).summary
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return summary, peak

    whole, _ = run()
    monkeypatch.setattr(simulator, "_BLOCK_CELLS", 1 << 12)
    monkeypatch.setattr(simulator, "_KEPT_CELLS", 1 << 14)
    summary, peak = run()
    assert summary == pytest.approx(whole) and peak < 8000 * 256 * 8 / 3
