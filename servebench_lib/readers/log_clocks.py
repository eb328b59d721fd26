"""When a run took place, on a clock that a server's log can be compared with.

For vLLM, another time zone is taken if the requests that the log counts match the run's there. A result of `vllm bench
serve` is placed by its `date`, which is the client's local time.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.pieces import EPOCH_S
from ..core.source import Source
from ..core.stats import Array
from ..core.table import STAMPS
from .settings import Log

_ZONES = [half / 2 for half in range(-24, 29)]
_LEAST_LINES = 2
_MATCHES = 0.15  # of the requests, by which the two counts may differ


class Span(NamedTuple):
    """A stretch of epoch seconds. Both ends are NaN if it is unknown."""

    since: float = math.nan
    until: float = math.nan

    @property
    def known(self) -> bool:
        return not math.isnan(self.since)

    def __str__(self) -> str:
        return " to ".join(f"{pd.Timestamp(end, unit='s'):%Y-%m-%d %H:%M}" for end in self)


def span_of(run: pd.DataFrame) -> Span:
    """Return the span of a run's timestamps, which is unknown unless they are epoch time."""
    stamps = run[list(STAMPS)]
    span = Span(stamps.min().min(), stamps.max().max())
    return span if span.since > EPOCH_S else Span()


def dated_span(run: pd.DataFrame) -> Span:
    """Return the span of a run on a monotonic clock, from the date at which its result was saved."""
    source = Source.of(run)
    if source.saved_at_s is None:
        return Span()
    stamps = run[list(STAMPS)]
    length_s = np.nanmax([stamps.max().max() - stamps.min().min(), source.summary.get("duration", 0)])
    return Span(source.saved_at_s - length_s, source.saved_at_s)


def hours_ahead(log: Log, runs: Sequence[pd.DataFrame]) -> float:
    """Return the time zone in which a vLLM log counts the requests that a run had in flight, or 0 if none is clear."""
    if log.engine != "vllm":
        return 0.0
    logged = (log.lines["batch"] + log.lines["queued"]).groupby(log.lines["time_s"]).sum()
    spans = [span_of(run) for run in runs]
    misses = dict.fromkeys(_ZONES, 1.0)
    for hours, (run, span) in itertools.product(_ZONES, zip(runs, spans, strict=True)):
        ahead_s = hours * 3600
        counts = logged[logged.index.to_series().between(span.since + ahead_s, span.until + ahead_s)]
        if len(counts) >= _LEAST_LINES and log.since <= span.since + ahead_s:
            in_flight = _in_flight(run, counts.index.to_numpy() - ahead_s + 0.5)  # a log has whole seconds
            miss = np.abs(in_flight - counts).sum() / max((in_flight + counts).sum(), 1)
            misses[hours] = min(miss, misses[hours])
    best = min(misses, key=misses.__getitem__)
    return best if misses[best] < min(_MATCHES, misses[0] / 2) else 0.0


def _in_flight(run: pd.DataFrame, moments: Array) -> Array:
    came = np.sort(run["t_proxy_recv"].dropna())
    done = np.sort(run["t_done"].dropna())
    return np.asarray(came.searchsorted(moments) - done.searchsorted(moments))
