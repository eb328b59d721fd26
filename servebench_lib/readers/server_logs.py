"""vLLM's and SGLang's logs, each given to the runs that it overlaps and cut to their time.

For vLLM, another time zone is taken if the requests that the log counts match the run's there. A result of `vllm bench
serve` is matched to a start by its `date`, which is the client's local time. A run that cannot be placed in time uses
only the limits on which all starts agree.
"""

import glob
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.errors import DataWarning, InputError, Option
from ..core.inputs import note_inputs
from ..core.pieces import EPOCH_S
from ..core.source import Source
from ..core.table import STAMPS
from . import sglang_log, vllm_log
from .files import peek, read_bytes
from .folders import is_data
from .json_logs import as_plain_lines
from .limits import Limits, agreed
from .settings import NODE_SETTINGS, Log, Start, shown
from .starts import limits_by_server, side_by_side, starts_serving

Logs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_ZONES = [half / 2 for half in range(-24, 29)]
_LEAST_LINES = 2
_MATCHES = 0.15  # of the requests, by which the two counts may differ


@dataclass
class Servers:
    """What the logs say of one run. A server is "prefill", "decode" or "unified".

    Attributes:
        started_with: For each server and setting, its values. Several hosts can play one role, and differ.
        lines: A row a batch line: `time_s` from the run's first request, `log`, `kind`, `rank`, `batch` and `queued`,
            and of vLLM's `kv_usage`.
        engine: "vllm" or "sglang".
        limits: Those of each unified server that is known to have been running.
    """

    logs: list[str] = field(default_factory=list)
    started_with: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    lines: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    warnings: list[str] = field(default_factory=list)
    engine: str = ""
    limits: list[Limits] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """For each server, those that it had been started with, as they may be shown."""
        return {
            server: {name: shown(each) for name, each in known.items()} for server, known in self.started_with.items()
        }

    @property
    def kv_value_bytes(self) -> float | None:
        """The size of a value in the KV cache, if all servers that state one agree."""
        types = [str(each) for known in self.started_with.values() for each in known.get("kv_cache_dtype", ())]
        bits = {int(found[0]) for each in types if (found := re.search(r"\d+", each))}
        return bits.pop() / 8 if len(bits) == 1 else None

    @property
    def occupancy(self) -> pd.DataFrame:
        """At each logged `time_s`, the requests `running` and `waiting` on all ranks, and the mean `kv_usage`."""
        lines = self.lines.reindex(columns=["time_s", "log", "kind", "rank", "batch", "queued", "kv_usage"])
        lines = lines[lines["kind"] == "decode"]
        table = {}
        for name, column in (("running", "batch"), ("waiting", "queued"), ("kv_usage", "kv_usage")):
            ranks = lines.astype({column: float}).pivot_table(column, "time_s", ["log", "rank"]).ffill()
            table[name] = ranks.mean(axis=1) if name == "kv_usage" else ranks.sum(axis=1)
        return pd.DataFrame(table).rename_axis("time_s").reset_index()


class _Unmatched(NamedTuple):
    """A log that belongs to a run, though their clocks cannot be compared."""

    path: Path
    log: Log
    faults: list[str]


