"""Throughput in the steady state: after the first requests have filled the system, and before it drains.

The window opens when the server is 95% full and 90% of the first requests have had time to end. It closes at the last
arrival, or when the queue empties or the clients stop. A streamed request counts evenly over its decoding, a closed
loop's over its whole time, and any other when it ends.

A run is not steady if the window is under a quarter of the time under load, or in a closed loop shorter than a request.
The rate is then that of the second half of that time, or of the whole run if that is higher.
"""

import heapq
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .pieces import idle_gaps, in_flight_at_starts, regular_gaps
from .source import Source
from .stats import BLOCKS, Array
from .table import is_outlier, start_times

_NEARLY_ALL = 0.9  # a quantile, so that a few stragglers do not move the window
_EARLY_SHARE = 0.1
_LEAST_EARLY = 20
_FULL = 0.95  # of the requests in flight in the steady state
_LEAST_WINDOW = 0.25  # of the time under load
_REPLAY_TOLERANCE = 0.02
_COLLAPSED = 0.5  # of the whole run's rate


@dataclass(frozen=True)
class Timeline:
    """When each request arrived, gave its first token and ended. Unknown times are NaN.

    Attributes:
        ok: Whether each succeeded.
        closed: Whether the requests came from clients that wait for their answers.
        cut_short: Whether the run was stopped with requests in flight.
        stopped: When the clients were told to send no more, if that is known.
        piece: The number of pauses before each request, if the run has any.
    """

    arrived: Array
    first: Array
    done: Array
    ok: Array
    closed: bool = False
    cut_short: bool = False
    stopped: float = math.inf
    piece: Array | None = None

    @classmethod
    def of(cls, requests: pd.DataFrame, *, closed: bool) -> Self:
        """Return an element for each row. Skipped rows have no times, and idle gaps are taken out."""
        used = requests["skip_reason"].isna().to_numpy() & ~is_outlier(requests)
        ok = (requests["outcome"] == "ok").to_numpy(bool)
        if np.isnan(start_times(requests)).all():
            arrived = np.where(used, _replayed_arrivals(requests), np.nan)
            first = arrived + requests["ttft_s"].to_numpy(float)
            return cls(arrived, first, arrived + requests["e2e_s"].to_numpy(float), ok, closed=True)
        gaps = idle_gaps(requests)

        def without_gaps(times: ArrayLike) -> Array:
            return np.where(used, gaps.closed(np.asarray(times, float)), np.nan)

        arrived = without_gaps(start_times(requests))
        first = without_gaps(requests["t_first_token"])
        done = without_gaps(requests["t_done"])
        last_outcome = requests["outcome"].iloc[np.nan_to_num(arrived, nan=-np.inf).argmax()]
        piece = gaps.until.searchsorted(start_times(requests), "right") if len(gaps.until) else None
        return cls(arrived, first, done, ok, closed, last_outcome in ("cancelled", "unfinished"), piece=piece)

    def take(self, rows: Array) -> Self:
        """Return the timeline of the rows of one piece."""
        is_last = self.arrived[rows].max() == np.nanmax(self.arrived)
        return replace(
            self,
            arrived=self.arrived[rows],
            first=self.first[rows],
            done=self.done[rows],
            ok=self.ok[rows],
            cut_short=self.cut_short and is_last,
            piece=None,
        )


@dataclass(frozen=True)
class Output:
    """The successes of a run, each spread evenly from `since` to `until`, and the window in which to count them.

    Attributes:
        rows: The place of each success in the timeline.
        window: Its start and end. They are NaN if the run has no times.
        steady: Whether the load lasted long enough to fill the system. If not, the steady rate may be higher.
        shares: How much of each success is spread so. It is less than 1 where a piece's window cuts it.
    """

    rows: Array
    since: Array
    until: Array
    window: tuple[float, float]
    steady: bool
    shares: Array | float = 1.0

    @classmethod
    def joined(cls, outputs: list["Output"]) -> Self:
        """Return the output in these windows, laid end to end. It is steady if most of that time is."""
        columns = []
        total_s = 0.0
        steady_s = 0.0
        for output in outputs:
            start, end = output.window
            since = output.since.clip(start, end) - start + total_s
            until = output.until.clip(start, end) - start + total_s
            columns.append((output.rows, since, until, output.share_done(end) - output.share_done(start)))
            total_s += end - start
            steady_s += (end - start) * output.steady
        rows, since, until, shares = map(np.concatenate, zip(*columns, strict=True))
        return cls(rows, since, until, (0.0, total_s), steady_s > total_s / 2, shares)

    def rates(self, weights: ArrayLike = 1.0) -> Array:
        """Return the weighted successes a second in equal blocks of the window, or nothing without times."""
        start, end = self.window
        if not end > start:
            return np.empty(0)
        weights = np.nan_to_num(np.asarray(weights, float))
        weights = weights[self.rows] if weights.ndim else weights
        edges = np.linspace(start, end, BLOCKS + 1)
        totals = [(self.share_done(time) * self.shares * weights).sum() for time in edges]
        rates: Array = np.diff(totals) * BLOCKS / (end - start)
        return rates

    def rate(self, weights: ArrayLike = 1.0) -> float:
        rates = self.rates(weights)
        return float(rates.mean()) if len(rates) else math.nan

    def share_done(self, time: float) -> Array:
        """Return how much of each success has been counted by this time."""
        length = self.until - self.since
        instant = (time >= self.until).astype(float)
        share: Array = np.divide(time - self.since, length, out=instant, where=length > 0).clip(0, 1)
        return share


