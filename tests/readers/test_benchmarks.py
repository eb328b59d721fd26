import json

import pytest

import servebench_lib as sb
from servebench_lib.core.source import Source, count_records

RESULT = {
    "completed": 2,
    "num_prompts": 3,
    "duration": 4.0,
    "request_throughput": 0.5,
    "request_rate": float("inf"),
    "median_ttft_ms": 300.0,
    "input_lens": [10, 20, 30],
    "output_lens": [3, 2, 0],
    "ttfts": [0.2, 0.4, 0.0],
    "itls": [[0.1, 0.2], [0.5], []],
    "errors": ["", "", "reset"],
}


def aiperf_line(phase="profiling", **extra):
    metadata = {"request_start_ns": 1_785_000_000_000_000_000, "request_end_ns": 1_785_000_003_000_000_000}
    values = {"time_to_first_token": 500, "request_latency": 2000, "input_sequence_length": 90}
    metrics = {name: {"value": value, "unit": "tokens" if value == 90 else "ms"} for name, value in values.items()}
    return json.dumps({"metadata": metadata | {"benchmark_phase": phase}, "metrics": metrics} | extra) + "\n"


def test_aiperf(write):
    requests = sb.load_requests(
        write(aiperf_line("warmup") + aiperf_line() + aiperf_line(metrics={}, error={"type": "Gone"}))
    )
    assert count_records(requests) == {"read": 3, "used": 2, "skipped": {"warm-up": 1}}
    assert requests["outcome"].tolist() == ["ok", "error"]
    assert requests.loc[0, ["ttft_s", "e2e_s", "input_length"]].tolist() == pytest.approx([0.5, 2, 90])
    assert "KV time" in set(sb.overview.findings(requests).details["Not in this file"]["phase"])


def test_a_map_applies_to_every_format(write):
    with pytest.warns(sb.DataWarning, match="no field 'prompt'"):
        requests = sb.load_requests(write(RESULT), fields={"route_class": "error", "input_length": "prompt"})
    assert requests["route_class"][2] == "RESET" and requests["input_length"][0] == 10


def test_vllm_failures_have_no_latency(write):
    requests = sb.load_requests(write(RESULT | {"start_times": [100.0, 101.0, 102.0]}))
    assert requests["t_done"][:2].tolist() == pytest.approx([100.5, 101.9])
    assert requests["outcome"][2] == "error" and requests["ttft_s"].isna()[2]


def test_sglang_runs_are_not_pooled_and_get_no_invented_stamps(write):
    first = RESULT | {"total_throughput": 1.0}
    path = write(json.dumps(first) + "\n" + json.dumps(first | {"ttfts": [1.0, 2.0, 0.0]}))
    last = sb.load_requests(path)
    assert last["e2e_s"][:2].tolist() == pytest.approx([1.3, 2.5]) and last["t_proxy_recv"].isna().all()
    assert count_records(last)["skipped"] == {"from another run in the file": 3}
    assert sb.load_requests(path, run=1)["ttft_s"][0] == 0.2


def test_a_summary_has_no_rows(write):
    requests = sb.load_requests(write({k: v for k, v in RESULT.items() if not isinstance(v, list)}))
    assert requests.empty and Source.of(requests).summary["ttft_p50"] == 0.3
    assert "failed" not in sb.load.plot_sweep(sb.load.slo_table([requests], slo_s=1)).texts[0].get_text()


def test_arrays_of_unequal_length_are_refused(write):
    with pytest.raises(sb.InputError, match="input_lens"):
        sb.load_requests(write(RESULT | {"input_lens": [1]}))


def test_workload_traces(write):
    azure = (
        "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:17:03.9799600,48,1\r\n2023-11-16 "
        "18:17:05.4799600,31,8"
    )
    mooncake = [
        {"timestamp": ms, "input_length": n, "output_length": 1, "hash_ids": [0]} for ms, n in ((0, 48), (1500, 31))
    ]
    for content in (azure, mooncake):
        work = sb.balance.as_workload(sb.load_requests(write(content)))
        assert work["arrival_s"].tolist() == pytest.approx([0, 1.5]) and work["input_length"].tolist() == [48, 31]
    event = {
        "event": "request.finished",
        "rid": "a",
        "out": {"meta_info": {"prompt_tokens": 5, "completion_tokens": 2}},
    }
    log = sb.load_requests(write(f'starting\n{{"event": "request.received"}}\n{json.dumps(event)}\n'))
    assert log[["input_length", "output_length"]].to_numpy().tolist() == [[5, 2]]


def test_distserve_reads_the_servers_events_and_a_one_token_reply_has_not_failed(write):
    names = [
        "issued",
        "context_begin",
        "context_end",
        "migration_begin",
        "migration_end",
        "decoding_begin",
        "decoding_end",
    ]
    events = [{"timestamp": 1.7e9 + i / 4, "event_type": name} for i, name in enumerate(names)]
    rows = [
        {"prompt_len": 9, "output_len": n, "start_time": 5.0, "lifecycle_events": events[:last]}
        for n, last in ((8, 7), (1, 5), (8, 5))
    ]
    requests = sb.load_requests(write(rows, "run/a.exp").parent)
    assert requests["outcome"].tolist() == ["ok", "ok", "unfinished"] and requests["ttft_s"][:2].tolist() == [1.25, 1]
    assert requests["kv_copy_s"][0] == 0.25 and "ftl" in str(sb.accounting(requests))
    with pytest.raises(sb.InputError, match="record 1: lifecycle_events"):
        sb.load_requests(write([rows[0] | {"lifecycle_events": [1]}]))