def load_logs(runs: Sequence[pd.DataFrame], logs: Logs = (), *, utc_offset_h: float = 0.0) -> list[Servers]:
    """Read vLLM's or SGLang's logs for these runs. Logs in a run's own folder count too.

    Args:
        runs: Request tables.
        logs: Paths or globs. Each log goes to the runs that it overlaps in time, and one that overlaps none warns.
        utc_offset_h: How many hours the logs' clock is ahead of UTC, since they give no time zone.

    Returns:
        For each run, its servers' settings and their batch lines during it.

    Example:
        >>> import servebench_lib as sb
        >>> sb.load_logs([sb.load_requests(sb.sample())])[0].logs
        []
    """
    if not abs(utc_offset_h) <= 24:
        raise InputError(f"utc_offset_h={utc_offset_h!r}: must be a number of hours, from -24 to 24")
    patterns = [os.path.expanduser(log) for log in ([logs] if isinstance(logs, str | os.PathLike) else logs)]
    given = [Path(path).absolute() for log in patterns for path in sorted(glob.glob(log)) or [log]]
    beside = [_logs_beside(run) for run in runs]
    spans = [span_of(run) for run in runs]
    dated = [_dated_span(run) if math.isnan(span[0]) else span for run, span in zip(runs, spans, strict=True)]
    found = [Servers() for _ in runs]
    serving: list[list[list[Start]]] = [[] for _ in runs]
    unmatched: list[list[_Unmatched]] = [[] for _ in runs]
    for path in _distinct_files([*given, *(path for paths in beside for path in paths)]):
        offered = [index for index in range(len(runs)) if path in given or path in beside[index]]
        try:
            log, faults = _read(path, utc_offset_h * 3600, pd.Series([dated[index][0] for index in offered]).median())
        except InputError as error:
            if path in given:
                raise
            found[offered[0]].warnings.append(f"{error}, so it was not used")
            continue
        if not utc_offset_h and (ahead_h := _hours_ahead(log, [(runs[index], *spans[index]) for index in offered])):
            log = _read(path, ahead_h * 3600, log.since)[0]
            faults.append(f"{path}: its clock is taken to be UTC{ahead_h:+g}, at which its requests match the run's")
        overlapped = [index for index in offered if log.since <= dated[index][1] and dated[index][0] <= log.until]
        for index in overlapped:
            _note_log(found[index], path, log, faults)
            _add_lines(found[index], path, log, *spans[index])
            since, until = dated[index]
            serving[index].append(starts_serving(log, since))
            if any(since < start.at_s <= until for start in log.starts):
                found[index].warnings.append(
                    f"{path}: the server started during the run, so its settings then are not used"
                )
        # A clock that cannot be compared does not part a run from the log in its own folder, or from its only log.
        untimed = [
            index
            for index in offered
            if math.isnan(spans[index][0]) and (path in beside[index] or len(runs) == 1) and index not in overlapped
        ]
        if log.starts and untimed:
            for index in untimed:
                unmatched[index].append(_Unmatched(path, log, faults))
        elif not overlapped and (path in given or not math.isnan(spans[offered[0]][0])):
            found[offered[0]].warnings.append(_no_overlap(path, log, [dated[index] for index in offered]))
    for servers, starts, others, span in zip(found, serving, unmatched, dated, strict=True):
        if any(starts):
            _add_settings(servers, starts)
            servers.warnings += [_no_overlap(other.path, other.log, [span]) for other in others]
            continue
        for other in others:
            _note_log(servers, *other)
        _add_settings(servers, side_by_side([other.log for other in others]))
    for text in dict.fromkeys(text for servers in found for text in servers.warnings):
        warnings.warn(text, DataWarning, stacklevel=2)
    return found


def kv_value_bytes_of(requests: pd.DataFrame, given: float | None, logs: Logs, utc_offset_h: float) -> float:
    """As given, or as the servers' `kv_cache_dtype` says, or else 2."""
    if given is not None:
        return given
    return load_logs([requests], logs, utc_offset_h=utc_offset_h)[0].kv_value_bytes or 2.0


def span_of(run: pd.DataFrame) -> tuple[float, float]:
    """In epoch seconds, or NaN for a run on another clock."""
    since = run[list(STAMPS)].min().min()
    until = run[list(STAMPS)].max().max()
    return (since, until) if since > EPOCH_S else (math.nan, math.nan)


def _dated_span(run: pd.DataFrame) -> tuple[float, float]:
    """Return the span of a run on a monotonic clock from the date at which its result was saved, or NaN without one."""
    source = Source.of(run)
    if source.saved_at_s is None:
        return math.nan, math.nan
    stamps = run[list(STAMPS)]
    length_s = np.nanmax([stamps.max().max() - stamps.min().min(), source.summary.get("duration", 0)])
    return source.saved_at_s - length_s, source.saved_at_s


def _distinct_files(paths: list[Path]) -> list[Path]:
    """Return the paths without those that lead to an earlier one's file, which would count as one more server."""
    first: dict[str, Path] = {}
    for path in paths:
        first.setdefault(os.path.realpath(path), path)
    return list(first.values())


def _is_log(data: bytes) -> bool:
    return sglang_log.matches(data) or b" server_args=" in data or vllm_log.matches(data)


