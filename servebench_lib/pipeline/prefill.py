"""Prefill: a cost in uncached tokens and attention, and the queue for the workers."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..core.stats import Array
from . import queues
from .regression import Fit
from .run import DECODE_WORKER, PREFILL_WORKER, Interval, Run
from .stage import Server, Service

_SAME_BATCH = 0.02  # of a short prefill: ends this close together left in one batch


@dataclass(frozen=True)
class Prefill(Server):
    """`with_copy` is for a client's timestamps, between which all of a request's own cost lies."""

    part = "prefill_wait"
    cause = None
    with_copy: bool = False
    batch_tokens: float | None = None  # prompts that wait together are prefilled together, up to this many tokens
    overlapping: bool = False  # turns run into each other, as with chunks that hold parts of several prompts

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        current, interval = best.model.server, best.interval
        assert isinstance(current, cls)
        plain = current.unqueued()
        roles = [PREFILL_WORKER, DECODE_WORKER] if current.with_copy else [PREFILL_WORKER]
        named = [role for role in roles if role in interval.rows.roles]
        for form in plain.queued_forms(interval, [None, *named], censored=best.censored):
            yield form
            if form.sharing == "fcfs":
                yield replace(form, overlapping=True)
                batch = _batches(interval, interval.rows.workers_of(form.per))
                if batch.max() + 1 < 0.98 * len(batch):
                    tokens = np.bincount(batch, interval.rows.uncached)[np.bincount(batch) > 1]
                    yield replace(form, batch_tokens=float(np.quantile(tokens, 0.95)))
            if form.sharing == "fcfs" and form.per is None:
                counts = _counts(interval, current.servers)
                yield from (
                    replace(form, servers=n, overlapping=overlapping) for n in counts for overlapping in (False, True)
                )

    @property
    def parameters(self) -> float:
        return super().parameters / 2 + (self.batch_tokens is not None)  # that prompts queue is no surprise

    @property
    def family(self) -> Hashable:
        return self.sharing, self.overlapping, self.batch_tokens is None

    def unqueued(self) -> Self:
        return replace(super().unqueued(), batch_tokens=None, overlapping=False)

    def design(self, rows: Run) -> Array:
        terms = [np.ones(len(rows)), rows.uncached, rows.uncached * (rows.size - rows.uncached / 2)]
        return np.column_stack([*terms, rows.size - rows.uncached] if self.with_copy else terms)

    def service(self, interval: Interval, begin: Array, end: Array) -> Service:
        """A batch is one turn, which pays the fixed cost once. Each member is read as the whole of it."""
        if self.overlapping:
            turn = np.maximum(begin, queues.latest_earlier_ends(end, interval.rows.workers_of(self.per), self.servers))
            return Service(end - turn, self.design(interval.rows), blurred_s=turn - begin)
        if self.batch_tokens is None:
            return super().service(interval, begin, end)
        batch = _batches(interval, interval.rows.workers_of(self.per))
        first = np.unique(batch, return_index=True)[1]
        turn = queues.turn_starts(begin[first], end[first], interval.rows.workers_of(self.per)[first])
        design = np.column_stack([np.bincount(batch, term) for term in self.design(interval.rows).T])
        design[:, 0] = 1
        return Service((end[first] - np.maximum(begin[first], turn))[batch], design[batch])

    def numbers(self, run: Run) -> dict[str, Any]:
        return super().numbers(run) | {"batch_tokens": self.batch_tokens}

    def mechanism(self, run: Run) -> str:
        where = f"each {self.per}" if self.per else "one server"
        if self.sharing == "none":
            return ""
        if self.sharing == "processor sharing":
            return f"concurrent prompts share {where}"
        if self.servers > 1:
            return f"prompts queue for {self.servers} workers"
        if self.batch_tokens:
            return f"prompts queue at {where} and are prefilled in batches"
        order = "first come, first served" if self.sharing == "fcfs" else "out of order"
        return f"prompts queue at {where}, {order}"


def _batches(interval: Interval, worker: Array) -> Array:
    """A label for each request, shared by those that ended together on their worker."""
    ends = interval.end + queues.worker_offsets(worker, interval.end)
    order = ends.argsort(kind="stable")
    batch = np.zeros(len(ends), int)
    batch[order[1:]] = (np.diff(ends[order]) > _SAME_BATCH * np.quantile(interval.duration, 0.05)).cumsum()
    return batch


def _counts(interval: Interval, current: int) -> list[int]:
    """Numbers of workers to try. With k of them, a prompt can overtake at most k − 1 others."""
    overtaken = np.arange(len(interval.end)) - interval.end.argsort(kind="stable").argsort()
    least = np.quantile(overtaken, [0.99, 1]) + 1
    counts = np.r_[2:5, least, least[1] + 1, least[1] * np.array([1.25, 1.5, 2]), current + np.array([-2, -1, 1, 2])]
    most = queues.peak_held(interval.start, interval.end, interval.rows.workers_of(None), np.ones(len(interval.end)))
    return [count for count in np.unique(counts.round().astype(int)).tolist() if 1 < count < most]
