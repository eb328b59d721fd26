"""Queues read back from stamps: given when the others came and left, how was each request held up?

`lane` labels requests; those with different labels never meet. `clock.py` plays the same queues forward.
"""

import heapq
from collections import defaultdict

import numpy as np

from ..core.stats import Array


def lane_offsets(lane: Array, *times: Array) -> Array:
    """Added to times, these give each lane a stretch of its own, so that one pass serves all lanes."""
    offsets: Array = lane * (2 * max(float(np.abs(values).max(initial=0)) for values in times) + 1)
    return offsets


def in_flight(start: Array, end: Array, lane: Array, moments: Array, moment_lane: Array) -> Array:
    """How many requests of its lane had started before each moment, and not yet ended."""
    offsets = lane_offsets(np.r_[lane, moment_lane], end, moments)
    ours, theirs = offsets[: len(lane)], moments + offsets[len(lane) :]
    started, ended = np.sort(start + ours).searchsorted(theirs), np.sort(end + ours).searchsorted(theirs, "right")
    counts: Array = np.maximum(started - ended, 0)
    return counts


def untouched(start: Array, end: Array, lane: Array) -> Array:
    """Whether each request overlaps no other on its lane. `start` is sorted."""
    order, offsets = lane.argsort(kind="stable"), lane_offsets(lane, end)
    start, end = (start + offsets)[order], (end + offsets)[order]
    gaps = np.r_[True, start[1:] >= np.maximum.accumulate(end)[:-1], True]
    alone = np.zeros(len(order), bool)
    alone[order] = (gaps[:-1] & gaps[1:])[: len(order)]
    return alone


def fair_share(start: Array, end: Array, lane: Array) -> tuple[Array, Array]:
    """The integral of 1/n(t) over each request, and n as it ends; n(t) is the number in flight."""
    count, offsets = len(start), lane_offsets(lane, end)
    moments = np.concatenate([start + offsets, end + offsets])
    order = moments.argsort(kind="stable")
    sharing = np.where(order < count, 1, -1).cumsum()[:-1]
    served, crowd = np.zeros(2 * count), np.ones(2 * count)
    served[order[1:]] = (np.diff(moments[order]) / np.maximum(sharing, 1) * (sharing > 0)).cumsum()
    crowd[order[1:]] = np.maximum(sharing, 1)
    return served[count:] - served[:count], crowd[count:]


def room_times(asked: Array, freed: Array, lane: Array, amount: Array, capacity: float) -> Array:
    """When there is room for each request, first come first served. Early if it never had to wait.

    Each holds `amount` until `freed`. All that is freed before a request gets its room was asked
    for before it, so it waits until the total freed reaches the total asked for, less the capacity.
    """
    offsets, amount = lane_offsets(lane, asked, freed), np.minimum(amount, capacity)
    coming, leaving = (asked + offsets).argsort(kind="stable"), (freed + offsets).argsort(kind="stable")
    short = amount[coming].cumsum() - capacity
    last_to_leave = leaving[np.minimum(amount[leaving].cumsum().searchsorted(short), len(asked) - 1)]
    room = np.empty(len(asked))
    room[coming] = np.where((short > 0) & (lane[last_to_leave] == lane[coming]), freed[last_to_leave], -np.inf)
    return room


def turn_starts(order_by: Array, end: Array, lane: Array, servers: int = 1) -> Array:
    """When a server comes free for each request, if they are served in the order of `order_by`."""
    return room_times(order_by, end, lane, np.ones(len(end)), servers)


def latest_earlier_ends(end: Array, lane: Array, servers: int) -> Array:
    """Like `turn_starts` in the order given, but sound where later requests overtake earlier ones."""
    latest: dict[int, list[float]] = defaultdict(lambda: [-np.inf] * servers)
    free = []
    for label, time in zip(lane.tolist(), end.tolist(), strict=True):
        free.append(latest[label][0])
        heapq.heappushpop(latest[label], time)
    return np.array(free)


def peak_held(start: Array, end: Array, lane: Array, amount: Array) -> float:
    """The most that any lane held at once, each request counting from start to end."""
    offsets = lane_offsets(lane, start, end)
    order = np.concatenate([end + offsets, start + offsets]).argsort(kind="stable")
    return float(max(np.concatenate([-amount, amount])[order].cumsum().max(), amount.max()))


def latest_before(events: Array, lane: Array, moments: Array, moment_lane: Array) -> Array:
    """For each moment, the index of its lane's last event at or before it; -1 if there is none."""
    offsets = lane_offsets(np.r_[lane, moment_lane], events, moments)
    apart = events + offsets[: len(lane)]
    order = apart.argsort(kind="stable")
    found = np.r_[-1, order][apart[order].searchsorted(moments + offsets[len(lane) :], "right")]
    return np.where(np.r_[lane, -1][found] == moment_lane, found, -1)
