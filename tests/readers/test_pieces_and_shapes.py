"""Runs in pieces, the shapes that people save, and limits."""

import bz2
import gzip
import json
import lzma

import numpy as np
import pandas as pd
import pytest
import zstandard
from builders import record, records_of

import servebench_lib as sb
from servebench_lib.core.table import STAMPS
from servebench_lib.readers import files
from servebench_lib.review.writing import publish

ROWS = [record(i, kv_s=0.5 + i) for i in range(4)]
TEXT = json.dumps(ROWS).encode()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def contended(later_s=0.0):
    """Two runs on a shared link, each starting near zero, the second moved this much later."""
    first, second = (sb.kv.synthetic_dump("shared_link", transfers=200, seed=seed) for seed in (1, 2))
    return records_of(first) + records_of(second.assign(**{name: second[name] + later_s for name in STAMPS}))


def test_a_restart_is_said_and_keeps_the_overlap_right(write):
    with pytest.warns(sb.DataWarning, match="jumps back at record 301"):
        diagnosis = sb.kv.diagnose(sb.load_requests(write(lines(contended()))))
    assert diagnosis.cause == "shared_link" and diagnosis.slope.value == pytest.approx(0.021, rel=0.03)


@pytest.mark.parametrize("key", ["decode_worker", "route_class", "t_done", "input_length", "request_id"])
def test_a_file_in_another_order_is_no_restart(write, key):
    rows = records_of(sb.kv.synthetic_dump("shared_link"))
    requests = sb.load_requests(write(sorted(rows, key=lambda row: row[key])))
    assert sorted(requests["t_done"]) == sorted(row["t_done"] for row in rows)


def test_an_idle_gap_is_not_throughput(write):
    with pytest.warns(sb.DataWarning, match="1 idle gap"):
        apart = sb.load_requests(write(contended(6 * 3600)))
    together = sb.load_requests(write(contended()))
    assert sb.load.throughput(apart).value == pytest.approx(sb.load.throughput(together).value, rel=0.01)
    rates = sb.compare.compare_runs(together, apart).mix["arrivals_per_s"]
    gaps_s = np.diff(np.sort(apart["t_proxy_recv"]))
    assert rates[1] == pytest.approx(1 / gaps_s[gaps_s < 3600].mean(), rel=0.01)


@pytest.mark.parametrize(
    "names",
    [
        ["breakdown.jsonl.10", "breakdown.jsonl.2.gz", "breakdown.jsonl.1", "breakdown.jsonl"],
        ["run.jsonl-20260101", "run.jsonl-20260102", "run.jsonl-20260103", "run.jsonl"],
        ["breakdown.0.jsonl", "breakdown.1.jsonl", "breakdown.2.jsonl", "breakdown.10.jsonl"],
    ],
)
def test_rotated_segments_are_one_run(write, tmp_path, names):
    for name, row in zip(names, ROWS, strict=True):
        write(gzip.compress(lines([row]).encode()) if name.endswith("gz") else lines([row]), name)
    assert sb.load_requests(tmp_path)["kv_s"].tolist() == [0.5, 1.5, 2.5, 3.5]


def with_comma(row):
    return row | {k: str(pd.Timestamp(row[k], unit="s")).replace(".", ",") for k in STAMPS}


SHAPES = {
    "wrapped with other lists": {"config": {"tp": 8}, "workers": [{"name": "d0"}], "requests": ROWS},
    "keyed by id": {row["request_id"]: row for row in ROWS},
    **{f"pandas, {o}": pd.DataFrame(ROWS).to_json(orient=o) for o in ("columns", "split", "index", "table")},
    "lists by column": pd.DataFrame(ROWS).to_dict("list"),
    "ISO with a comma": [with_comma(row) for row in ROWS],
    "a long prompt": pd.DataFrame(ROWS).assign(prompt='say "a",\n' * 30_000).to_csv(index=False),
    "xz": lzma.compress(TEXT),
    "bz2": bz2.compress(TEXT),
    "zst": zstandard.compress(TEXT),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_table(write, shape):
    assert sb.load_requests(write(SHAPES[shape]))["kv_s"].tolist() == pytest.approx([0.5, 1.5, 2.5, 3.5])


@pytest.mark.parametrize("newline", ["", "\n"])
@pytest.mark.long
def test_a_line_torn_anywhere_is_counted(write, newline):
    torn = json.dumps(record(9))
    for end in range(1, len(torn)):
        requests = sb.load_requests(write(lines(ROWS[:2]) + torn[:end] + newline + lines(ROWS[2:])))
        assert sb.accounting(requests).numbers.records == {"read": 5, "used": 4, "skipped": {"torn line": 1}}


def test_a_folder_that_a_review_was_written_into(write, tmp_path):
    write(ROWS, "run/night.json")
    manifest = {"format_version": 1, "inputs": [], "versions": {"servebench": "0"}}
    publish(write("ReqTimeStats(", "draft/report.html").parent, tmp_path / "run", manifest)
    assert len(sb.load_requests(tmp_path / "run")) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# HELP vllm:x a\n# TYPE vllm:x gauge\nvllm:x 1\n", "Prometheus.*per-request"),
        ("INFO 05-30 Engine 000: Avg prompt throughput: 9.0 tokens/s\n", "vLLM server log.*--save-detailed"),
        ({"benchmarks": [{"requests": {}}]}, "GuideLLM report of an older version"),
        (b"PK\x03\x04", "Excel.*CSV"),
        ({"before": ROWS, "after": ROWS}, "several lists.*'before', 'after'"),
    ],
)
def test_what_is_not_read_says_what_would_be(write, content, message):
    with pytest.raises(sb.InputError, match=message):
        sb.load_requests(write(content))


@pytest.mark.long
def test_limits_are_named(write, monkeypatch):
    spread = lines({"t_done": i, f"step_{i // 40}": 1, "pad": "x" * 150} for i in range(50_000))
    wide = ",".join(["t_done", *map(str, range(1500))]) + "\n" + ",".join("1" * 1501) + "\n"
    for content in (spread, wide, pd.DataFrame(np.ones((1, 1500))).add_prefix("c").to_parquet()):
        with pytest.raises(sb.InputError, match="limit of 1,000 different fields"):
            sb.load_requests(write(content))
    monkeypatch.setattr(files, "MAX_ROWS", 3)
    monkeypatch.setattr(pd, "read_parquet", pytest.fail)
    with pytest.raises(sb.InputError, match="4 records are more than the limit of 3"):
        sb.load_requests(write(pd.DataFrame(ROWS).to_parquet()))


def test_a_spreadsheets_row_of_totals_is_no_request(write):
    rows = "request_id,input_length,kv_s\na,100,1.5\nb,200,2.5\nc,400,1\n"
    assert sb.accounting(sb.load_requests(write(rows + "Total,700,5\n"))).numbers.records["skipped"] == {
        "row of totals": 1
    }
    assert len(sb.load_requests(write(rows + "d,700,2\n"))) == 4