def _logs_beside(run: pd.DataFrame) -> list[Path]:
    folder = Source.of(run).folder
    files = [*Path(folder).glob("[!.]*"), *Path(folder).glob("logs/*")] if folder else []
    texts = (
        file
        for file in sorted(files)
        if file.is_file() and not is_data(file) and re.search(r"log|out|err|txt", file.name)
    )
    return [file for file in texts if _is_log(peek(file))]


def _read(path: Path, offset_s: float, near_s: float) -> tuple[Log, list[str]]:
    """With its warnings. `near_s` is a run's time, if that is known."""
    source = Source(str(path))
    note_inputs(path)
    data = as_plain_lines(read_bytes(path, source))
    if vllm_log.matches(data) and not sglang_log.matches(data):
        log = vllm_log.read(data, source, offset_s, path.stat().st_mtime if math.isnan(near_s) else near_s)
    else:
        log = sglang_log.read(data, source, offset_s)
    return log, [f"{path}: {text}" for text in source.warnings]


def _hours_ahead(log: Log, runs: list[tuple[pd.DataFrame, float, float]]) -> float:
    """vLLM logs local time. Its zone is the one in which it counts the requests that a run had in flight."""
    counted = log.lines.assign(count=log.lines["batch"] + log.lines["queued"]).groupby("time_s")["count"].sum()
    misses: dict[float, float] = {}
    for hours, (run, since, until) in itertools.product(_ZONES if log.engine == "vllm" else (), runs):
        at = counted[(counted.index >= since + hours * 3600) & (counted.index <= until + hours * 3600)]
        if len(at) >= _LEAST_LINES and log.since <= since + hours * 3600:
            came, done = (np.sort(run[name].dropna()) for name in ("t_proxy_recv", "t_done"))
            moments = at.index.to_numpy() - hours * 3600 + 0.5
            in_flight = came.searchsorted(moments) - done.searchsorted(moments)
            miss = np.abs(in_flight - at).sum() / max((in_flight + at).sum(), 1)
            misses[hours] = min(miss, misses.get(hours, 1.0))
    best = min(misses, key=misses.__getitem__, default=0.0)
    return best if misses.get(best, 1) < min(_MATCHES, misses.get(0, 1) / 2) else 0.0


def _note_log(servers: Servers, path: Path, log: Log, faults: list[str]) -> None:
    servers.logs.append(str(path))
    servers.engine = log.engine
    servers.warnings += faults


def _add_lines(servers: Servers, path: Path, log: Log, since: float, until: float) -> None:
    lines = log.lines[log.lines["time_s"].between(since - 1, until)]  # a log's timestamps are whole seconds
    if len(lines):
        servers.lines = pd.concat(
            [servers.lines, lines.assign(log=str(path), time_s=(lines["time_s"] - since).clip(lower=0))]
        )


def _add_settings(servers: Servers, logs: list[list[Start]]) -> None:
    """Add the starts that may have served the run, log by log. A limit counts only if all of a server's agree on it."""
    for start in itertools.chain(*logs):
        for name, value in start.settings.items():
            known = servers.started_with.setdefault(start.role, {})
            if name not in NODE_SETTINGS and value not in known.setdefault(name, []):
                known[name].append(value)
    possible = limits_by_server(logs)
    servers.limits = [agreed(starts) for starts in possible]
    if any(len(agreed(starts).per_rank) < len(start.per_rank) for starts in possible for start in starts):
        servers.warnings.append(
            f"{', '.join(servers.logs)}: the run cannot be matched to one of the server's starts in time, "
            f"so the limits in which they differ are not used. Give those with {Option.RAN_WITH}"
        )


def _no_overlap(path: Path, log: Log, spans: list[tuple[float, float]]) -> str:
    def when(since: float, until: float) -> str:
        return " to ".join(f"{pd.Timestamp(end, unit='s'):%Y-%m-%d %H:%M}" for end in (since, until))

    if not log.starts and log.lines.empty:
        return f"{path} was not used: the server's start failed, or the log is cut off before it ends"
    runs = [when(*span) for span in spans if not math.isnan(span[0])]
    if not runs:
        return f"{path} cannot be matched to a run in time, since the run's timestamps are not epoch time"
    return (
        f"{path} does not overlap any run, and was not used. In UTC it covers {when(log.since, log.until)}, "
        f"against {' and '.join(runs)}. If its clock is not UTC, give its offset ({Option.UTC_OFFSET})"
    )
