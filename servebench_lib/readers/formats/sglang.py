"""SGLang's request time stats, with prefill's and decode's lines joined on the bootstrap room.

The format is that of SGLang 0.5.5, 0.5.10 and 1.0.1. The send time is `transfer_total / transfer_speed`, and KV time
runs from that long before prefill ends until decode starts. Decode's `transfer_duration` also covers prefill, so it is
not used. `transfer_speed` has two decimals, and divides all bytes by the last chunk's time, so it can exceed the link's
rate. Health checks and the four-token warm-up are skipped, and aborted requests count as cancelled.
"""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ...core.source import Source
from ..files import log_lines
from ..format import Files, Format
from ..settings import parse_settings
from ..sglang_log import STAMP
from . import sglang_times

MARKS = (b"ReqTimeStats(", b"Req Time Stats(")
_LINE = re.compile(r"Req ?Time ?Stats\((?P<head>.*?type=\w+[^)]*)\):(?P<body>.*)")
_HEAD = re.compile(r"(\w[\w ]*)=([^,]*)")
_BODY = re.compile(r"(\w+)[=(](-?\d+(?:\.\d+)?)")
_RANK = re.compile(r"\[[^\]]* (DP\d+)[^\]]*\]")
_LOGGED = re.compile(STAMP)
_STARTS = ("entry_time", "start", "start_time")
_WAITS = ("bootstrap_queue_duration", "prealloc_queue_duration")
_LONGEST_MS = 6 * 3600e3  # beyond this, an older version subtracted an unset timestamp


def _is_time_stats(files: Files) -> bool:
    return files.has_log_line(*MARKS)


def _read_time_stats(files: Files) -> pd.DataFrame:
    """Return a row for each request. Each file's name stands for its host."""
    source = files.source
    source.format = "SGLang request time stats"
    source.derived = ["t_prefill_start", "t_prefill_done", "t_copy_start", "t_copy_end", "t_first_token", "t_done"]
    lines = _lines(files)
    unified = _of_kind(lines, "unified")
    prefill, decode = _of_kind(lines, "prefill").align(_of_kind(lines, "decode"), join="outer", axis="index")
    sglang_times.undo_unified_retractions(unified, source)
    sglang_times.remove_overlap(prefill, decode, source)
    sglang_times.share_one_clock(prefill, decode, source)
    sglang_times.undo_decode_retractions(prefill, decode, source)
    sglang_times.add_send_times(prefill, source)
    requests = pd.concat([_offloaded(prefill, decode, source), _colocated(unified)])
    return requests.sort_values("t_proxy_recv").reset_index(drop=True)


def _lines(files: Files) -> pd.DataFrame:
    """Return a row for each line of a real request, without the repeated ones."""
    source = files.source
    parsed = [row for file, data in files.contents.items() for row in _parse(file.name, data, source)]
    if not parsed:
        raise source.error("no complete request time stats line of a real request")
    lines = pd.DataFrame(parsed)
    logged = pd.to_datetime(lines["logged"], format="ISO8601", errors="coerce")
    lines["logged"] = (logged - pd.Timestamp(0)).dt.total_seconds()
    lines["chunk_tokens"] = pd.to_numeric(lines["chunk_tokens"], errors="coerce")
    lines["overshoot_s"] = sglang_times.overshoot_s(lines)
    repeated = lines.duplicated(["room", "type"])
    source.drop("duplicate line", int(repeated.sum()))
    return lines[~repeated]


