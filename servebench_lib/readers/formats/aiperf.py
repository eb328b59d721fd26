"""AIPerf's per-request export, `profile_export.jsonl`."""

import numpy as np
import pandas as pd

from ...core.source import Source
from ...core.values import TIME_UNITS, gap_arrays, numbers
from ..format import Files, Format
from ..json_records import dig


def matches(files: Files) -> bool:
    return bool(dig(files.records.head(100), "metadata", "request_start_ns").notna().any())


def read(files: Files) -> pd.DataFrame:
    records = files.records
    source = files.source
    source.format = "AIPerf export"
    source.derived = ["t_first_token", "t_done"]
    profiling = dig(records, "metadata", "benchmark_phase").fillna("profiling") == "profiling"
    source.drop("warm-up", int((~profiling).sum()))
    warm_ups = records[~profiling]
    records = records[profiling]

    def metric(name: str) -> "pd.Series[float]":
        return numbers(dig(records, "metrics", name, "value"), source, name)

    def duration_s(name: str) -> "pd.Series[float]":
        units = dig(records, "metrics", name, "unit").fillna("ms")
        if not units.isin(TIME_UNITS).all():
            raise source.error(f"{name} has an unknown unit among {sorted(set(map(str, units)))}")
        return metric(name) / units.map(TIME_UNITS).astype(float)

    def stamp(name: str) -> "pd.Series[float]":
        return numbers(dig(records, "metadata", name), source, name) / 1e9

    start = stamp("request_start_ns")
    latency = duration_s("request_latency")
    due = stamp("credit_issued_ns").clip(upper=start)  # from then it waited in the client
    faults = [dig(records, "metadata", "was_cancelled").eq(True), dig(records, "error").notna(), latency.isna()]
    rows = pd.DataFrame(
        {
            "request_id": dig(records, "metadata", "x_request_id"),
            "outcome": np.select(faults, ["cancelled", "error", "unfinished"], "ok"),
            "input_length": metric("input_sequence_length"),
            "output_length": metric("output_sequence_length"),
            "cache_hit": metric("usage_prompt_cache_read_tokens"),
            "t_proxy_recv": due.fillna(start),
            "t_prefill_sent": start.where(due.notna()),
            "t_first_token": start + duration_s("time_to_first_token"),
            "t_done": (start + latency).fillna(stamp("request_end_ns")),
            "error": dig(records, "error", "type"),
            "conversation_id": dig(records, "metadata", "conversation_id"),
            "turn_index": dig(records, "metadata", "turn_index"),
        }
    )
    _add_warm_ups(rows, warm_ups, source)
    _add_gaps(rows, records, source)
    return rows


def _add_warm_ups(rows: pd.DataFrame, warm_ups: pd.DataFrame, source: Source) -> None:
    """Add the length of each conversation's last prompt in the warm-up, which its next turn can find in the cache."""
    lengths = numbers(dig(warm_ups, "metrics", "input_sequence_length", "value"), source, "input_sequence_length")
    if lengths.notna().any():
        by_conversation = lengths.groupby(dig(warm_ups, "metadata", "conversation_id")).last()
        rows["warm_up_length"] = rows["conversation_id"].map(by_conversation)


def _add_gaps(rows: pd.DataFrame, records: pd.DataFrame, source: Source) -> None:
    gaps = dig(records, "metrics", "inter_chunk_latency", "value")
    if gaps.notna().any():
        per_s = dig(records, "metrics", "inter_chunk_latency", "unit").map(TIME_UNITS).fillna(1e3)
        rows["gaps_s"] = gap_arrays(gaps, source, "inter_chunk_latency") / per_s


FORMAT = Format(matches, read)
