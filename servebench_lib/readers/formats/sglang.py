"""SGLang's per-request log lines: its time stats, joined on the bootstrap room, and its request log."""

import json
import re
from typing import Any

import numpy as np
import pandas as pd

from ...core.source import Source
from ..files import log_lines
from ..format import Files, Format

MARKS = (b"ReqTimeStats(", b"Req Time Stats(")
_LINE = re.compile(r"Req ?Time ?Stats\((?P<head>.*?type=\w+[^)]*)\):(?P<body>.*)")
_HEAD = re.compile(r"(\w[\w ]*)=([^,]*)")
_BODY = re.compile(r"(\w+)[=(](-?\d+(?:\.\d+)?)")
_RANK = re.compile(r"\[[^\]]* (DP\d+)[^\]]*\]")
_WAITS = ("bootstrap_queue_duration", "prealloc_queue_duration")
_LONGEST_MS = 6 * 3600e3  # beyond this, an older version subtracted an unset timestamp
_CLOCKS_AGREE_S = 0.005
_LEAST_OVERLAP_S = 0.05  # any less can be the two servers noticing the same event a step apart
_FINISHED = '"request.finished"'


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
    repeated = lines.duplicated(["room", "type"])
    source.drop("duplicate line", int(repeated.sum()))
    prefill, decode, unified = (
        _name_workers(lines[~repeated & (lines["type"] == kind)]).set_index("room")
        for kind in ("prefill", "decode", "unified")
    )
    prefill, decode = prefill.align(decode, join="outer", axis="index")
    aborted = prefill["aborted"].eq(True) | decode["aborted"].eq(True)
    _remove_overlap(prefill, decode, source)
    _share_one_clock(prefill, decode, source)
    joined = prefill["start"].notna() & decode["start"].notna()
    timed = prefill["send_s"].notna()
    if unpaired := (~joined & ~aborted).sum():
        source.warnings.append(
            f"{unpaired:,} requests have only a prefill or only a decode line; a run is a folder with the logs of both"
        )
    if untimed := (joined & ~timed).sum():
        source.warnings.append(f"{untimed:,} prefill lines have no transfer_speed, so no KV time")
    if timed.any():
        source.warnings.append(
            "the transfer's time is transfer_total / transfer_speed, which for most backends covers "
            "only the last chunk, so KV time may be understated and rates may exceed the link's"
        )
    sending = prefill["end"] - prefill["send_s"]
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
            "t_prefill_start": prefill["running"].clip(upper=sending.clip(lower=prefill["start"])),
            "t_prefill_done": sending.clip(lower=prefill["start"]),
            "t_copy_start": sending.clip(lower=prefill["start"]),
            "t_copy_end": prefill["end"].where(timed),
            "t_first_token": first,
            "t_done": decode["end"].clip(lower=first),
            "decode_alloc_wait_s": decode["alloc_wait_s"],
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
            rows.append(
                {
                    "file": file,
                    "rank": rank[1] if rank else "",
                    "room": f"{file}:{number}" if room == "None" else room,
                    "wall_clock": "entry_time" in body,
                    **{k: head.get(k) for k in ("rid", "type", "input_len", "output_len")},
                    "cached_input_len": head.get("cached_input_len"),
                    "aborted": (aborted := body["forward_duration"] == 0 or max(map(abs, durations)) > _LONGEST_MS),
                    **(dict.fromkeys(_moments(start, body), np.nan) if aborted else _moments(start, body)),
                    "entered": start,
                }
            )
    return rows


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
    mebibytes, speed = body.get("transfer_total") or np.nan, body.get("transfer_speed") or np.nan
    return {
        "start": min(start, running),
        "wait_s": wait_ms / 1e3,
        "after_wait_s": body.get("transfer_duration", body.get("queue_duration", 0) + body["forward_duration"]) / 1e3,
        "queued_until": running if body.get("queue_duration", 0) >= 0 else np.nan,
        "received": received,
        "running": running,
        "end": running + body["forward_duration"] / 1e3,
        "send_s": mebibytes / 1024 / speed,
        "kv_bytes": np.round(mebibytes * 2**20),
        "alloc_wait_s": body.get("alloc_wait_duration", body.get("alloc_wait", np.nan)) / 1e3,
    }


