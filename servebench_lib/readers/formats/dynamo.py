"""Dynamo's request trace, `dynamo.request.trace.v1`. All times are on the frontend's clock."""

from typing import Any

import pandas as pd

from ...core.values import numbers
from ..format import Files, Format
from ..json_records import dig

SCHEMA = "dynamo.request.trace.v1"


def _field(records: pd.DataFrame, *keys: str) -> "pd.Series[Any]":
    """A row is the event itself or `{timestamp, event}`."""
    bare = dig(records, *keys)
    return bare.where(bare.notna(), dig(records, "event", *keys))


def matches(files: Files) -> bool:
    return bool(_field(files.records.head(100), "schema").astype("str").str.startswith("dynamo.").any())


def read(files: Files) -> pd.DataFrame:
    records, source = files.records, files.source
    source.format = "Dynamo request trace"
    source.derived = ["t_prefill_sent", "t_prefill_done", "t_first_token", "t_done"]
    known = _field(records, "schema") == SCHEMA
    if not known.any():
        raise source.error(f"schema {_field(records, 'schema').iloc[0]!r} is not {SCHEMA!r}")
    ends = known & (_field(records, "event_type") == "request_end")
    timed = ends & _field(records, "request", "request_received_ms").notna()
    source.drop("not a request_end event", int((~ends).sum()))
    source.drop("request_end with no timing", int((ends & ~timed).sum()))
    records = records[timed]

    def span_s(name: str) -> "pd.Series[float]":
        return numbers(_field(records, "request", name), source, name) / 1e3

    def worker(role: str) -> "pd.Series[str]":
        name = _field(records, "request", "worker", f"{role}_worker_id").astype("str")
        rank = _field(records, "request", "worker", f"{role}_dp_rank").astype("str")
        return name + ("/DP" + rank).fillna("") if rank.nunique() > 1 else name

    received, kv_s = span_s("request_received_ms"), span_s("kv_transfer_estimated_latency_ms")
    prefill, decode = worker("prefill"), worker("decode")
    offloaded = kv_s.notna() | (prefill.notna() & decode.notna() & (prefill != decode))
    sent = received + span_s("prefill_wait_time_ms")
    # When disaggregated, ttft_ms stops at the prefill worker's token.
    token = (sent + span_s("prefill_time_ms")).fillna(received + span_s("ttft_ms"))
    first, done = (token + kv_s).where(offloaded, token), received + span_s("total_time_ms")
    return pd.DataFrame(
        {
            "request_id": _field(records, "request", "request_id"),
            "offloaded": offloaded,
            "input_length": _field(records, "request", "input_tokens"),
            "output_length": _field(records, "request", "output_tokens"),
            "cache_hit": _field(records, "request", "cached_tokens"),
            "prefill_worker": prefill.where(offloaded),
            "decode_worker": decode,
            "t_proxy_recv": received,
            "t_prefill_sent": sent.where(offloaded),
            "t_prefill_done": token.where(offloaded),
            "t_first_token": first,
            "t_done": done.mask((first - done).between(0, 1e-3), first),  # rounding
        }
    )


FORMAT = Format(matches, read, marks=(SCHEMA.encode(),))
