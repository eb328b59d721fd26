import json
from functools import partial

import engines
import numpy as np
import pytest
from builders import records_of

import servebench_lib as sb
from servebench_lib.core.source import Source, count_records
from servebench_lib.kv.synthetic import KNOWN_CAUSES

WRITERS = {
    "sglang, old": partial(engines.write_sglang, old=True, skew_s=54_321.0),
    "sglang, new": partial(engines.write_sglang, old=False, skew_s=-0.8),
    "trtllm": engines.write_trtllm,
    "dynamo": engines.write_dynamo,
}


def offloaded(cause="size", n=400):
    dump = sb.kv.synthetic_dump(cause, transfers=n, seed=1)
    return records_of(dump[dump["offloaded"]])


@pytest.mark.parametrize("engine", WRITERS)
# These writers log all of KV time as the transfer, which rules out the other causes.
@pytest.mark.parametrize("cause", [cause for cause in KNOWN_CAUSES if cause not in ("polling", "recompute")])
def test_a_rewritten_dump_keeps_its_cause(tmp_path, engine, cause):
    requests = sb.load_requests(WRITERS[engine](offloaded(cause), tmp_path))
    if (engine, cause) == ("trtllm", "decode_step"):  # with no output lengths, steps show only as ends that bunch
        cause = "worker_stall"
    assert len(requests) == 400 and sb.kv.diagnose(requests).cause == cause


@pytest.mark.parametrize("old", [True, False])
def test_sglang_kv_time_is_neither_transfer_duration_nor_clock_skew(tmp_path, old):
    rows = offloaded(n=30)
    with pytest.warns(sb.DataWarning, match="clocks differ"):
        requests = sb.load_requests(engines.write_sglang(rows, tmp_path, old=old, skew_s=3.0))
    assert requests["kv_s"].tolist() == pytest.approx(
        [r["t_first_token"] - r["t_prefill_done"] for r in rows], abs=0.01
    )
    assert "t_prefill_done" in str(sb.accounting(requests))
    assert set(requests["decode_worker"]) == {"DP0", "DP1", "DP2", "DP3"}


def test_sglang_lines_that_are_no_transfer_are_counted(write):
    lines = [engines.sglang_lines(row, i, old=False) for i, row in enumerate(offloaded(n=5))]
    prefill, decode = (list(side) for side in zip(*lines, strict=True))
    prefill[1] = prefill[1].partition("transfer_speed")[0] + "transfer_speed=0.00 GB/s, transfer_total=0.00 MB"
    decode[2] = decode[2].replace("rid=d", "rid=HEALTH_CHECK_")
    write("\n".join([*prefill, prefill[0], prefill[0][:150]]), "prefill.log")
    records = sb.kv.analyse(sb.load_requests(write("\n".join(decode), "decode.log").parent)).records
    reasons = [
        "incomplete line",
        "health check or warm-up",
        "duplicate line",
        "without t_prefill_done",
        "unfinished or failed",
    ]
    assert records == {"read": 8, "used": 3, "skipped": dict.fromkeys(reasons, 1)}


def test_a_rate_above_the_links_is_called_an_error(write):
    lines = [
        line for i, row in enumerate(offloaded(n=30)) for line in engines.sglang_lines(row, i, old=False, send_s=0.02)
    ]
    analysis = sb.kv.analyse(sb.load_requests(write("\n".join(lines), "both.log")), link_gbps=400)
    assert "faster_than_link" in analysis.findings and analysis.facts["faster_than_link"] == 30
    assert sb.kv.what_if(analysis.diagnosis, link_speed=2).prediction() is None


def test_trtllm_is_analysed_per_byte_and_split(write, cli):
    path = write([engines.trtllm_record(row, i, wait_s=0.03, after_s=0.02) for i, row in enumerate(offloaded())])
    requests = sb.load_requests(path)
    assert np.allclose(requests[["kv_wait_s", "kv_after_s"]], [0.03, 0.02])
    result = cli("kv", path, "--json")[1]
    assert result["diagnosis"]["s_per_1k"] is None and result["slowest"][0]["input_length"] is None
    assert result["diagnosis"]["s_per_gb"] == pytest.approx(0.021e6 / engines.BYTES_PER_TOKEN, rel=0.05)


def test_the_copys_own_stamps_see_through_an_erratic_wait(write):
    rows, waits = offloaded("shared_link"), np.random.default_rng(0).exponential(1.5, 400)
    for row, wait in zip(rows, waits, strict=True):
        row["t_first_token"], row["t_done"] = row["t_first_token"] + wait, row["t_done"] + wait
    blurred = sb.kv.diagnose(sb.load_requests(write(rows))).scatter
    timed = write([engines.trtllm_record(row, i, after_s=waits[i]) for i, row in enumerate(rows)])
    diagnosis = sb.kv.diagnose(sb.load_requests(timed))
    assert diagnosis.cause == "shared_link" and diagnosis.scatter < blurred / 2
    assert diagnosis.slope.value * engines.BYTES_PER_TOKEN / 1e6 == pytest.approx(0.021, rel=0.03)


def test_trtllm_variants(write):
    row = offloaded(n=1)[0]
    full, kv_s = engines.trtllm_record(row, 1, wait_s=-0.004), row["t_first_token"] - row["t_prefill_done"]
    phases = {side: full[f"{side}_perf_metrics"]["perf_metrics"] for side in ("ctx", "gen")}
    phases["disagg"] = {"timing_metrics": {"server_arrival_time": row["t_proxy_recv"]}}
    oldest = {k: v for k, v in full.items() if not k.startswith("disagg")}
    for content in ([full], [oldest], [{"phases": phases}], [full["gen_perf_metrics"], full["ctx_perf_metrics"]]):
        requests = sb.load_requests(write(content))
        assert requests[["kv_s", "kv_wait_s"]].to_numpy().ravel().tolist() == pytest.approx([kv_s, 0])
    assert sb.load_requests(write([full | {"ctx_perf_metrics": None}]))["kv_s"].isna().all()


def test_dynamo_ids_keep_their_bits_and_ttft_includes_the_transfer(write):
    rows = offloaded(n=20)
    events = [engines.dynamo_event(row) for row in rows]
    others = [events[0] | {"event_type": "tool_end"}, events[0] | {"request": {"request_id": "x", "replay": {}}}]
    requests = sb.load_requests(write("\n".join(map(json.dumps, events + others))))
    assert set(requests["decode_worker"]) == {str(2**63 + i) for i in range(4)}
    assert requests["ttft_s"][0] == pytest.approx(rows[0]["t_first_token"] - rows[0]["t_proxy_recv"], abs=1e-5)
    assert count_records(requests)["read"] == 22 and "t_first_token" in Source.of(requests).derived