class _Load(NamedTuple):
    """How a kind of load is counted.

    Attributes:
        since: The time from which each success counts.
        end: When the drain begins.
        lives_s: How long requests stay in the system while it fills.
        least_window_s: A shorter window shows nothing.
    """

    since: Array
    end: float
    lives_s: Array
    least_window_s: float = 0.0


def steady_output(timeline: Timeline) -> Output:
    """Return the output while the system was full and still under load. Each piece of a run fills and drains anew."""
    if timeline.piece is None:
        return _steady_piece(timeline)
    timed = np.flatnonzero(np.isfinite(timeline.arrived))
    outputs = []
    for _, group in pd.Series(timed).groupby(timeline.piece[timed]):
        rows = group.to_numpy()
        output = _steady_piece(timeline.take(rows))
        if output.window[1] > output.window[0]:
            outputs.append(replace(output, rows=rows[output.rows]))
    return Output.joined(outputs) if outputs else _steady_piece(timeline)


def _steady_piece(timeline: Timeline) -> Output:
    """Return the output in the steady part of a run that has no pause.

    A run that is too short to have one gives the second half of its time under load, or the whole run if that rate is
    higher. The system is not yet full in the one, and drains in the other.
    """
    arrived = timeline.arrived
    done = timeline.done
    rows = np.flatnonzero(timeline.ok & np.isfinite(arrived) & np.isfinite(done))
    rows = rows[arrived[rows].argsort(kind="stable")]
    began = float(pd.Series(arrived).min())
    ended = float(pd.Series(np.fmax(arrived, done)).max())
    if not len(rows):
        all_failed = not timeline.ok[np.isfinite(arrived)].any()
        return Output(rows, done[rows], done[rows], (began, ended if all_failed else math.nan), steady=all_failed)

    load = _closed_loop(timeline, rows) if timeline.closed else _open_loop(timeline, rows)
    ramp_s = _ramp_s(load.lives_s)
    end = min(load.end, timeline.stopped)
    if timeline.cut_short:  # the work done on the requests that were cut off is not on record
        end = min(end, ended - ramp_s)
    loaded_s = end - load.since.min()

    def output(start: float, end: float, *, steady: bool) -> Output:
        return Output(rows, load.since, done[rows], (start, end), steady)

    if end - (began + ramp_s) > max(_LEAST_WINDOW * loaded_s, load.least_window_s):
        return output(began + ramp_s, end, steady=True)
    whole_run = output(began, ended, steady=False)
    at_once = np.ptp(arrived[rows]) <= _EARLY_SHARE * ramp_s
    if at_once or loaded_s / 2 <= load.least_window_s:
        return whole_run
    return max(whole_run, output(end - loaded_s / 2, end, steady=False), key=Output.rate)


def whole_run_rate(timeline: Timeline) -> float:
    """Return the successes a second from the first arrival until the load has ended and the last success has come.

    The wait for requests that hang after that is left out. The rate is NaN if the run's times are unknown.
    """
    ends = timeline.done[timeline.ok & np.isfinite(timeline.arrived)]
    began, end = _whole_run(timeline)
    only_arrivals = len(ends) and np.isnan(ends).all()
    if only_arrivals or not end > began:
        return math.nan
    return float(np.isfinite(ends).sum() / (end - began))


def collapsed(timeline: Timeline) -> bool:
    """Return whether the run stopped serving, so that no rate describes it.

    In its last quarter, successes came at under half the whole run's rate, and failures made up most of the requests
    or of their time in flight.
    """
    began, end = _whole_run(timeline)
    if timeline.cut_short:  # the requests that were cut off may only have needed more time
        end -= pd.Series(timeline.done - timeline.arrived)[timeline.ok].max()
    since = end - (end - began) / BLOCKS
    in_flight = (timeline.arrived <= end) & ~(timeline.done <= since)
    ok = timeline.ok[in_flight]
    held_s = (np.fmin(timeline.done, end) - np.fmax(timeline.arrived, since))[in_flight]
    mostly_failed = ok.sum() < len(ok) / 2
    mostly_hung = held_s[ok].sum() < held_s.sum() / 2
    slowed = ok.sum() < _COLLAPSED * whole_run_rate(timeline) * (end - since)
    return bool(slowed and (mostly_failed or mostly_hung))


