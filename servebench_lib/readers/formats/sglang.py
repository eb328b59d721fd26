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
_WAITS = ("bootstrap_queue_duration", "prealloc_queue_duration")
_LONGEST_MS = 6 * 3600e3  # beyond this, an older version subtracted an unset timestamp


def _is_time_stats(files: Files) -> bool:
    return files.has_log_line(*MARKS)


def _read_time_stats(files: Files) -> pd.DataFrame:
    """Each file's name stands for its host."""
    source = files.source
    source.format = "SGLang request time stats"
    source.derived = ["t_prefill_start", "t_prefill_done", "t_copy_start", "t_copy_end", "t_first_token", "t_done"]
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
    prefill, decode, unified = (
        _name_workers(lines[~repeated & (lines["type"] == kind)]).set_index("room")
        for kind in ("prefill", "decode", "unified")
    )
    prefill, decode = prefill.align(decode, join="outer", axis="index")
    aborted = prefill["aborted"].eq(True) | decode["aborted"].eq(True)
    sglang_times.undo_unified_retractions(unified, source)
    sglang_times.remove_overlap(prefill, decode, source)
    sglang_times.share_one_clock(prefill, decode, source)
    sglang_times.undo_decode_retractions(prefill, decode, source)
    sglang_times.add_send_times(prefill, source)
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
    offloaded = pd.DataFrame(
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
    in_place = unified.rename(
        columns={
            "rid": "request_id",
            "input_len": "input_length",
            "cached_input_len": "cache_hit",
            "output_len": "output_length",
            "worker": "decode_worker",
            "queued_until": "t_prefill_sent",
            "end": "t_done",
        }
    )
    in_place["t_proxy_recv"] = unified["start"].fillna(unified["entered"])
    in_place["outcome"] = unified["aborted"].map({True: "cancelled", False: "ok"})
    in_place = in_place[in_place.columns.intersection(offloaded.columns)].assign(offloaded=False)
    return pd.concat([offloaded, in_place]).sort_values("t_proxy_recv").reset_index(drop=True)


def _parse(file: str, data: bytes, source: Source) -> list[dict[str, Any]]:
    rows = []
    settings = _settings_by_line(data)
    for number, line in log_lines(data, "Stats("):
        if not any(mark.decode() in line for mark in MARKS):
            continue
        match = _LINE.search(line)
        head = {k.replace(" ", "_"): v for k, v in _HEAD.findall(match["head"] if match else "")}
        body = {k: float(v) for k, v in _BODY.findall(match["body"] if match else "")}
        start = body.get("entry_time", body.get("start", body.get("start_time")))
        durations = [value for key, value in body.items() if key.endswith("_duration")]
        room = head.get("bootstrap_room", "None")
        cut_short = "transfer_speed" in body and "MB" not in line
        if start is None or "forward_duration" not in body or cut_short:
            source.drop("incomplete line")
        elif head["type"] not in ("prefill", "decode", "unified"):
            source.drop("unknown type")
        elif head.get("rid", "").startswith("HEALTH_CHECK") or _is_warm_up(room, head):
            source.drop("health check or warm-up")
        else:
            rank = _RANK.search(line)
            logged = _LOGGED.search(line)
            started_with: dict[str, Any] = next((each for at, each in reversed(settings) if at < number), {})
            aborted = body["forward_duration"] == 0 or max(map(abs, durations)) > _LONGEST_MS
            rows.append(
                {
                    "file": file,
                    "logged": logged and logged["time"].replace(",", ".").rstrip("Z"),
                    "backend": started_with.get("disaggregation_transfer_backend"),
                    "chunk_tokens": started_with.get("chunked_prefill_size"),
                    "rank": rank[1] if rank else "",
                    "room": f"{file}:{number}" if room == "None" else room,
                    "wall_clock": "entry_time" in body,
                    **{k: head.get(k) for k in ("rid", "type", "input_len", "output_len")},
                    "cached_input_len": head.get("cached_input_len"),
                    "aborted": aborted,
                    **(dict.fromkeys(_moments(start, body), np.nan) if aborted else _moments(start, body)),
                    "entered": start,
                }
            )
    return rows


def _settings_by_line(data: bytes) -> list[tuple[int, dict[str, Any]]]:
    found = []
    for number, line in log_lines(data, "server_args="):
        with suppress(ValueError):
            found.append((number, parse_settings(line.partition("server_args=")[2])))
    return found


def _is_warm_up(room: str, head: dict[str, str]) -> bool:
    """The server warms each rank up with a four-token prompt, in a room that it makes up."""
    return room != "None" and head.get("input_len") == "4"


def _moments(start: float, body: dict[str, float]) -> dict[str, float]:
    """A line's durations run end to end from its start."""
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


def _name_workers(lines: pd.DataFrame) -> pd.DataFrame:
    if lines["file"].nunique() == 1 and lines["rank"].ne("").all():
        return lines.assign(worker=lines["rank"])
    return lines.assign(worker=(lines["file"] + "/" + lines["rank"]).str.rstrip("/"))


FORMAT = Format(_is_time_stats, _read_time_stats, marks=MARKS)
