"""Prefill: a cost in uncached tokens and attention, and the queue for the workers."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...core.stats import Array
from .. import queues
from ..clock import Enter, World
from ..levers import Levers
from ..reading import Reading
from ..run import DECODE_WORKER, PREFILL_WORKER, Run, Span
from ..stage import Alone, Server

_SAME_BATCH = 0.02  # of a short prefill: ends this close together left in one batch


@dataclass(frozen=True)
class Prefill(Server):
    """`with_copy` is for a client's stamps, between which all of a request's own cost lies."""

    part, own_part = "prefill_wait", "prefill"
    cause = None
    with_copy: bool = False
    one_prefix: bool = False  # all have as many tokens cached, so the copy of those cannot be told from the fixed cost
    batch_tokens: float | None = None  # prompts that wait together are prefilled together, up to this many tokens
    rough: bool = False  # turns run into each other, as with chunks that hold parts of several prompts

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        current, span = best.model.server, best.span
        assert isinstance(current, cls)
        plain = current.unqueued()
        roles = [PREFILL_WORKER, DECODE_WORKER] if current.with_copy else [PREFILL_WORKER]
        for form in plain.queued_forms(best, [None, *(role for role in roles if role in span.rows.roles)]):
            yield form
            if form.sharing == "serial":
                yield replace(form, rough=True)
                batch = _batches(span, span.rows.lanes(form.per))
                if batch.max() + 1 < 0.98 * len(batch):
                    tokens = np.bincount(batch, span.rows.uncached)[np.bincount(batch) > 1]
                    yield replace(form, batch_tokens=float(np.quantile(tokens, 0.95)))
            if form.sharing == "serial" and form.per is None:
                counts = _counts(span, current.servers)
                yield from (replace(form, servers=n, rough=rough) for n in counts for rough in (False, True))

    @property
    def searched(self) -> float:
        return super().searched / 2 + (self.batch_tokens is not None)  # that prompts queue is no surprise

    @property
    def family(self) -> Hashable:
        return self.sharing, self.rough, self.batch_tokens is None

    def unqueued(self) -> Self:
        return replace(super().unqueued(), batch_tokens=None, rough=False)

    def design(self, rows: Run) -> Array:
        terms = [np.ones(len(rows)), rows.uncached, rows.uncached * (rows.size - rows.uncached / 2)]
        return np.column_stack([*terms, rows.size - rows.uncached] if self.with_copy and not self.one_prefix else terms)

    def alone(self, span: Span, begin: Array, end: Array) -> Alone:
        """A batch is one turn, which pays the fixed cost once. Each member is read as the whole of it."""
        if self.rough:
            turn = np.maximum(begin, queues.latest_earlier_ends(end, span.rows.lanes(self.per), self.servers))
            return Alone(end - turn, self.design(span.rows), blurred_s=turn - begin)
        if self.batch_tokens is None:
            return super().alone(span, begin, end)
        batch = _batches(span, span.rows.lanes(self.per))
        first = np.unique(batch, return_index=True)[1]
        turn = queues.turn_starts(begin[first], end[first], span.rows.lanes(self.per)[first])
        design = np.column_stack([np.bincount(batch, term) for term in self.design(span.rows).T])
        design[:, 0] = 1
        return Alone((end[first] - np.maximum(begin[first], turn))[batch], design[batch])

    def changed(self, levers: Levers) -> Self:
        """A fourth term of the cost is the copy of the cached prefix, which prefill's speed does not touch."""
        return replace(self, cost=(*(term / levers.prefill_speed for term in self.cost[:3]), *self.cost[3:]))

    def queue(self, world: World, lanes: list[int], need: Array, onward: Enter) -> Enter:
        if self.batch_tokens is None:
            return super().queue(world, lanes, need, onward)
        most, fixed_s, tokens, needs = self.batch_tokens, self.cost[0], world.rows.uncached.tolist(), need.tolist()
        waiting: dict[int, deque[int]] = defaultdict(deque)
        running: dict[int, list[int]] = defaultdict(list)

        def next_batch(lane: int) -> None:
            finished, batch, total = running[lane], list[int](), 0.0
            while waiting[lane] and (not batch or total + tokens[waiting[lane][0]] <= most):
                batch.append(waiting[lane].popleft())
                total += tokens[batch[-1]]
            running[lane] = batch
            if batch:
                seconds = max(sum(needs[index] - fixed_s for index in batch) + fixed_s, 0)
                world.busy_s[self.own_part][lane] += seconds
                world.at(world.now + seconds, next_batch, lane)
            for index in finished:
                onward(index)

        def enter(index: int) -> None:
            waiting[lanes[index]].append(index)
            if not running[lanes[index]]:
                next_batch(lanes[index])

        return enter

    def finding(self, run: Run) -> str:
        where = f"each {self.per}" if self.per else "one queue"
        if self.sharing == "none":
            return "No queue for prefill shows."
        if self.sharing == "shared":
            return f"Prompts in progress on {where if self.per else 'one server'} slow each other down."
        if self.servers > 1:
            return f"Prompts queue as if for {self.servers} workers that each take one at a time."
        if self.batch_tokens:
            return f"Prompts wait at {where}, and those that waited together are prefilled as one batch."
        order = "first come first served" if self.sharing == "serial" else "not in order of arrival"
        return f"Prompts take turns at {where}, {order}."


def _batches(span: Span, lane: Array) -> Array:
    """A label for each request, shared by those that ended together on their lane."""
    ends = span.end + queues.lane_offsets(lane, span.end)
    order = ends.argsort(kind="stable")
    batch = np.zeros(len(ends), int)
    batch[order[1:]] = (np.diff(ends[order]) > _SAME_BATCH * np.quantile(span.duration, 0.05)).cumsum()
    return batch


def _counts(span: Span, current: int) -> list[int]:
    """Numbers of workers to try. With k of them, a prompt can overtake at most k − 1 others."""
    overtaken = np.arange(len(span.end)) - span.end.argsort(kind="stable").argsort()
    least = np.quantile(overtaken, [0.99, 1]) + 1
    counts = np.r_[2:5, least, least[1] + 1, least[1] * np.array([1.25, 1.5, 2]), current + np.array([-2, -1, 1, 2])]
    most = queues.peak_held(span.start, span.end, span.rows.lanes(None), np.ones(len(span.end)))
    return [count for count in np.unique(counts.round().astype(int)).tolist() if 1 < count < most]
