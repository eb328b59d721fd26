"""vLLM's and SGLang's logs, each given to the runs that it overlaps and cut to their time.

A run that cannot be placed in time uses only the limits on which all starts agree.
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

import pandas as pd

from ..core.errors import DataWarning, InputError, Option
from ..core.inputs import note_inputs
from ..core.source import Source
from . import sglang_log, vllm_log
from .files import peek, read_bytes
from .folders import is_data
from .json_logs import as_plain_lines
from .limits import Limits, agreed
from .log_clocks import Span, dated_span, hours_ahead, span_of
from .settings import NODE_SETTINGS, Log, Start, shown
from .starts import limits_by_server, side_by_side, starts_serving

Logs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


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
        bits = {int(digits) for each in types for digits in re.findall(r"\d+", each)[:1]}
        return bits.pop() / 8 if len(bits) == 1 else None

    @property
    def occupancy(self) -> pd.DataFrame:
        """At each logged `time_s`, the requests `running` and `waiting` on all ranks, and the mean `kv_usage`."""
        if self.lines.empty:
            return pd.DataFrame(columns=["time_s", "running", "waiting", "kv_usage"])
        lines = self.lines.reindex(columns=["time_s", "log", "kind", "rank", "batch", "queued", "kv_usage"])
        lines = lines[lines["kind"] == "decode"]
        table = {}
        for name, column in (("running", "batch"), ("waiting", "queued"), ("kv_usage", "kv_usage")):
            ranks = lines.astype({column: float}).pivot_table(column, "time_s", ["log", "rank"]).ffill()
            table[name] = ranks.mean(axis=1) if name == "kv_usage" else ranks.sum(axis=1)
        return pd.DataFrame(table).rename_axis("time_s").reset_index()


class _File(NamedTuple):
    """A log, with the warnings from reading it."""

    path: Path
    log: Log
    faults: list[str]


class _Run:
    """Collects what the logs say of one run.

    Attributes:
        span: Its timestamps' span, if they are epoch time.
        dated: That span, or else the one by the file's date.
        beside: The logs in its folder.
        unmatched: The logs that belong to it, though their clocks cannot be compared.
    """

    def __init__(self, requests: pd.DataFrame) -> None:
        self.requests = requests
        self.span = span_of(requests)
        self.dated = self.span if self.span.known else dated_span(requests)
        self.beside = _logs_beside(requests)
        self.servers = Servers()
        self.unmatched: list[_File] = []
        self._serving: list[list[Start]] = []

    def overlaps(self, log: Log) -> bool:
        return log.since <= self.dated.until and self.dated.since <= log.until

    def add(self, file: _File) -> None:
        """Take a log that was written during the run."""
        self._note(file)
        self._add_lines(file)
        self._serving.append(starts_serving(file.log, self.dated.since))
        if any(self.dated.since < start.at_s <= self.dated.until for start in file.log.starts):
            self.warn(f"{file.path}: the server started during the run, so its settings then are not used")

    def warn(self, text: str) -> None:
        self.servers.warnings.append(text)

    def settle(self) -> None:
        """Add the servers' settings. Unmatched logs count only if no other log has a start."""
        if any(self._serving):
            _add_settings(self.servers, self._serving)
            for file in self.unmatched:
                self.warn(_no_overlap(file, [self]))
            return
        for file in self.unmatched:
            self._note(file)
        _add_settings(self.servers, side_by_side([file.log for file in self.unmatched]))

    def _note(self, file: _File) -> None:
        self.servers.logs.append(str(file.path))
        self.servers.engine = file.log.engine
        self.servers.warnings += file.faults

    def _add_lines(self, file: _File) -> None:
        since, until = self.span
        lines = file.log.lines
        lines = lines[lines["time_s"].between(since - 1, until)]  # a log's timestamps are whole seconds
        if len(lines):
            lines = lines.assign(log=str(file.path), time_s=(lines["time_s"] - since).clip(lower=0))
            self.servers.lines = pd.concat([self.servers.lines, lines])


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
    given = _expanded(logs)
    every = [_Run(requests) for requests in runs]
    for path in _distinct_files([*given, *(path for run in every for path in run.beside)]):
        offered = [run for run in every if path in given or path in run.beside]
        try:
            file = _read_beside(path, offered, utc_offset_h)
        except InputError as error:
            if path in given:
                raise
            offered[0].warn(f"{error}, so it was not used")
        else:
            _hand_out(file, offered, given=path in given, only_run=len(every) == 1)
    for run in every:
        run.settle()
    for text in dict.fromkeys(text for run in every for text in run.servers.warnings):
        warnings.warn(text, DataWarning, stacklevel=2)
    return [run.servers for run in every]