def _name_workers(lines: pd.DataFrame) -> pd.DataFrame:
    if lines["file"].nunique() == 1 and lines["rank"].ne("").all():
        return lines.assign(worker=lines["rank"])
    return lines.assign(worker=(lines["file"] + "/" + lines["rank"]).str.rstrip("/"))


def _remove_overlap(prefill: pd.DataFrame, decode: pd.DataFrame, source: Source) -> None:
    """An optimistic prefill runs during its bootstrap. It shows as decode waiting less than prefill then took."""
    overlap_s = (prefill["after_wait_s"] - decode["after_wait_s"]).clip(upper=prefill["wait_s"])
    overlap_s = overlap_s.where(overlap_s > _LEAST_OVERLAP_S, 0)
    if overlap_s.any():
        for name in ("running", "end"):
            prefill[name] -= overlap_s
        source.warnings.append(
            f"in {(overlap_s > 0).sum():,} requests prefill began during bootstrap (optimistic prefill)"
        )


def _share_one_clock(prefill: pd.DataFrame, decode: pd.DataFrame, source: Source) -> None:
    """Move every log onto the first prefill log's clock, through the requests they share."""
    gaps = pd.DataFrame(
        {
            "prefill": "prefill:" + prefill["file"],
            "decode": "decode:" + decode["file"],
            "start": decode["start"] - prefill["start"],
            "end": decode["received"] - prefill["end"],
            "wall": prefill["wall_clock"].eq(True) & decode["wall_clock"].eq(True),
        }
    ).dropna()
    pairs = sorted(gaps.groupby(["prefill", "decode"]), key=lambda pair: -len(pair[1]))
    links = [(str(p), str(d), _clock_offset(shared)) for (p, d), shared in pairs]
    ahead: dict[str, float] = {}
    while links:
        reached = [link for link in links if link[0] in ahead or link[1] in ahead]
        if ahead and not reached:
            source.warnings.append("some logs share no request, so their clocks were not aligned")
        p, d, offset = (reached or links)[0]
        links.remove((p, d, offset))
        ahead.setdefault(p, ahead.get(d, offset) - offset)
        ahead.setdefault(d, ahead[p] + offset)
    for role, lines in (("prefill", prefill), ("decode", decode)):
        shift = (f"{role}:" + lines["file"]).map(ahead).astype(float).fillna(0)
        for name in ("entered", "start", "received", "running", "end"):
            lines[name] -= shift
    if moved := [f"{log} by {-offset:+.3f} s" for log, offset in ahead.items() if offset]:
        source.warnings.append(
            f"the hosts' clocks differ; moved {', '.join(moved)}. The shift is estimated from "
            "shared requests, and any error in it goes into the setup cost"
        )


def _clock_offset(gaps: pd.DataFrame) -> float:
    """Decode has the KV just after prefill has sent it, and both get a request together."""
    offset = float(gaps["end"].quantile(0.02))
    if gaps["start"].quantile(0.75) - gaps["start"].quantile(0.25) < 2 * _CLOCKS_AGREE_S:
        offset = min(offset, float(gaps["start"].median()))
    return 0.0 if gaps["wall"].all() and abs(offset) < _CLOCKS_AGREE_S else offset


TIME_STATS = Format(_is_time_stats, _read_time_stats, marks=MARKS)


def _is_request_log(files: Files) -> bool:
    return files.has_log_line(_FINISHED.encode())


def _read_request_log(files: Files) -> pd.DataFrame:
    source, rows = files.source, []
    source.format = "SGLang request log"
    for number, line in (found for data in files.contents.values() for found in log_lines(data, _FINISHED)):
        try:
            event = json.loads(line[line.index("{") :])
            if event.get("event") == "request.finished":
                info = event["out"]["meta_info"]
                rows.append((event.get("rid"), info["prompt_tokens"], info["completion_tokens"]))
        except (ValueError, KeyError, TypeError, RecursionError):
            if not source.dropped:
                source.warnings.append(f"line {number} is cut off or has no token counts")
            source.drop("unreadable request.finished line")
    return pd.DataFrame(rows, columns=["request_id", "input_length", "output_length"])


REQUEST_LOG = Format(_is_request_log, _read_request_log)
