"""A run in pieces: restarts that reset the clock, and long idle gaps."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .source import Source
from .stats import BLOCKS, Array
from .table import EXTRA_STAMPS, STAMPS, start_times
from .words import counted, seconds

_WINDOW = 5  # records on each side of a restart
_MOST_RESTARTS = 20  # with more jumps back than this, the file is simply not in time order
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
    start, end = start_times(requests), _end_times(requests)
    order = np.flatnonzero(~np.isnan(start))
    order = order[start[order].argsort(kind="stable")]
    start, quiet_from = start[order], np.maximum.accumulate(end[order])
    long = start[1:] - quiet_from[:-1] > longest_usual_gap_s(start)
    return Gaps(quiet_from[:-1][long], start[1:][long])


def busy_span_s(requests: pd.DataFrame) -> float:
    """From the first arrival to the last, without the idle gaps."""
    start = pd.Series(idle_gaps(requests).closed(start_times(requests)))
    return float(start.max() - start.min())


def completion_rates(requests: pd.DataFrame, counted: "pd.Series[Any] | bool" = True) -> Array:
    """Successes a second in equal blocks of the run's busy time, each `counted` so often. Empty without timestamps."""
    rows, gaps = requests["skip_reason"].isna().to_numpy(), idle_gaps(requests)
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


def join_pieces(rows: pd.DataFrame, source: Source) -> None:
    """Move each restarted piece to after the one before it, and warn of that and of idle gaps."""
    stamps = [name for name in (*STAMPS, *EXTRA_STAMPS) if name in rows]
    for row in _restarts(rows):
        start, end = start_times(rows), _end_times(rows)
        shift_s = float(np.nanmax(end[:row]) - np.nanmin(start[row:]) + 1)
        for name in stamps:
            rows[name] = rows[name] + shift_s * (np.arange(len(rows)) >= row)
        source.warnings.append(
            f"the clock jumps back at record {rows.index[row] + 1:,}, as after a restart; the records from there on "
            f"were moved {seconds(shift_s)} later, to follow the others"
        )
    gaps = idle_gaps(rows)
    if len(gaps.since):
        idle = seconds(float((gaps.until - gaps.since).sum()))
        source.warnings.append(
            f"the run has {counted(len(gaps.since), 'idle gap')} of {idle} in all, which rates leave out"
        )


def _end_times(requests: pd.DataFrame) -> Array:
    ends: Array = np.fmax.reduce([requests[name].to_numpy(float) for name in STAMPS])
    return ends


def _restarts(rows: pd.DataFrame) -> list[int]:
    """Where a file that is in time order goes back over time that it has covered. An epoch clock never resets."""
    start, end = start_times(rows), _end_times(rows)
    known = np.flatnonzero(~np.isnan(start))
    start, end = start[known], end[known]
    # In order of arrival or of completion, no request ends before the one above it began.
    jumps = np.flatnonzero(end[1:] < start[:-1]) + 1
    if not len(jumps) or len(jumps) > min(_MOST_RESTARTS, len(known) / 20) or start.max() > EPOCH_S:
        return []
    restarts, begin = [], 0
    for at, until in zip(jumps, [*jumps[1:], len(known)], strict=True):
        before, after = slice(max(at - _WINDOW, 0), at), slice(at, at + _WINDOW)
        lasting = min(at, len(known) - at) >= _WINDOW and end[after].max() < start[before].min()
        overlaps = end[at:until].max() > start[:at].min()
        if lasting and overlaps and not _other_traffic(rows.iloc[known[begin:at]], rows.iloc[known[at:until]]):
            restarts.append(int(known[at]))
            begin = int(at)
    return restarts


def _other_traffic(earlier: pd.DataFrame, later: pd.DataFrame) -> bool:
    """A file that lists one worker or class after another goes back in time too, on the same clock."""
    for name in ("route_class", "decode_worker", "prefill_worker"):
        ours, theirs = (set(rows[name].fillna("").unique()) for rows in (earlier, later))
        if not ours & theirs:
            return True
    return False
