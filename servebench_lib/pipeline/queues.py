"""Queues read back from timestamps: given when the others came and left, how was each request held up?

`worker` labels requests; those with different labels never meet.
"""

import heapq
from collections import defaultdict

import numpy as np

from ..core.stats import Array


def worker_offsets(worker: Array, *times: Array) -> Array:
    """Added to times, these give each worker a stretch of its own, so that one pass serves all workers."""
    offsets: Array = worker * (2 * max(float(np.abs(values).max(initial=0)) for values in times) + 1)
    return offsets


def in_flight(start: Array, end: Array, worker: Array, moments: Array, moment_worker: Array) -> Array:
    """How many requests of its worker had started before each moment, and not yet ended."""
    offsets = worker_offsets(np.r_[worker, moment_worker], end, moments)
    ours, theirs = offsets[: len(worker)], moments + offsets[len(worker) :]
    started, ended = np.sort(start + ours).searchsorted(theirs), np.sort(end + ours).searchsorted(theirs, "right")
    counts: Array = np.maximum(started - ended, 0)
    return counts


def untouched(start: Array, end: Array, worker: Array) -> Array:
    """Whether each request overlaps no other on its worker. `start` is sorted."""
    order, offsets = worker.argsort(kind="stable"), worker_offsets(worker, end)
    start, end = (start + offsets)[order], (end + offsets)[order]
    gaps = np.r_[True, start[1:] >= np.maximum.accumulate(end)[:-1], True]
    service = np.zeros(len(order), bool)
    service[order] = (gaps[:-1] & gaps[1:])[: len(order)]
    return service


def fair_share(start: Array, end: Array, worker: Array) -> tuple[Array, Array]:
    """The integral of 1/n(t) over each request, and n as it ends; n(t) is the number in flight."""
    count, offsets = len(start), worker_offsets(worker, end)
    moments = np.concatenate([start + offsets, end + offsets])
    order = moments.argsort(kind="stable")
    sharing = np.where(order < count, 1, -1).cumsum()[:-1]
    served, concurrency = np.zeros(2 * count), np.ones(2 * count)
    served[order[1:]] = (np.diff(moments[order]) / np.maximum(sharing, 1) * (sharing > 0)).cumsum()
    concurrency[order[1:]] = np.maximum(sharing, 1)
    return served[count:] - served[:count], concurrency[count:]


def room_times(asked: Array, freed: Array, worker: Array, amount: Array, capacity: float) -> Array:
    """When there is room for each request, first come first served. Early if it never had to wait.

    Each holds `amount` until `freed`. All that is freed before a request gets its room was asked
    for before it, so it waits until the total freed reaches the total asked for, less the capacity.
    """
    offsets, amount = worker_offsets(worker, asked, freed), np.minimum(amount, capacity)
    coming, leaving = (asked + offsets).argsort(kind="stable"), (freed + offsets).argsort(kind="stable")
    short = amount[coming].cumsum() - capacity
    last_to_leave = leaving[np.minimum(amount[leaving].cumsum().searchsorted(short), len(asked) - 1)]
    room = np.empty(len(asked))
    room[coming] = np.where((short > 0) & (worker[last_to_leave] == worker[coming]), freed[last_to_leave], -np.inf)
    return room


def turn_starts(order_by: Array, end: Array, worker: Array, servers: int = 1) -> Array:
    """When a server comes free for each request, if they are served in the order of `order_by`."""
    return room_times(order_by, end, worker, np.ones(len(end)), servers)


def latest_earlier_ends(end: Array, worker: Array, servers: int) -> Array:
    """Like `turn_starts` in the order given, but sound where later requests overtake earlier ones."""
    latest: dict[int, list[float]] = defaultdict(lambda: [-np.inf] * servers)
    free = []
    for label, time in zip(worker.tolist(), end.tolist(), strict=True):
        free.append(latest[label][0])
        heapq.heappushpop(latest[label], time)
    return np.array(free)


def levels_held(start: Array, end: Array, worker: Array, amount: Array) -> Array:
    """What its worker held just after each request's start, each counting from start to end."""
    offsets = worker_offsets(worker, start, end)
    order = np.concatenate([end + offsets, start + offsets]).argsort(kind="stable")
    levels: Array = np.concatenate([-amount, amount])[order].cumsum()[order >= len(end)]
    return levels


def peak_held(start: Array, end: Array, worker: Array, amount: Array) -> float:
    return float(max(levels_held(start, end, worker, amount).max(), amount.max()))


def latest_before(events: Array, worker: Array, moments: Array, moment_worker: Array) -> Array:
    """For each moment, the index of its worker's last event at or before it; -1 if there is none."""
    offsets = worker_offsets(np.r_[worker, moment_worker], events, moments)
    apart = events + offsets[: len(worker)]
    order = apart.argsort(kind="stable")
    found = np.r_[-1, order][apart[order].searchsorted(moments + offsets[len(worker) :], "right")]
    return np.where(np.r_[worker, -1][found] == moment_worker, found, -1)
