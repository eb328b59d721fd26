"""The pauses that cut a run into pieces, and the run's rates over the time between them.

An idle gap has no request in progress for over a minute and over 50 times the p90 gap between arrivals. Up to three
gaps of over 3 s and 15 times that p90 count too, as between benchmarks.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .stats import BLOCKS, Array
from .table import STAMPS, is_outlier, start_times

EPOCH_S = 1e9
_LONG_PAUSE_S = 60.0
_LONG_PAUSE_GAPS = 50  # times the p90 gap between arrivals
_SHORT_PAUSE_S = 3.0
_SHORT_PAUSE_GAPS = 15
_MAX_SHORT_PAUSES = 3  # more are the rhythm of bursty traffic
_MIN_REQUESTS = 20  # for a short pause or a stray request to stand out
_EDGE = 0.03  # of a piece's requests, at each of its ends
_STRAY_GAP = 2  # times the longest gap between the edges


class Gaps(NamedTuple):
    """The pauses of a run, in which no request was in progress."""

    since: Array
    until: Array

    def closed(self, times: Array) -> Array:
        """Return these times on a clock that stands still during the pauses."""
        skipped: Array = np.r_[0, (self.until - self.since).cumsum()][self.until.searchsorted(times, "right")]
        return np.asarray(times - skipped)


def longest_usual_gap_s(start: Array) -> float:
    """Return the longest gap between these sorted arrivals that is still part of the traffic."""
    return max(_LONG_PAUSE_S, _LONG_PAUSE_GAPS * _p90_gap_s(start))


def _p90_gap_s(start: Array) -> float:
    if len(start) < 2:
        return 0.0
    return float(np.quantile(np.diff(start), 0.9, method="lower"))


def _pauses(start: Array, end: Array) -> Array:
    """Return whether each gap between these sorted arrivals holds a pause. A short one counts only if it is rare."""
    idle_s = start[1:] - np.maximum.accumulate(end)[:-1]
    pauses: Array = idle_s > longest_usual_gap_s(start)
    unusual = (np.diff(start) > _SHORT_PAUSE_GAPS * _p90_gap_s(start)) & ~pauses
    if len(start) >= _MIN_REQUESTS and unusual.sum() <= _MAX_SHORT_PAUSES:
        pauses |= unusual & (idle_s > _SHORT_PAUSE_S)
    return pauses


def piece_numbers(start: Array, end: Array) -> Array:
    """Return the number of pauses before each request. `start` is sorted."""
    return np.asarray(np.r_[0, _pauses(start, end).cumsum()][: len(start)])


def regular_gaps(start: Array, piece: Array) -> Array:
    """Return whether each gap between these sorted arrivals counts towards the arrival rate.

    A pause does not. Nor does the gap to a stray request before or after the rest of its piece, such as a health check.
    """
    gaps_s = np.diff(start)
    within = np.diff(piece) == 0
    begins = np.flatnonzero(np.r_[True, ~within])
    inner = np.zeros(len(gaps_s), bool)
    for begin, end in pairwise([*begins, len(start)]):
        edge = math.ceil(_EDGE * (end - begin))
        inner[begin + edge : max(end - edge - 1, 0)] = True
    if inner.sum() < _MIN_REQUESTS:
        return np.asarray(within)
    return np.asarray(within & (gaps_s <= _STRAY_GAP * gaps_s[inner].max()))


def in_flight_at_starts(start: Array, end: Array) -> Array:
    """Return the number of requests in flight just after each start. Both arrays are sorted."""
    return np.asarray(np.arange(1, len(start) + 1) - end.searchsorted(start, "right"))


def _in_order(requests: pd.DataFrame) -> tuple[Array, Array]:
    """Return the starts and the ends of the requests that are no outliers, in order of arrival."""
    start = start_times(requests)
    order = np.flatnonzero(~np.isnan(start) & ~is_outlier(requests))
    order = order[start[order].argsort(kind="stable")]
    return start[order], end_times(requests)[order]


def idle_gaps(requests: pd.DataFrame) -> Gaps:
    """Return the pauses of a run."""
    start, end = _in_order(requests)
    pauses = _pauses(start, end)
    return Gaps(np.maximum.accumulate(end)[:-1][pauses], start[1:][pauses])


def interarrival_s(requests: pd.DataFrame) -> Array:
    """Return the gaps between arrivals that count towards the arrival rate."""
    start, end = _in_order(requests)
    return np.asarray(np.diff(start)[regular_gaps(start, piece_numbers(start, end))])


def busy_span_s(requests: pd.DataFrame) -> float:
    """Return the time over which the requests arrived, without the pauses. It is NaN if their arrivals are unknown."""
    gaps_s = interarrival_s(requests)
    return float(gaps_s.sum()) if len(gaps_s) else np.nan


def completion_rates(requests: pd.DataFrame, counted: "pd.Series[Any] | bool" = True) -> Array:
    """Return the successes a second in equal blocks of the run's busy time, each `counted` so often.

    The result is empty without timestamps.
    """
    rows = requests["skip_reason"].isna().to_numpy() & ~is_outlier(requests)
    gaps = idle_gaps(requests)
    start = pd.Series(gaps.closed(start_times(requests))[rows])
    done = pd.Series(gaps.closed(requests["t_done"].to_numpy())[rows])
    weights = ((requests["outcome"] == "ok").astype(float) * counted).fillna(0).to_numpy(float)[rows]
    if not done.max() > start.min():
        nothing_finished = start.max() > start.min() and (requests["outcome"][rows] != "ok").all()
        return np.zeros(BLOCKS if nothing_finished else 0)
    span_s = max(done.max(), start.max()) - start.min()
    counts, _ = np.histogram(done.dropna() - start.min(), BLOCKS, (0, span_s), weights=weights[done.notna()])
    rates: Array = counts * BLOCKS / span_s
    return rates


def end_times(requests: pd.DataFrame) -> Array:
    """Return each request's last timestamp."""
    ends: Array = np.fmax.reduce([requests[name].to_numpy(float) for name in STAMPS])
    return ends
