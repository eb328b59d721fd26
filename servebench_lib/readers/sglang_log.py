"""An SGLang server's log: its batch lines, and what it starts with."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ..core.errors import Option
from ..core.inputs import note_inputs
from ..core.source import Source, Stored
from ..core.stats import Array
from .files import log_lines, read_bytes
from .limits import sglang_limits
from .settings import Log, Start, parse_settings

# SGLang's own "[time DP0 TP0] ", or "timeZ  INFO module: " from the logger of a Dynamo worker.
STAMP = r"(?P<time>\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?Z?)(?P<tags>[^\]]{0,200}?)(?:\]|: ) *"
_LINE = re.compile(STAMP + r"(?P<kind>Decode|Prefill) batch(?: \[\d+\])?[,.](?P<pairs>.*)")
_START = re.compile(STAMP + r"server_args=(?P<settings>.*)")
_LIMITS = re.compile(STAMP + r"(?P<pairs>max_total_num_tokens=\d+,.* max_running_requests=\d+)")
_LIMIT = re.compile(r"(\w+)=(-?\d+)")
_MARK = re.compile(rb"(Decode|Prefill) batch( \[\d+\])?[,.] #")
_PAIR = re.compile(r"(#[\w\- ]+): (\d+)(?=,)")
_QUEUED = re.compile(r"#queue-req: (\d+)")
_TAG = re.compile(r"\b(DP|TP|PP)(\d+)")
_SETTING = re.compile(r"\b(dp_size|attn_dp_size|nnodes|node_rank)'?[=:] ?(\d+)")
_ROUTER = re.compile(rb"load_balance_method'?[=:] ?'(\w+)'")
_KV_SIZE = re.compile(rb"max_total_num_tokens=(\d+)")
_FIELDS = {"Decode": (("#running-req",), ("#token", "#full token")), "Prefill": (("#new-seq",), ("#new-token",))}


@dataclass
class ServerSize(Stored):
    ranks: int | None = None  # data-parallel, if the log says
    elsewhere: list[int] = field(default_factory=list)  # ranks on nodes whose logs these are not
    router: str | None = None
    max_total_tokens: int | None = None  # a rank


def matches(data: bytes) -> bool:
    return _MARK.search(data) is not None


def load_batch_lines(path: str | os.PathLike[str], during: tuple[float, float], offset_s: float) -> pd.DataFrame:
    """Return a row a line: `time_s`, `kind`, `rank`, `batch` and `tokens`. It stores the `ServerSize`.

    Only the lines `during` a run count, in epoch seconds, unless that time is unknown or the log has none then.
    """
    source = Source(str(path), "SGLang batch lines")
    note_inputs(path)
    data = read_bytes(Path(path), source)
    source.synthetic = data.startswith(b"# synthetic")
    lines = batch_lines(data, source, ranked=True, offset_s=offset_s).drop(columns="queued")
    if lines.empty:
        raise source.error("no Decode batch or Prefill batch line with a DP rank, as in '[... DP0 TP0] Decode batch,'")
    seen = set(lines["rank"])
    inside = lines["time_s"].between(during[0] - 1, during[1])
    if inside.any():
        source.drop("line from before or after the run", int((~inside).sum()))
        lines = lines[inside].reset_index(drop=True)
    elif during[0] > 0:
        source.warnings.append(
            f"no line is from the run's time, so all were used; is its clock UTC ({Option.UTC_OFFSET})?"
        )
    lines["time_s"] = (lines["time_s"] - lines["time_s"].min()).round(6)
    size = _server_size(data, seen, source)
    return size.attach(source.attach(lines))


def batch_lines(data: bytes, source: Source, *, ranked: bool, offset_s: float = 0) -> pd.DataFrame:
    """Return the batch lines in order of `time_s`. Unless `ranked`, a line with no DP rank is rank 0's."""
    rows = []
    for _, match in _matching(data, " batch", _LINE):
        tags = dict(_TAG.findall(match["tags"]))
        pairs = dict(_PAIR.findall(match["pairs"]))
        values = [next((int(pairs[key]) for key in keys if key in pairs), None) for keys in _FIELDS[match["kind"]]]
        if ranked and "DP" not in tags:
            source.drop("line with no DP rank")
        elif None in values:
            source.drop("incomplete line")
        else:
            queued = _QUEUED.search(match.string)
            waiting = float(queued[1]) if queued else math.nan
            copy = (int(tags.get("PP", 0)), int(tags.get("TP", 0)))
            rows.append((match["time"], match["kind"].lower(), int(tags.get("DP", 0)), *values, waiting, copy))
    lines = pd.DataFrame(rows, columns=["time_s", "kind", "rank", "batch", "tokens", "queued", "copy"])
    first_copy = lines["copy"] == lines.groupby("rank")["copy"].transform("min")
    source.drop("copy from another TP or PP rank", int((~first_copy).sum()))
    lines = lines[first_copy].drop(columns="copy")
    lines["time_s"] = epoch_s(lines["time_s"].tolist(), source, offset_s)
    return lines.sort_values("time_s", kind="stable", ignore_index=True)


