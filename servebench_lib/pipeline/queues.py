"""Queues read back from timestamps: given when the others came and left, how was each request delayed?

In every function `worker` labels the requests, and those with different labels never meet.
"""

import heapq
from collections import defaultdict

import numpy as np

from ..core.stats import Array


def worker_offsets(worker: Array, *times: Array) -> Array:
    """Return offsets that move each worker's times to a range of its own, so that one sort serves all workers."""
    span = max(float(np.abs(values).max(initial=0)) for values in times)
    offsets: Array = worker * (2 * span + 1)
    return offsets


def in_flight(start: Array, end: Array, worker: Array, moments: Array, moment_worker: Array) -> Array:
    """Return for each moment how many requests of its worker had started and not yet ended."""
    offsets = worker_offsets(np.r_[worker, moment_worker], end, moments)
    request_offsets, moment_offsets = np.split(offsets, [len(worker)])
    moments = moments + moment_offsets
    started = np.sort(start + request_offsets).searchsorted(moments)
    ended = np.sort(end + request_offsets).searchsorted(moments, "right")
    counts: Array = np.maximum(started - ended, 0)
    return counts


def untouched(start: Array, end: Array, worker: Array) -> Array:
    """Return whether each request overlaps no other on its worker. `start` must be sorted."""
    order = worker.argsort(kind="stable")
    offsets = worker_offsets(worker, end)
    start = (start + offsets)[order]
    end = (end + offsets)[order]
    idle_before = np.r_[True, start[1:] >= np.maximum.accumulate(end)[:-1], True]
    alone = np.zeros(len(order), bool)
    alone[order] = (idle_before[:-1] & idle_before[1:])[: len(order)]
    return alone


def fair_share(start: Array, end: Array, worker: Array) -> tuple[Array, Array]:
    """Return the integral of 1/n(t) over each request, and n as it ends, where n(t) is the number in flight."""
    count = len(start)
    offsets = worker_offsets(worker, end)
    moments = np.concatenate([start + offsets, end + offsets])
    order = moments.argsort(kind="stable")
    sharing = np.where(order < count, 1, -1).cumsum()[:-1]
    served = np.zeros(2 * count)
    served[order[1:]] = (np.diff(moments[order]) / np.maximum(sharing, 1) * (sharing > 0)).cumsum()
    concurrency = np.ones(2 * count)
    concurrency[order[1:]] = np.maximum(sharing, 1)
    return served[count:] - served[:count], concurrency[count:]


def room_times(asked: Array, freed: Array, worker: Array, amount: Array, capacity: float) -> Array:
    """Return when there is room for each request, first come first served. It is early if the request never waited.

    Each request holds `amount` until `freed`. All that is freed before a request gets its room was asked
    for before it, so it waits until the total freed reaches the total asked for, less the capacity.
    """
    offsets = worker_offsets(worker, asked, freed)
    amount = np.minimum(amount, capacity)
    coming = (asked + offsets).argsort(kind="stable")
    leaving = (freed + offsets).argsort(kind="stable")
    shortfall = amount[coming].cumsum() - capacity
    departures_needed = amount[leaving].cumsum().searchsorted(shortfall)
    last_to_leave = leaving[np.minimum(departures_needed, len(asked) - 1)]
    waits = (shortfall > 0) & (worker[last_to_leave] == worker[coming])
    room = np.empty(len(asked))
    room[coming] = np.where(waits, freed[last_to_leave], -np.inf)
    return room


def turn_starts(order_by: Array, end: Array, worker: Array, servers: int = 1) -> Array:
    """Return when a server comes free for each request, if they are served in the order of `order_by`."""
    return room_times(order_by, end, worker, np.ones(len(end)), servers)


def latest_earlier_ends(end: Array, worker: Array, servers: int) -> Array:
    """Return `turn_starts` for the order given, in a way that stays sound if later requests overtake earlier ones."""
    latest: dict[int, list[float]] = defaultdict(lambda: [-np.inf] * servers)
    free = []
    for label, time in zip(worker.tolist(), end.tolist(), strict=True):
        free.append(latest[label][0])
        heapq.heappushpop(latest[label], time)
    return np.array(free)


def levels_held(start: Array, end: Array, worker: Array, amount: Array) -> Array:
    """Return the amount that a worker held just after each start, ordered by worker and time."""
    offsets = worker_offsets(worker, start, end)
    order = np.concatenate([end + offsets, start + offsets]).argsort(kind="stable")
    levels: Array = np.concatenate([-amount, amount])[order].cumsum()[order >= len(end)]
    return levels


def peak_held(start: Array, end: Array, worker: Array, amount: Array) -> float:
    """Return the largest amount that any worker held at once."""
    return float(max(levels_held(start, end, worker, amount).max(), amount.max()))


def latest_before(events: Array, worker: Array, moments: Array, moment_worker: Array) -> Array:
    """Return for each moment the index of its worker's last event at or before it, or -1 if there is none."""
    offsets = worker_offsets(np.r_[worker, moment_worker], events, moments)
    events = events + offsets[: len(worker)]
    moments = moments + offsets[len(worker) :]
    order = events.argsort(kind="stable")
    found = np.r_[-1, order][events[order].searchsorted(moments, "right")]
    return np.where(np.r_[worker, -1][found] == moment_worker, found, -1)


def times_at(times: Array, indices: Array) -> Array:
    """Return the times at the indices that `latest_before` gave, with minus infinity where it found none."""
    picked: Array = np.r_[times, -np.inf][indices]
    return picked