def _whole_run(timeline: Timeline) -> tuple[float, float]:
    """Return when the load began, and when it had ended and the last success had come. Both are NaN without times."""
    arrived = pd.Series(timeline.arrived)
    done = pd.Series(timeline.done)
    stopped = min(done.max(), timeline.stopped) if timeline.stopped < math.inf else arrived.max()
    return float(arrived.min()), float(np.fmax(stopped, done[timeline.ok].max()))


def _ramp_s(lives_s: Array) -> float:
    """Return how long an empty system takes to fill, and nearly all of its first requests take to end.

    After a time t, it holds mean(min(life, t)) / mean(life) of what it will, so a few long requests prolong the ramp.
    """
    lives_s = np.sort(lives_s)
    held = lives_s.cumsum() + lives_s * np.arange(len(lives_s))[::-1]
    full_after_s = np.interp(_FULL * held[-1], held, lives_s)
    return float(max(full_after_s, np.quantile(lives_s, _NEARLY_ALL)))


def _closed_loop(timeline: Timeline, rows: Array) -> _Load:
    """Return a load whose requests count over their whole lives, since clients that move in step finish in bursts.

    The load ends when the number in flight falls for good.
    """
    timed = np.isfinite(timeline.arrived) & np.isfinite(timeline.done)
    starts = np.sort(timeline.arrived[timed])
    ends = np.sort(timeline.done[timed])
    in_flight = in_flight_at_starts(starts, ends)
    clients = int(np.quantile(in_flight, 0.5, method="higher"))
    last_full = starts[in_flight >= clients][-1]
    next_end = ends[min(ends.searchsorted(last_full, "right"), len(ends) - 1)]
    lives_s = timeline.done[rows] - timeline.arrived[rows]
    wave = max(clients, 1)
    return _Load(timeline.arrived[rows], float(next_end), _early(lives_s, wave), float(np.median(lives_s[-wave:])))


def _open_loop(timeline: Timeline, rows: Array) -> _Load:
    """Return a load whose streams count from their first token, and other requests from the success before.

    The load ends when a request after the last would have begun to count, or when the queue empties if that is later.
    """
    arrived = timeline.arrived[rows]
    first = timeline.first[rows]
    done = timeline.done[rows]
    last_arrival = _last_arrival(timeline)
    if np.isfinite(first).any():
        since = np.fmin(first, done)
        unqueued_s = float((since - arrived).min())
        end = max(last_arrival + unqueued_s, float(np.quantile(since, _NEARLY_ALL)))
        return _Load(since, end, unqueued_s + done - since)
    order = done.argsort(kind="stable")
    since = np.empty(len(done))
    since[order] = np.r_[done.min(), done[order][:-1]]
    return _Load(since, last_arrival + float((done - arrived).min()), _early(done - arrived))


def _last_arrival(timeline: Timeline) -> float:
    """Return when an open loop's load ended. A stray request after that does not prolong it."""
    start = np.sort(timeline.arrived[np.isfinite(timeline.arrived)])
    breaks = np.flatnonzero(~regular_gaps(start, np.zeros(len(start), int)))
    return float(start[min(breaks[breaks > len(start) / 2], default=-1)])


def _early(lives_s: Array, least: int = 0) -> Array:
    """Return those of the first requests, which no backlog has delayed yet."""
    return lives_s[: max(_LEAST_EARLY, least, round(_EARLY_SHARE * len(lives_s)))]


def _replayed_arrivals(requests: pd.DataFrame) -> Array:
    """Return when each request of a closed-loop benchmark began, for a file that has only their latencies, in order.

    Each goes to the client that is free first. All are NaN unless that gives the duration that the file states.
    """
    stated = Source.of(requests).summary
    latencies = requests["e2e_s"].to_numpy(float)
    unknown = np.full(len(latencies), np.nan)
    clients = int(min(stated.get("max_concurrency", 0), len(latencies)))
    if not clients or np.isnan(latencies).any():
        return unknown
    free_at = [0.0] * clients
    arrivals = [heapq.heapreplace(free_at, free_at[0] + latency) for latency in latencies]
    agrees = math.isclose(max(free_at), stated.get("duration", math.nan), rel_tol=_REPLAY_TOLERANCE)
    return np.array(arrivals) if agrees else unknown
