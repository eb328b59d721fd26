"""How transfers get in each other's way: read back from stamps, and played forward.

Each pair of functions is one model. The first recovers, from observed starts and ends, the time
that a transfer would have needed alone; the second gives the ends for known needs. `link` and
`worker` are integer labels, and transfers with different labels never meet.
"""

import heapq
import math
from collections.abc import Callable

import numpy as np

from ..stats import Array

_MAX_PAIRS = 20_000_000


def _apart(start: Array, end: Array, link: Array) -> tuple[Array, Array]:
    """Give each link its own stretch of time, so that one pass serves them all."""
    shift = link * (end.max() - start.min() + 1.0)
    return start + shift, end + shift


def fair_share_time(start: Array, end: Array, link: Array) -> Array:
    """The integral of 1/n(t) over each transfer, n(t) being the transfers in flight."""
    n = len(start)
    moments = np.concatenate(_apart(start, end, link))
    order = moments.argsort(kind="stable")
    in_flight = np.where(order < n, 1, -1).cumsum()[:-1]
    shares = np.where(in_flight > 0, np.diff(moments[order]) / np.maximum(in_flight, 1), 0)
    clock = np.zeros(2 * n)
    clock[order[1:]] = shares.cumsum()
    return clock[n:] - clock[:n]


def shared_ends(start: Array, need: Array, link: Array) -> Array:
    end = np.empty(len(start))
    for label in np.unique(link):
        active: list[tuple[float, int]] = []
        now = served = 0.0  # served: the link time that a transfer in flight all along has had
        for arrival, index in [*_arrivals(start, link == label), (math.inf, -1)]:
            while active and (due := now + (active[0][0] - served) * len(active)) <= arrival:
                served, finished = heapq.heappop(active)
                end[finished] = now = due
            if index >= 0:
                served += (arrival - now) / len(active) if active else 0
                now = arrival
                heapq.heappush(active, (served + need[index], index))
    return end


def turn_time(start: Array, end: Array, link: Array) -> Array:
    """Each transfer's end, minus the later of its start and the previous end."""
    start, end = _apart(start, end, link)
    order = end.argsort(kind="stable")
    previous = np.full(len(end), -np.inf)
    previous[order[1:]] = end[order[:-1]]
    turn: Array = end - np.maximum(start, previous)
    return turn


def serial_ends(start: Array, need: Array, link: Array) -> Array:
    end = np.empty(len(start))
    for label in np.unique(link):
        free = -math.inf
        for arrival, index in _arrivals(start, link == label):
            end[index] = free = max(free, arrival) + need[index]
    return end


def admission_times(start: Array, done: Array, tokens: Array, worker: Array) -> Callable[[float], Array] | None:
    """A function from a capacity to when each request would get its memory, first come first served.

    `start` is sorted. None if the backlog is too deep to search.
    """
    queues, pairs = [], 0
    for label in np.unique(worker):
        rows = np.flatnonzero(worker == label)
        # Request j is ahead of those that arrive after it and before it is done.
        behind = np.maximum(np.searchsorted(start[rows], done[rows]) - np.arange(len(rows)) - 1, 0)
        if (pairs := pairs + behind.sum()) > _MAX_PAIRS:
            return None
        ahead = np.repeat(np.arange(len(rows)), behind)
        waiter = ahead + 1 + np.arange(len(ahead)) - np.repeat(behind.cumsum() - behind, behind)
        order = np.lexsort((-done[rows][ahead], waiter))
        holder = rows[ahead[order]]
        held = np.r_[0, tokens[holder].cumsum()]
        bounds = np.searchsorted(waiter[order], np.arange(len(rows) + 1))
        queues.append((rows, held, bounds, np.r_[done[holder], 0]))

    def admitted(capacity: float) -> Array:
        times = np.empty(len(start))
        for rows, held, bounds, freed in queues:
            # Of those ahead, last to leave first: which one is the first that cannot stay?
            room = np.maximum(capacity - tokens[rows], 0)
            blocker = np.searchsorted(held, held[bounds[:-1]] + room, side="right") - 1
            ready = np.where(blocker < bounds[1:], freed[blocker], start[rows])
            times[rows] = np.maximum.accumulate(ready)
        return times

    return admitted


def memory_ends(start: Array, need: Array, hold: Array, tokens: Array, worker: Array, capacity: float) -> Array:
    """Each request waits for room, transfers for `need`, and keeps its tokens for `hold` more."""
    end = np.empty(len(start))
    for label in np.unique(worker):
        holders: list[tuple[float, float]] = []
        now, held = -math.inf, 0.0
        for arrival, index in _arrivals(start, worker == label):
            now = max(now, arrival)
            while holders and (holders[0][0] <= now or held + tokens[index] > capacity):
                freed_at, freed = heapq.heappop(holders)
                now, held = max(now, freed_at), held - freed
            end[index] = now + need[index]
            held += tokens[index]
            heapq.heappush(holders, (end[index] + hold[index], tokens[index]))
    return end


def peak_held(start: Array, end: Array, tokens: Array, worker: Array) -> float:
    """The most tokens that any worker held at once, each request counting from start to end."""
    start, end = _apart(start, end, worker)
    order = np.r_[end, start].argsort(kind="stable")
    return float(max(np.r_[-tokens, tokens][order].cumsum().max(), tokens.max()))


def _arrivals(start: Array, chosen: Array) -> list[tuple[float, int]]:
    return sorted(zip(start[chosen].tolist(), np.flatnonzero(chosen).tolist(), strict=True))
