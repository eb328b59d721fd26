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
    """A prompt's prefill. `with_copy` is for a client's timestamps, between which the KV transfer lies too."""

    part = "prefill_wait"
    cause = None
    with_copy: bool = False
    batch_tokens: float | None = None  # prompts that wait together are prefilled together, up to this many tokens
    overlapping: bool = False  # turns run into each other, as with chunks that hold parts of several prompts

    @property
    def parameters(self) -> float:
        return super().parameters / 2 + (self.batch_tokens is not None)  # that prompts queue is no surprise

    @property
    def family(self) -> Hashable:
        return self.sharing, self.overlapping, self.batch_tokens is None

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Yield each queueing discipline, and first come first served also in batches and on several workers."""
        current = best.model.server
        assert isinstance(current, cls)
        interval = best.interval
        roles = [PREFILL_WORKER, DECODE_WORKER] if current.with_copy else [PREFILL_WORKER]
        named = [role for role in roles if role in interval.rows.roles]
        for form in current.unqueued().queued_forms(interval, [None, *named], censored=best.censored):
            yield form
            if form.sharing != "fcfs":
                continue
            yield replace(form, overlapping=True)
            batch = _batches(interval, interval.rows.workers_of(form.per))
            prompts = np.bincount(batch)
            if len(prompts) < 0.98 * len(batch):
                tokens = np.bincount(batch, interval.rows.uncached)[prompts > 1]
                yield replace(form, batch_tokens=float(np.quantile(tokens, 0.95)))
            if form.per is None:
                for count in _worker_counts(interval, current.servers):
                    yield replace(form, servers=count)
                    yield replace(form, servers=count, overlapping=True)

    def unqueued(self) -> Self:
        return replace(super().unqueued(), batch_tokens=None, overlapping=False)

    def design(self, rows: Run) -> Array:
        tokens, pairs, prompts = rows.prefill_terms.T
        terms = [prompts, tokens, pairs]
        if self.with_copy:
            terms.append(rows.size - rows.uncached)
        return np.column_stack(terms)

    def service(self, interval: Interval, begin: Array, end: Array) -> Service:
        """Return the service times. A batch pays the fixed cost once, and each member has the whole batch's time."""
        worker = interval.rows.workers_of(self.per)
        if self.overlapping:
            turn = np.maximum(begin, queues.latest_earlier_ends(end, worker, self.servers))
            return Service(end - turn, self.design(interval.rows), blurred_s=turn - begin)
        if self.batch_tokens is None:
            return super().service(interval, begin, end)
        batch = _batches(interval, worker)
        _, first = np.unique(batch, return_index=True)
        turn = np.maximum(begin[first], queues.turn_starts(begin[first], end[first], worker[first]))
        design = np.column_stack([np.bincount(batch, term) for term in self.design(interval.rows).T])
        design[:, 0] = 1
        return Service((end[first] - turn)[batch], design[batch])

    def numbers(self, run: Run) -> dict[str, Any]:
        return super().numbers(run) | {"batch_tokens": self.batch_tokens}

    def mechanism(self, run: Run) -> str:
        if self.sharing == "none":
            return ""
        where = f"each {self.per}" if self.per else "one server"
        if self.sharing == "processor sharing":
            return f"concurrent prompts share {where}"
        if self.servers > 1:
            return f"prompts queue for {self.servers} workers"
        if self.batch_tokens:
            return f"prompts queue at {where} and are prefilled in batches"
        order = "first come, first served" if self.sharing == "fcfs" else "out of order"
        return f"prompts queue at {where}, {order}"


def _batches(interval: Interval, worker: Array) -> Array:
    """Return a number for each request, shared by those that ended together on their worker."""
    ends = interval.end + queues.worker_offsets(worker, interval.end)
    order = ends.argsort(kind="stable")
    starts_batch = np.diff(ends[order]) > _SAME_BATCH * np.quantile(interval.duration, 0.05)
    batch = np.zeros(len(ends), int)
    batch[order[1:]] = starts_batch.cumsum()
    return batch


def _worker_counts(interval: Interval, current: int) -> list[int]:
    """Return the numbers of workers to try. With k of them, a prompt can overtake at most k − 1 others."""
    count = len(interval.end)
    overtaken = np.arange(count) - interval.end.argsort(kind="stable").argsort()
    likely, least = np.quantile(overtaken, [0.99, 1]) + 1
    from_overtaking = [likely, least, least + 1, 1.25 * least, 1.5 * least, 2 * least]
    near_current = [current - 2, current - 1, current + 1, current + 2]
    counts = {2, 3, 4, *near_current, *map(round, from_overtaking)}
    most_in_flight = queues.peak_held(interval.start, interval.end, interval.rows.workers_of(None), np.ones(count))
    return sorted(workers for workers in counts if 1 < workers < most_in_flight)
