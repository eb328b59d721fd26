"""A file that goes back in time: a restart that reset the clock, or several writers on one clock."""

import numpy as np
import pandas as pd

from .pieces import EPOCH_S, end_times, idle_gaps
from .source import Source
from .stats import Array, rank_correlation
from .table import EXTRA_STAMPS, STAMPS, start_times
from .words import counted, seconds

_WINDOW = 5  # records on each side of a restart
_MOST_RESTARTS = 20  # with more jumps back than this, the file is simply not in time order
_TOGETHER = 0.7  # of the correlation between one piece's neighbours
_NEAR_ENDS = 5  # gaps between arrivals


def join_pieces(rows: pd.DataFrame, source: Source) -> None:
    """Move each restarted piece to after the one before it, and warn of that and of idle gaps."""
    stamps = [name for name in (*STAMPS, *EXTRA_STAMPS) if name in rows]
    for row in _restarts(rows, source):
        start = start_times(rows)
        end = end_times(rows)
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


def _restarts(rows: pd.DataFrame, source: Source) -> list[int]:
    """Return where a file that is in time order goes back over time that it has covered.

    An epoch clock never resets.
    """
    start = start_times(rows)
    end = end_times(rows)
    known = np.flatnonzero(~np.isnan(start))
    start = start[known]
    end = end[known]
    # In order of arrival or of completion, no request ends before the one above it began.
    jumps = np.flatnonzero(end[1:] < start[:-1]) + 1
    if not len(jumps) or len(jumps) > min(_MOST_RESTARTS, len(known) / 20) or start.max() > EPOCH_S:
        return []
    restarts = []
    begin = 0
    for at, until in zip(jumps, [*jumps[1:], len(known)], strict=True):
        before = slice(max(at - _WINDOW, 0), at)
        after = slice(at, at + _WINDOW)
        lasting = min(at, len(known) - at) >= _WINDOW and end[after].max() < start[before].min()
        overlaps = end[at:until].max() > start[:at].min()
        pieces = rows.iloc[known[begin:at]], rows.iloc[known[at:until]]
        if lasting and overlaps and not _other_traffic(*pieces) and not _side_by_side(*pieces, source):
            restarts.append(int(known[at]))
            begin = int(at)
    return restarts


def _other_traffic(earlier: pd.DataFrame, later: pd.DataFrame) -> bool:
    """Return whether this is another worker or class. A file that lists those in turn goes back in time too."""
    for name in ("route_class", "decode_worker", "prefill_worker"):
        ours, theirs = (set(rows[name].fillna("").unique()) for rows in (earlier, later))
        if not ours & theirs:
            return True
    return False


def _side_by_side(earlier: pd.DataFrame, later: pd.DataFrame, source: Source) -> bool:
    """Return whether both were served at once, as two proxies' requests are. They are then slow at the same moments."""
    only_offloaded = bool(earlier["t_prefill_done"].notna().any())  # the two routes are not alike enough
    our_start, our_ttft_s = _first_tokens(earlier, only_offloaded)
    their_start, their_ttft_s = _first_tokens(later, only_offloaded)
    count = len(our_start)
    if min(count, len(their_start)) < 4 * _WINDOW:
        return False
    nearest = pd.Series(our_start).drop_duplicates()
    nearest_rows = nearest.index[pd.Index(nearest).get_indexer(pd.Index(their_start), method="nearest")]
    gap_s = np.ptp(our_start) / count
    played_twice = np.median(np.abs(our_start[nearest_rows] - their_start)) < gap_s / 50
    if played_twice:
        return False
    within = rank_correlation(our_ttft_s[1:], our_ttft_s[:-1])
    across = rank_correlation(our_ttft_s[nearest_rows], their_ttft_s)
    has_bursts = within > 4 / np.sqrt(count)
    in_doubt = within / 2 < across <= _TOGETHER * within
    if has_bursts and not in_doubt:
        return across > _TOGETHER * within
    if np.abs(our_start[[0, -1]] - their_start[[0, -1]]).max() < _NEAR_ENDS * gap_s:
        raise source.error(
            f"the clock jumps back at record {later.index[0] + 1:,}, and both pieces cover the same time. Are they two "
            "writers on one clock? Then sort the file by time. After a restart, give each piece as a run of its own"
        )
    return False


def _first_tokens(rows: pd.DataFrame, only_offloaded: bool) -> tuple[Array, Array]:
    """Return the requests' starts in order, and the time from each to its first token."""
    if only_offloaded:
        rows = rows.dropna(subset="t_prefill_done")
    start = start_times(rows)
    times = pd.DataFrame({"start": start, "ttft_s": rows["t_first_token"] - start}).dropna().sort_values("start")
    return times["start"].to_numpy(), times["ttft_s"].to_numpy()
