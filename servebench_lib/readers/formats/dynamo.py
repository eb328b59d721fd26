"""Dynamo's request trace, `dynamo.request.trace.v1`. All times are on the frontend's clock.

The format is that of `request_trace/types.rs` at commit 0366e63, and of `timing.rs` at 0353adc. Its `ttft_ms` stops at
the prefill worker's token, so our TTFT adds the transfer estimate. Version 1.3 writes no timings by default, and is
read as a workload.
"""

from typing import Any

import numpy as np
import pandas as pd

from ...core.source import Source
from ...core.values import TEXT, numbers
from ..format import Files, Format
from ..json_records import dig

SCHEMAS = ("dynamo.request.trace.v1", "dynamo.agent.trace.v1")  # the second is the earlier name


def _field(records: pd.DataFrame, *keys: str) -> "pd.Series[Any]":
    """Return a field of each event. A row is the event itself or `{timestamp, event}`."""
    bare = dig(records, *keys)
    return bare.where(bare.notna(), dig(records, "event", *keys))


def matches(files: Files) -> bool:
    return bool(_field(files.records.head(100), "schema").astype(TEXT).str.startswith("dynamo.").any())


def read(files: Files) -> pd.DataFrame:
    source = files.source
    source.format = "Dynamo request trace"
    source.derived = ["t_prefill_sent", "t_prefill_done", "t_first_token", "t_done"]
    records = _timed_ends(files.records, source)

    def span_s(name: str) -> "pd.Series[float]":
        return numbers(_field(records, "request", name), source, name) / 1e3

    def worker(role: str) -> "pd.Series[str]":
        name = _field(records, "request", "worker", f"{role}_worker_id").astype(TEXT)
        rank = _field(records, "request", "worker", f"{role}_dp_rank").astype(TEXT)
        return name + ("/DP" + rank).fillna("") if rank.nunique() > 1 else name

    received = span_s("request_received_ms")
    kv_s = span_s("kv_transfer_estimated_latency_ms")
    prefill = worker("prefill")
    decode = worker("decode")
    offloaded = kv_s.notna() | (prefill.notna() & decode.notna() & (prefill != decode))
    sent = received + span_s("prefill_wait_time_ms")
    # When disaggregated, ttft_ms stops at the prefill worker's token.
    token = (sent + span_s("prefill_time_ms")).fillna(received + span_s("ttft_ms"))
    first = (token + kv_s).where(offloaded, token)
    done = received + span_s("total_time_ms")
    outcome = _failures(records)
    length = _field(records, "request", "input_tokens")
    if len(records) and done.isna().all() and token.isna().all():
        outcome = outcome.where(outcome.notna(), "ok")
        source.warnings.append(
            "this trace has no timings, as Dynamo 1.3 writes by default, so it was read as a workload; "
            "1.6.1 writes them for every request"
        )
    if _field(records, "request", "cached_tokens").fillna(0).astype(bool).any():
        source.estimated = ["cache_hit"]
    trajectory = _field(records, "agent_context", "trajectory_id")  # a session's subagents each have their own
    return pd.DataFrame(
        {
            "request_id": _field(records, "request", "request_id"),
            "session_id": trajectory.where(trajectory.notna(), _field(records, "agent_context", "session_id")),
            "offloaded": offloaded,
            "outcome": outcome,
            "input_length": length.where(length.notna(), _field(records, "request", "replay", "input_length")),
            "output_length": _field(records, "request", "output_tokens"),
            "cache_hit": _field(records, "request", "cached_tokens"),
            "prefill_worker": prefill.where(offloaded),
            "decode_worker": decode,
            "t_proxy_recv": received,
            "t_prefill_sent": sent.where(offloaded),
            "t_prefill_done": token.where(offloaded),
            "t_first_token": first,
            "t_done": done.mask((first - done).between(0, 1e-3), first),  # rounding
            **_blocks(records, source),
        }
    )


def _timed_ends(records: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return the `request_end` events that have an arrival time, and count the others as dropped."""
    known = _field(records, "schema").isin(SCHEMAS)
    if not known.any():
        raise source.error(f"schema {_field(records, 'schema').iloc[0]!r} is not one of {', '.join(SCHEMAS)}")
    ends = known & (_field(records, "event_type") == "request_end")
    timed = ends & _field(records, "request", "request_received_ms").notna()
    source.drop("not a request_end event", int((~ends).sum()))
    source.drop("request_end with no timing", int((ends & ~timed).sum()))
    return records[timed]


def _failures(records: pd.DataFrame) -> "pd.Series[Any]":
    """Return each request's outcome if its finish reason names a failure. An error's reason can carry its message."""
    outcomes = pd.Series(None, records.index, object)
    for key in ("backend_finish_reason", "finish_reason"):
        reason = _field(records, "request", "finish_reason_metadata", key).astype(TEXT).str.lower()
        outcomes[reason.str.contains("error", na=False)] = "error"
        outcomes[reason.str.contains("cancel|abort", na=False)] = "cancelled"
    return outcomes


def _blocks(records: pd.DataFrame, source: Source) -> dict[str, "pd.Series[Any]"]:
    hashes = _field(records, "request", "replay", "input_sequence_hashes").dropna()
    try:
        hashes = pd.Series([np.array(each, np.uint64) for each in hashes], hashes.index, object)
    except (TypeError, ValueError, OverflowError) as error:
        raise source.error(f"input_sequence_hashes must be lists of unsigned 64-bit numbers: {error}") from None
    block_tokens = numbers(_field(records, "request", "replay", "trace_block_size"), source, "trace_block_size")
    return {"hash_ids": hashes.reindex(records.index), "block_tokens": block_tokens} if len(hashes) else {}


FORMAT = Format(matches, read, marks=tuple(schema.encode() for schema in SCHEMAS))