def kv_value_bytes_of(requests: pd.DataFrame, given: float | None, logs: Logs, utc_offset_h: float) -> float:
    """Return the size of a KV value as it is given, or as the servers' `kv_cache_dtype` says, or else 2."""
    if given is not None:
        return given
    return load_logs([requests], logs, utc_offset_h=utc_offset_h)[0].kv_value_bytes or 2.0


def _hand_out(file: _File, offered: list[_Run], *, given: bool, only_run: bool) -> None:
    """Give a log to the runs that it overlaps, and warn if there is none.

    A clock that cannot be compared does not part a run from the log in its own folder, or from its only log.
    """
    taken = False
    for run in offered:
        belongs = only_run or file.path in run.beside
        if run.overlaps(file.log):
            run.add(file)
            taken = True
        elif belongs and file.log.starts and not run.span.known:
            run.unmatched.append(file)
            taken = True
    if not taken and (given or offered[0].span.known):
        offered[0].warn(_no_overlap(file, offered))


def _expanded(logs: Logs) -> list[Path]:
    """Return the files that these paths and globs name. A glob that matches nothing stays, and fails when read."""
    names = [logs] if isinstance(logs, str | os.PathLike) else logs
    patterns = [os.path.expanduser(name) for name in names]
    return [Path(path).absolute() for pattern in patterns for path in sorted(glob.glob(pattern)) or [pattern]]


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


def _read_beside(path: Path, runs: list[_Run], utc_offset_h: float) -> _File:
    """Return a log on the clock of these runs. Without an offset, its time zone is inferred."""
    near_s = pd.Series([run.dated.since for run in runs]).median()
    file = _read(path, utc_offset_h * 3600, near_s)
    ahead_h = 0 if utc_offset_h else hours_ahead(file.log, [run.requests for run in runs])
    if not ahead_h:
        return file
    file = _read(path, ahead_h * 3600, file.log.since)
    file.faults.append(f"{path}: its clock is taken to be UTC{ahead_h:+g}, at which its requests match the run's")
    return file


def _read(path: Path, offset_s: float, near_s: float) -> _File:
    """Return either engine's log. `near_s` is a run's time, or NaN."""
    source = Source(str(path))
    note_inputs(path)
    data = as_plain_lines(read_bytes(path, source))
    if vllm_log.matches(data) and not sglang_log.matches(data):
        log = vllm_log.read(data, source, offset_s, path.stat().st_mtime if math.isnan(near_s) else near_s)
    else:
        log = sglang_log.read(data, source, offset_s)
    return _File(path, log, [f"{path}: {text}" for text in source.warnings])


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


def _no_overlap(file: _File, runs: list[_Run]) -> str:
    path, log, _ = file
    if not log.starts and log.lines.empty:
        return f"{path} was not used: the server's start failed, or the log is cut off before it ends"
    spans = [str(run.dated) for run in runs if run.dated.known]
    if not spans:
        return f"{path} cannot be matched to a run in time, since the run's timestamps are not epoch time"
    return (
        f"{path} does not overlap any run, and was not used. In UTC it covers {Span(log.since, log.until)}, "
        f"against {' and '.join(spans)}. If its clock is not UTC, give its offset ({Option.UTC_OFFSET})"
    )
