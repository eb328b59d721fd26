"""The ways in which the wait for a first token can depart from one first-come, first-served queue at each engine."""

import math

import numpy as np

from ..core.stats import Array, rank_correlation, robust_sd
from .batches import Batches
from .costs import Regression
from .queues import untouched
from .run import DECODE_WORKER, Run
from .thresholds import MIN_REQUESTS, POOR_SCATTER

_LEAST_QUEUED = 0.15  # of the requests, for a queue to show
_FOLLOWS_LENGTH = 0.7  # a rank correlation
_LATE = 0.05  # of the run
_CLEARLY_LATER = 0.05  # of a request's TTFT. The order within a burst is chance
_LONG_WAIT = 5  # times the quickest TTFTs
_AT_CEILING = 0.97
_LOG_CHANCE = math.log(1e-9)


def serial_service(arrived: Array, left: Array) -> Array:
    """Return each request's service time, if one server took them in order of arrival."""
    order = arrived.argsort(kind="stable")
    free_at = np.r_[-np.inf, np.maximum.accumulate(left[order])[:-1]]
    service_s = np.empty(len(order))
    service_s[order] = left[order] - np.maximum(arrived[order], free_at)
    return np.asarray(service_s.clip(0))


def serial_cost(arrived: Array, left: Array, size: Array) -> tuple[float, float] | None:
    """Return the fixed cost and the cost a token of such a server, or None if the times do not look like one's."""
    service_s = serial_service(arrived, left)
    queued = left - arrived > 1.5 * service_s
    if len(size) < MIN_REQUESTS or queued.mean() < _LEAST_QUEUED or not service_s.any():
        return None
    design = np.column_stack([np.ones(len(size)), size])

    def errors_of(cost: Array) -> Array:
        return np.asarray(service_s / np.maximum(design @ cost, 1e-9) - 1)

    cost = Regression.vague(design, service_s, np.ones(len(size))).solve_robustly(errors_of)
    errors = errors_of(cost)
    fits = max(robust_sd(errors), robust_sd(errors[queued])) < POOR_SCATTER
    return (float(cost[0]), float(cost[1])) if fits else None


def is_event_loop(arrived: Array, left: Array, size: Array) -> bool:
    """Return whether requests leave in order, and take far longer together than their lengths make them take alone.

    An event loop may work on later requests before it sends an earlier one, so its service times do not show.
    """
    alone = untouched(arrived, left, np.zeros(len(size), int))
    time_s = left - arrived
    if alone.sum() < MIN_REQUESTS / 2 or not rank_correlation(size[alone], time_s[alone]) > _FOLLOWS_LENGTH:
        return False
    in_order = np.mean(np.diff(left[arrived.argsort(kind="stable")]) >= 0) > _AT_CEILING
    return bool(in_order and time_s.sum() / size.sum() > 1.5 * time_s[alone].sum() / size[alone].sum())


def late_workers(rows: Run) -> dict[int, float]:
    """Return when each late worker got its first request, by its number. It got too many later for chance."""
    arrived = np.fmin(np.fmax(rows.sent, rows.received), rows.first)
    order = arrived.argsort(kind="stable")
    numbers, before, counts = np.unique(rows.numbers(DECODE_WORKER)[order], return_index=True, return_counts=True)
    share_after = np.minimum(counts / (len(order) - before), 0.99)
    late = (before * np.log1p(-share_after) < _LOG_CHANCE) & (before > _LATE * len(order)) & (numbers >= 0)
    return dict(zip(numbers[late].tolist(), (arrived[order][before[late]] - 1e-6).tolist(), strict=True))


def overtaken_s(batches: Batches, own_s: Array) -> Array:
    """Return how long each request still waited after a later arrival at its worker had its first token.

    Twice its own prefill and a few steps do not count, since prompts may share steps.
    """
    order = batches.start.argsort(kind="stable")
    earliest = np.r_[np.minimum.accumulate(batches.first[order][::-1])[::-1], np.inf]
    clearly_later = batches.start + _CLEARLY_LATER * (batches.first - batches.start)
    waited_s = batches.first - earliest[batches.start[order].searchsorted(clearly_later, "right")]
    return np.asarray(np.maximum(waited_s - 2 * own_s - 4 * batches.step_s, 0))


def pinned_sequences(run: Run) -> int | None:
    """Return the number of requests that decode at once, if it stays at its ceiling whenever one has waited long."""
    timed = run.done - run.received >= 0
    first = run.first[timed]
    ttft_s = first - run.received[timed]
    if np.isfinite(ttft_s).sum() < MIN_REQUESTS:
        return None
    long = ttft_s > _LONG_WAIT * np.nanquantile(ttft_s, 0.05)
    if long.sum() < MIN_REQUESTS / 2 or ttft_s[long].sum() < np.nansum(ttft_s) / 2:
        return None
    ends = np.sort(run.done[timed][np.isfinite(first)])
    decoding = np.sort(first).searchsorted(first[long], "right") - ends.searchsorted(first[long], "right")
    low, high = np.quantile(decoding, [0.25, 0.98], method="higher")
    return int(high) if low >= _AT_CEILING * high and high > 1 else None
