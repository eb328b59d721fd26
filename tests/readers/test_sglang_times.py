"""Time stats of requests that were retracted, sent in chunks, or logged on a clock that jumps."""

import json

import numpy as np
import pandas as pd
import pytest
from builders import EPOCH

import servebench_lib as sb

COUNT, PREFILL_S, SEND_S, DECODE_S, PAUSE_S, UNTIL_PAUSE_S = 60, 1.6, 0.04, 8.0, 2.0, 3.0


def line(kind, i, ended, entry, durations, more=""):
    room = "" if kind == "unified" else f"bootstrap_room={i}, "
    body = ", ".join(f"{name}_duration={1e3 * s:.2f}ms" for name, s in durations.items())
    head = f"rid=q{i}, {room}input_len=32768, cached_input_len=0, output_len=400, type={kind}"
    when = f"{pd.Timestamp(ended, unit='s'):%Y-%m-%d %H:%M:%S}"
    return f"[{when} TP0] ReqTimeStats({head}): {body}, entry_time={entry:.3f}{more}\n"


def logs(write, backend="mooncake", retracted=(), ahead_s=lambda i: 0):
    settings = f"server_args={{'disaggregation_transfer_backend': '{backend}', 'chunked_prefill_size': 8192}}\n"
    prefill, decode = [settings], [settings]
    timed_s = SEND_S + 0.75 * PREFILL_S * (backend == "nixl")
    for i in range(COUNT):
        start, paused, sent_s = EPOCH + 3.37 * i, i in retracted, PREFILL_S + SEND_S
        speed = f", transfer_speed={100 / timed_s:.2f} GB/s, transfer_total=102400 MB"
        prefill.append(line("prefill", i, start + sent_s, start, {"queue": 0, "forward": sent_s}, speed))
        times = {"transfer": sent_s + UNTIL_PAUSE_S * paused, "queue": PAUSE_S * paused}
        times["forward"] = DECODE_S + PAUSE_S * paused
        decode.append(line("decode", i, start + ahead_s(i) + sent_s + times["forward"], start + ahead_s(i), times))
    write("".join(prefill), "run/prefill.log")
    return sb.load_requests(write("".join(decode), "run/decode.log").parent)


@pytest.mark.parametrize(
    "fault",
    [
        {"backend": "nixl"},
        {"retracted": range(0, COUNT, 5)},
        {"retracted": range(0, COUNT, 5), "ahead_s": lambda i: 0.4},
        {"ahead_s": lambda i: 0.4 * (i > 20)},
        {"ahead_s": lambda i: -0.4 * (i > 40)},
    ],
)
def test_ttft_and_kv_time_are_as_they_were(write, fault):
    requests = logs(write, **fault)
    assert requests["ttft_s"].to_numpy() == pytest.approx(PREFILL_S + SEND_S, abs=0.005)
    assert requests["kv_s"].to_numpy() == pytest.approx(SEND_S, abs=0.005)
    assert np.flatnonzero(requests["retracted"]).tolist() == list(fault.get("retracted", ()))


def test_a_unified_servers_pause_counts_once(write):
    paused = np.arange(COUNT) % 5 == 0
    forward_s, start = DECODE_S + PAUSE_S * paused, EPOCH + 3.37 * np.arange(COUNT)
    times = [{"queue": PAUSE_S * paused[i], "forward": forward_s[i]} for i in range(COUNT)]
    lines = [line("unified", i, (start + forward_s)[i], (start + 3 * paused)[i], times[i]) for i in range(COUNT)]
    assert sb.load_requests(write("".join(lines), "a.log"))["e2e_s"].tolist() == pytest.approx(forward_s)


def test_the_request_log_has_aborts_and_latencies(write):
    ends = [{"finish_reason": {"type": kind}, "e2e_latency": 2.5} for kind in ("stop", "abort")]
    counts = {"prompt_tokens": 9, "completion_tokens": 3}
    events = [json.dumps({"event": "request.finished", "out": {"meta_info": counts | end}}) for end in ends]
    requests = sb.load_requests(write("\n".join(events), "a.log"))
    assert requests[["outcome", "e2e_s"]].to_numpy().tolist() == [["ok", 2.5], ["cancelled", 2.5]]
