"""AIPerf's per-request export, `profile_export.jsonl`."""

import numpy as np
import pandas as pd

from ...core.values import TIME_UNITS, numbers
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
    warm_lengths = numbers(dig(warm_ups, "metrics", "input_sequence_length", "value"), source, "input_sequence_length")
    if warm_lengths.notna().any():  # a conversation that began in the warm-up can find that turn's prompt
        by_conversation = warm_lengths.groupby(dig(warm_ups, "metadata", "conversation_id")).last()
        rows["warm_up_length"] = rows["conversation_id"].map(by_conversation)
    gaps = dig(records, "metrics", "inter_chunk_latency", "value")
    per_s = dig(records, "metrics", "inter_chunk_latency", "unit").map(TIME_UNITS).fillna(1e3)
    try:
        gaps_s = [np.array(each or (), float, ndmin=1) / unit for each, unit in zip(gaps, per_s, strict=True)]
    except (TypeError, ValueError):
        raise source.error("inter_chunk_latency must hold a list of numbers for each request") from None
    return rows.assign(gaps_s=pd.Series(gaps_s, rows.index, object)) if gaps.notna().any() else rows


FORMAT = Format(matches, read)
