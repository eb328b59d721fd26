"""Synthetic dumps rewritten as each engine writes its records. The readers' docstrings name the versions."""

import gzip
import json

BYTES_PER_TOKEN = 70_272


def sglang_lines(row, room, *, old, skew_s=0.0, send_s=None):
    """The prefill line and the decode line of one request."""
    recv, pdone, first, done = (row[k] for k in ("t_proxy_recv", "t_prefill_done", "t_first_token", "t_done"))
    send_s = send_s or first - pdone
    mib = row["input_length"] * BYTES_PER_TOKEN / 2**20
    speed, queue = mib / 1024 / send_s, (row["t_prefill_sent"] - recv) * 1e3
    forward, transfer, decode = (pdone + send_s - recv) * 1e3 - queue, (first - recv) * 1e3 - 2, (done - first) * 1e3
    n_in, n_out, cached = (int(row[k]) for k in ("input_length", "output_length", "cache_hit"))
    rank = row["decode_worker"][1:]
    if old:
        head = f"Req Time Stats(rid={{}}{room}, bootstrap_room={room}, input len={n_in}, output len={{}}, type={{}}): "
        bodies = (
            f"bootstrap_queue_duration({queue:.2f}ms) = bootstrap({queue:.2f}ms) + alloc_wait(0.00ms); "
            f"queue_duration=0.00ms, forward_duration={forward:.2f}ms, start={recv:.3f}, "
            f"transfer_speed={speed:.2f}GB/s, transfer_total={mib:.2f}MB, #retries=0",
            "prealloc_queue_duration(1.50ms) = bootstrap(1.00ms) + alloc_wait(0.50ms); "
            f"transfer_duration={transfer:.2f}ms; queue_duration=0.50ms, forward_duration={decode:.2f}ms, "
            f"start={recv + skew_s:.3f}",
        )
    else:
        head = (
            f"ReqTimeStats(rid={{}}{room}, bootstrap_room={room}, input_len={n_in}, cached_input_len={cached}, "
            "output_len={}, attempts=0, type={}): "
        )
        bodies = (
            f"bootstrap_duration={queue:.2f}ms, queue_duration=0.00ms, forward_duration={forward:.2f}ms, "
            f"entry_time={recv:.3f}, transfer_speed={speed:.2f} GB/s, transfer_total={mib:.2f} MB",
            f"bootstrap_duration=1.00ms, alloc_wait_duration=0.50ms, transfer_duration={transfer:.2f}ms, "
            f"queue_duration=0.50ms, forward_duration={decode:.2f}ms, entry_time={recv + skew_s:.3f}",
        )
    return (
        f"[2026-01-01 00:00:00 TP0] {head.format('p', 1, 'prefill')}{bodies[0]}",
        f"[2026-01-01 00:00:00 DP{rank} TP{rank}] {head.format('d', n_out, 'decode')}{bodies[1]}",
    )


def write_sglang(rows, folder, *, old, skew_s):
    pairs = [sglang_lines(row, 2**62 + i, old=old, skew_s=skew_s) for i, row in enumerate(rows)]
    for name, lines in zip(("prefill.log", "decode.log"), zip(*pairs, strict=True), strict=True):
        noise = '\n\x1b[32m[2026-01-01 00:00:00] INFO:\x1b[0m 127.0.0.1 - "POST /generate HTTP/1.1" 200 OK\r\n'
        (folder / name).write_text(noise.join(lines) + "\n")
    return folder


def trtllm_record(row, number, wait_s=0.001, after_s=0.001):
    def worker(**timing):
        return {"request_id": number, "ctx_request_id": number, "perf_metrics": {"timing_metrics": timing}}

    sent, pdone, first = row["t_prefill_sent"], row["t_prefill_done"], row["t_first_token"]
    return {
        "ctx_server": "ctx:8001",
        "gen_server": row["decode_worker"],
        "disagg_server_arrival_time": row["t_proxy_recv"],
        "disagg_server_first_token_time": first,
        "ctx_perf_metrics": worker(
            server_arrival_time=sent, arrival_time=sent, server_first_token_time=pdone, last_token_time=pdone
        ),
        "gen_perf_metrics": worker(
            server_arrival_time=pdone,
            arrival_time=pdone,
            kv_cache_transfer_start=pdone + wait_s,
            kv_cache_transfer_end=first - after_s,
            kv_cache_size=int(row["input_length"]) * BYTES_PER_TOKEN,
            first_scheduled_time=first,
            server_first_token_time=first,
            last_token_time=row["t_done"],
        ),
    }


def write_trtllm(rows, folder):
    (folder / "perf_metrics.json").write_text(json.dumps([trtllm_record(row, i) for i, row in enumerate(rows)]))
    return folder


def dynamo_event(row):
    recv = row["t_proxy_recv"]
    request = {
        "request_id": row["request_id"],
        "input_tokens": int(row["input_length"]),
        "output_tokens": int(row["output_length"]),
        "cached_tokens": int(row["cache_hit"]),
        "request_received_ms": round((1_780_000_000 + recv) * 1e3),
        "prefill_wait_time_ms": (row["t_prefill_sent"] - recv) * 1e3,
        "prefill_time_ms": (row["t_prefill_done"] - row["t_prefill_sent"]) * 1e3,
        "ttft_ms": (row["t_prefill_done"] - recv) * 1e3,
        "total_time_ms": (row["t_done"] - recv) * 1e3,
        "kv_transfer_estimated_latency_ms": (row["t_first_token"] - row["t_prefill_done"]) * 1e3,
        "worker": {"prefill_worker_id": 7, "decode_worker_id": 2**63 + int(row["decode_worker"][1:])},
    }
    return {
        "schema": "dynamo.request.trace.v1",
        "event_type": "request_end",
        "event_time_unix_ms": 0,
        "request": request,
    }


def write_dynamo(rows, folder):
    lines = [json.dumps({"timestamp": i, "event": dynamo_event(row)}) + "\n" for i, row in enumerate(rows)]
    for segment, part in enumerate((lines[:100], lines[100:])):
        (folder / f"trace.{segment:06}.jsonl.gz").write_bytes(gzip.compress("".join(part).encode()))
    return folder
