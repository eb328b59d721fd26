"""A run's busy time, without its long idle gaps, and its rates over that time."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .stats import BLOCKS, Array
from .table import STAMPS, is_outlier, start_times

EPOCH_S = 1e9
_LEAST_GAP_S, _GAP_OVER_USUAL = 60.0, 50


class Gaps(NamedTuple):
    """Long stretches in which no request was in progress."""

    since: Array
    until: Array

    def closed(self, times: Array) -> Array:
        """These times on a clock that stands still during the gaps."""
        skipped: Array = np.r_[0, (self.until - self.since).cumsum()][self.until.searchsorted(times, "right")]
        return np.asarray(times - skipped)


def longest_usual_gap_s(start: Array) -> float:
    """Between requests that start at these times, in order."""
    usual_s = float(np.quantile(np.diff(start), 0.9, method="lower")) if len(start) > 1 else 0
    return max(_LEAST_GAP_S, _GAP_OVER_USUAL * usual_s)


def idle_gaps(requests: pd.DataFrame) -> Gaps:
    start, end = start_times(requests), end_times(requests)
    order = np.flatnonzero(~np.isnan(start) & ~is_outlier(requests))
    order = order[start[order].argsort(kind="stable")]
    start, quiet_from = start[order], np.maximum.accumulate(end[order])
    long = start[1:] - quiet_from[:-1] > longest_usual_gap_s(start)
    return Gaps(quiet_from[:-1][long], start[1:][long])


def busy_span_s(requests: pd.DataFrame) -> float:
    """From the first arrival to the last, without the idle gaps."""
    start = pd.Series(idle_gaps(requests).closed(start_times(requests))[~is_outlier(requests)])
    return float(start.max() - start.min())


def completion_rates(requests: pd.DataFrame, counted: "pd.Series[Any] | bool" = True) -> Array:
    """Successes a second in equal blocks of the run's busy time, each `counted` so often. Empty without timestamps."""
    rows, gaps = requests["skip_reason"].isna().to_numpy() & ~is_outlier(requests), idle_gaps(requests)
    start, done = (
        pd.Series(gaps.closed(times)[rows]) for times in (start_times(requests), requests["t_done"].to_numpy())
    )
    weights = ((requests["outcome"] == "ok").astype(float) * counted).fillna(0).to_numpy(float)[rows]
    if not done.max() > start.min():
        nothing_finished = start.max() > start.min() and (requests["outcome"][rows] != "ok").all()
        return np.zeros(BLOCKS if nothing_finished else 0)
    span_s = max(done.max(), start.max()) - start.min()
    counts, _ = np.histogram(done.dropna() - start.min(), BLOCKS, (0, span_s), weights=weights[done.notna()])
    rates: Array = counts * BLOCKS / span_s
    return rates


def end_times(requests: pd.DataFrame) -> Array:
    ends: Array = np.fmax.reduce([requests[name].to_numpy(float) for name in STAMPS])
    return ends