def _matching(data: bytes, marker: str, pattern: re.Pattern[str]) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the number and the match of each line that has both the marker and the pattern."""
    for number, line in log_lines(data, marker):
        match = pattern.search(line)
        if match:
            yield number, match


def epoch_s(stamps: list[str], source: Source, offset_s: float = 0) -> Array:
    """Return epoch seconds. A time that does not end in Z is `offset_s` ahead of UTC."""
    try:
        moments = pd.to_datetime([stamp.replace(",", ".").rstrip("Z") for stamp in stamps], format="ISO8601")
    except ValueError as error:
        raise source.error(f"a line has an impossible time: {str(error).splitlines()[0]}") from None
    ahead_s = np.array([0 if stamp.endswith("Z") else offset_s for stamp in stamps])
    return np.asarray((moments - pd.Timestamp(0)).total_seconds().to_numpy() - ahead_s)


def _server_size(data: bytes, seen: set[int], source: Source) -> ServerSize:
    """Return the server's size from the settings that each node logs, as `ServerArgs(...)` or as a dict."""
    starts = [{name: int(value) for name, value in _SETTING.findall(line)} for _, line in log_lines(data, "dp_size")]
    starts = [start for start in starts if "dp_size" in start or "attn_dp_size" in start]
    if not starts:
        return ServerSize()
    nodes = {start.get("node_rank", 0) for start in starts}
    if len(starts) > len(nodes):
        source.warnings.append(f"the log holds {len(starts)} server starts, which are pooled")
    ranks = max(
        start.get("dp_size", 1) if start.get("attn_dp_size", 1) == 1 else start["attn_dp_size"] for start in starts
    )
    node_count = max(start.get("nnodes", 1) for start in starts)
    nodes |= {rank * node_count // ranks for rank in seen}
    elsewhere = [rank for rank in range(ranks) if rank * node_count // ranks not in nodes]
    if elsewhere:
        source.warnings.append(f"{len(elsewhere)} of the {ranks} ranks are in another node's log, and are left out")
    routers = _ROUTER.findall(data)
    sizes = _KV_SIZE.findall(data)
    return ServerSize(ranks, elsewhere, routers[-1].decode() if routers else None, int(sizes[-1]) if sizes else None)


def _starts(data: bytes, source: Source, offset_s: float) -> list[Start]:
    measured = [  # what each start came to, once memory was measured
        (number, {name: int(value) for name, value in _LIMIT.findall(match["pairs"])})
        for number, match in _matching(data, "max_total_num_tokens=", _LIMITS)
    ]
    found = list(_matching(data, "server_args=", _START))
    starts = []
    for number, match in found:
        try:
            settings = parse_settings(match["settings"])
        except ValueError:
            settings = {}
            source.warnings.append(f"the settings in line {number} are cut off or damaged")
        next_start = next((other for other, _ in found if other > number), math.inf)
        logged: dict[str, int] = next((limits for at, limits in reversed(measured) if number < at < next_start), {})
        if settings and logged:
            settings["max_total_num_tokens"] = logged["max_total_num_tokens"]
            settings["max_running_requests_per_rank"] = logged["max_running_requests"]
        at_s = epoch_s([match["time"]], source, offset_s)[0]
        starts.append(Start(at_s, settings, sglang_limits(settings, logged)))
    return starts


def read(data: bytes, source: Source, offset_s: float) -> Log:
    starts = _starts(data, source, offset_s)
    lines = batch_lines(data, source, ranked=False, offset_s=offset_s)
    lines = lines.drop(columns="tokens")
    if lines.empty and not starts:
        raise source.error(
            "not the log of a vLLM or SGLang server: it has neither their settings nor their batch lines"
        )
    last = re.findall(STAMP, data[-100_000:].decode(errors="replace"))[-1:]
    ends = epoch_s([stamp for stamp, _ in last], source, offset_s)
    times = [*lines["time_s"], *(start.at_s for start in starts), *ends]
    return Log("sglang", starts, lines, min(times), max(times))