def _offloaded(prefill: pd.DataFrame, decode: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return the requests that a prefill and a decode worker served."""
    aborted = prefill["aborted"].eq(True) | decode["aborted"].eq(True)
    joined = prefill["start"].notna() & decode["start"].notna()
    timed = prefill["send_s"].notna()
    unpaired = (~joined & ~aborted).sum()
    if unpaired:
        source.warnings.append(
            f"{unpaired:,} requests have only a prefill or only a decode line; a run is a folder with the logs of both"
        )
    untimed = (joined & ~timed).sum()
    if untimed:
        source.warnings.append(f"{untimed:,} prefill lines have no transfer_speed, so no KV time")
    first = decode["running"].clip(lower=prefill["end"])
    either = decode.combine_first(prefill)
    return pd.DataFrame(
        {
            "offloaded": True,
            "outcome": aborted.map({True: "cancelled"}),
            "request_id": either["rid"],
            "input_length": either["input_len"],
            "cache_hit": prefill["cached_input_len"],
            "output_length": decode["output_len"],
            "kv_bytes": prefill["kv_bytes"],
            "prefill_worker": prefill["worker"],
            "decode_worker": decode["worker"],
            "t_proxy_recv": prefill["start"].fillna(decode["start"]).fillna(prefill["entered"]),
            "t_prefill_sent": prefill["start"],
            "t_prefill_start": prefill["running"].clip(upper=prefill["done"]),
            "t_prefill_done": prefill["done"],
            "t_copy_start": prefill["sending"],
            "t_copy_end": prefill["end"].where(timed),
            "t_first_token": first,
            "t_done": decode["end"].clip(lower=first),
            "decode_alloc_wait_s": decode["alloc_wait_s"],
            "retracted": decode["retracted"],
        }
    )


def _colocated(unified: pd.DataFrame) -> pd.DataFrame:
    """Return the requests that one server served whole. Its lines do not time the first token."""
    return pd.DataFrame(
        {
            "offloaded": False,
            "outcome": unified["aborted"].map({True: "cancelled", False: "ok"}),
            "request_id": unified["rid"],
            "input_length": unified["input_len"],
            "cache_hit": unified["cached_input_len"],
            "output_length": unified["output_len"],
            "kv_bytes": unified["kv_bytes"],
            "decode_worker": unified["worker"],
            "t_proxy_recv": unified["start"].fillna(unified["entered"]),
            "t_prefill_sent": unified["queued_until"],
            "t_done": unified["end"],
            "retracted": unified["retracted"],
        }
    )


def _parse(file: str, data: bytes, source: Source) -> list[dict[str, Any]]:
    """Return the lines of one log's real requests, and count the others as dropped."""
    rows = []
    settings = _settings_by_line(data)
    for number, line in log_lines(data, "Stats("):
        if not any(mark.decode() in line for mark in MARKS):
            continue
        head, body = _fields(line)
        fault = _why_dropped(line, head, body)
        if fault:
            source.drop(fault)
            continue
        room = head.get("bootstrap_room", "None")
        started_with: dict[str, Any] = next((each for at, each in reversed(settings) if at < number), {})
        place = {
            "file": file,
            "room": f"{file}:{number}" if room == "None" else room,
            "backend": started_with.get("disaggregation_transfer_backend"),
            "chunk_tokens": started_with.get("chunked_prefill_size"),
        }
        rows.append(place | _row(line, head, body))
    return rows


def _fields(line: str) -> tuple[dict[str, str], dict[str, float]]:
    """Return the fields that describe a line's request, and those that time it."""
    match = _LINE.search(line)
    if not match:
        return {}, {}
    head = {name.replace(" ", "_"): text for name, text in _HEAD.findall(match["head"])}
    return head, {name: float(text) for name, text in _BODY.findall(match["body"])}


def _why_dropped(line: str, head: dict[str, str], body: dict[str, float]) -> str:
    cut_short = "transfer_speed" in body and "MB" not in line
    if body.keys().isdisjoint(_STARTS) or "forward_duration" not in body or cut_short:
        return "incomplete line"
    if head["type"] not in ("prefill", "decode", "unified"):
        return "unknown type"
    if head.get("rid", "").startswith("HEALTH_CHECK") or _is_warm_up(head):
        return "health check or warm-up"
    return ""


def _row(line: str, head: dict[str, str], body: dict[str, float]) -> dict[str, Any]:
    start = next(body[key] for key in _STARTS if key in body)
    longest_ms = max(abs(value) for key, value in body.items() if key.endswith("_duration"))
    aborted = body["forward_duration"] == 0 or longest_ms > _LONGEST_MS
    moments = _moments(start, body)
    rank = _RANK.search(line)
    logged = _LOGGED.search(line)
    return {
        **{name: head.get(name) for name in ("rid", "type", "input_len", "output_len", "cached_input_len")},
        **(dict.fromkeys(moments, np.nan) if aborted else moments),
        "logged": logged and logged["time"].replace(",", ".").rstrip("Z"),
        "rank": rank[1] if rank else "",
        "wall_clock": "entry_time" in body,
        "aborted": aborted,
        "entered": start,
    }


def _settings_by_line(data: bytes) -> list[tuple[int, dict[str, Any]]]:
    found = []
    for number, line in log_lines(data, "server_args="):
        with suppress(ValueError):
            found.append((number, parse_settings(line.partition("server_args=")[2])))
    return found


def _is_warm_up(head: dict[str, str]) -> bool:
    """Return whether this is the four-token prompt with which a server warms a rank up, in a room that it makes up."""
    return head.get("bootstrap_room", "None") != "None" and head.get("input_len") == "4"


def _moments(start: float, body: dict[str, float]) -> dict[str, float]:
    """Return a line's times. Its durations run end to end from its start."""
    parts_ms = body.get("bootstrap_duration", 0) + body.get("alloc_wait_duration", 0)
    wait_ms = next((body[key] for key in _WAITS if key in body), parts_ms)
    # A request that was retracted entered the queue again after it had started, so its queue time is negative.
    received = start + (wait_ms + body.get("transfer_duration", 0)) / 1e3
    running = received + body.get("queue_duration", 0) / 1e3
    mebibytes = body.get("transfer_total") or np.nan
    speed = body.get("transfer_speed") or np.nan
    return {
        "start": min(start, running),
        "wait_s": wait_ms / 1e3,
        "after_wait_s": body.get("transfer_duration", body.get("queue_duration", 0) + body["forward_duration"]) / 1e3,
        "queued_until": running if body.get("queue_duration", 0) >= 0 else np.nan,
        "received": received,
        "running": running,
        "forward_s": body["forward_duration"] / 1e3,
        "end": running + body["forward_duration"] / 1e3,
        "send_s": mebibytes / 1024 / speed,
        "kv_bytes": np.round(mebibytes * 2**20),
        "alloc_wait_s": body.get("alloc_wait_duration", body.get("alloc_wait", np.nan)) / 1e3,
    }


def _of_kind(lines: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return one kind of server's lines by their room, each with its worker's name."""
    lines = lines[lines["type"] == kind].set_index("room")
    if lines["file"].nunique() == 1 and lines["rank"].ne("").all():
        return lines.assign(worker=lines["rank"])
    return lines.assign(worker=(lines["file"] + "/" + lines["rank"]).str.rstrip("/"))


FORMAT = Format(_is_time_stats, _read_time_stats, marks=MARKS)
