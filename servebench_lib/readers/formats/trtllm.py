"""TensorRT-LLM's perf metrics, from the disaggregated server or from the workers.

The format is that of `_perf_metrics_schema.py` at commit 1a3b6cd, and of `perf_metrics.py` at 0228a71 for `phases`. A
timestamp up to 50 ms behind an earlier one from another host is moved up to it. In an output folder, only the workers'
files have the transfer's size and timestamps, so they are joined to the server's records.
"""

from typing import Any

import numpy as np
import pandas as pd

from ...core.source import Source
from ...core.values import numbers
from ..format import Files, Format
from ..json_records import dig

_CLOCK_SLACK_S = 0.05  # workers only estimate their offset from the server's clock
_FILE = "file"


def matches(files: Files) -> bool:
    nested = any(dig(files.records.head(100), "phases", side).notna().any() for side in ("disagg", "server"))
    return bool(nested) or any(name in files.records for name in ("gen_perf_metrics", "perf_metrics"))


def read(files: Files) -> pd.DataFrame:
    source = files.source
    source.format = "TensorRT-LLM perf metrics"
    records = _one_for_each_request(files.records, source)

    def either(usual: tuple[str, ...], *under_phases: str) -> "pd.Series[Any]":
        values = dig(records, *usual)
        return values.where(values.notna(), dig(records, "phases", *under_phases))

    def timing(side: str, name: str) -> "pd.Series[float]":
        usual: tuple[str, ...] = (f"{side}_perf_metrics", "perf_metrics", "timing_metrics", name)
        if side == "disagg":
            usual = (f"disagg_{name}",)
        found = either(usual, side, "timing_metrics", name)
        if side == "gen":  # a worker that serves requests whole
            found = found.where(found.notna(), dig(records, "phases", "server", "timing_metrics", name))
        values = numbers(found, source, name)
        return values.where(values > 0)

    def stamp(side: str, name: str) -> "pd.Series[float]":
        return timing(side, f"server_{name}").fillna(timing(side, name))

    sent = stamp("ctx", "arrival_time")
    arrived = sent.fillna(stamp("gen", "arrival_time"))
    first = stamp("gen", "first_token_time")
    stamps = pd.DataFrame(
        {
            "t_proxy_recv": timing("disagg", "server_arrival_time").fillna(arrived),
            "t_prefill_sent": sent,
            "t_prefill_start": timing("ctx", "first_scheduled_time"),
            "t_prefill_done": stamp("ctx", "first_token_time"),
            "t_copy_start": timing("gen", "kv_cache_transfer_start"),
            "t_copy_end": timing("gen", "kv_cache_transfer_end"),
            "t_first_token": timing("disagg", "server_first_token_time").fillna(first),
            "t_done": timing("gen", "last_token_time"),
        }
    )
    if timing("disagg", "server_arrival_time").isna().any():
        source.derived = ["t_proxy_recv", "t_first_token"]
    status = dig(records, "status").fillna("complete")
    return _in_order(stamps, source).assign(
        request_id=either(("gen_perf_metrics", "ctx_request_id"), "gen", "ctx_request_id"),
        offloaded=sent.notna() | stamps["t_copy_end"].notna(),
        prefill_worker=either(("ctx_server",), "disagg", "ctx_server"),
        decode_worker=either(("gen_server",), "disagg", "gen_server"),
        kv_bytes=timing("gen", "kv_cache_size"),
        error=status.where(status != "complete"),
    )


def _one_for_each_request(records: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return the server's records, with what only the workers' have. Without the server's, the workers' are paired."""
    if "perf_metrics" not in records:
        return records
    if "gen_perf_metrics" not in records:
        return _join_workers(records, source)
    from_worker = records["perf_metrics"].notna()
    source.drop("worker's copy of the server's record", int(from_worker.sum()))
    return _with_workers_metrics(records[~from_worker], records[from_worker])


def _in_order(stamps: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return the timestamps with each that is slightly behind an earlier one moved up to it."""
    latest = stamps.cummax(axis="columns")
    behind = latest - stamps
    slight = (behind > 0) & (behind <= _CLOCK_SLACK_S)
    moved = slight.any(axis="columns").sum()
    if moved:
        source.warnings.append(
            f"in {moved:,} records a timestamp was up to {_CLOCK_SLACK_S * 1e3:g} ms behind one from "
            "another host, and was moved up to it"
        )
    return stamps.mask(slight, latest)


def _with_workers_metrics(server: pd.DataFrame, workers: pd.DataFrame) -> pd.DataFrame:
    """Return the server's records with the transfer's times and size, which only the workers' own have."""

    def request_ids(records: pd.DataFrame, *paths: tuple[str, ...]) -> list[Any]:
        options = zip(*(dig(records, *path) for path in paths), strict=True)
        return [next((value for value in row if pd.notna(value)), None) for row in options]

    timings = dig(workers, "perf_metrics", "timing_metrics")
    own = request_ids(workers, ("disagg_request_id",), ("ctx_request_id",))
    copies = {}
    for key, timing in zip(own, timings, strict=True):
        if key is not None and timing and timing.get("kv_cache_size"):
            copies[key] = timing
    ids = request_ids(server, ("disagg_request_id",), ("gen_perf_metrics", "ctx_request_id"))
    for key, timing in zip(ids, dig(server, "gen_perf_metrics", "perf_metrics", "timing_metrics"), strict=True):
        if isinstance(timing, dict):
            timing.update({name: value for name, value in copies.get(key, {}).items() if not timing.get(name)})
    return server


def _join_workers(records: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Pair the workers' own records on `ctx_request_id`; the context side is the earlier."""
    arrival = numbers(dig(records, "perf_metrics", "timing_metrics", "arrival_time"), source, "arrival_time")
    by_request: dict[str, list[dict[Any, Any]]] = {}
    rows = records.astype(object).where(records.notna(), None).to_dict("records")
    for index in np.argsort(arrival.to_numpy()):
        key = rows[index].get("ctx_request_id")
        by_request.setdefault(f"row {index}" if key is None else str(key), []).append(rows[index])
    joined = []
    for parts in by_request.values():
        if len(parts) > 2:
            source.drop("ctx_request_id shared by more than two records", len(parts))
            continue
        ctx, gen = parts if len(parts) == 2 else ({}, parts[0])
        joined.append((ctx, gen, ctx.get(_FILE), gen.get(_FILE), gen.get("status")))
    source.warnings.append(
        "these are workers' own records, paired on ctx_request_id; a pair counts as one record, "
        "and its KV time holds any difference between the two workers' clocks"
    )
    names = ["ctx_perf_metrics", "gen_perf_metrics", "ctx_server", "gen_server", "status"]
    return pd.DataFrame(joined, columns=names)


FORMAT = Format(matches, read, marks=(b'perf_metrics"', b'"timing_metrics"'), hides_failures=True)
