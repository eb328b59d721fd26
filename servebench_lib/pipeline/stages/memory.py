"""Decode memory: a request waits for room on its worker, and keeps it until it is done."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from ...core.stats import Array
from ...core.words import number
from .. import queues
from ..clock import Enter, Pool, World
from ..levers import Levers
from ..reading import Reading
from ..run import DECODE_WORKER, Run, Span
from ..stage import Stage

# Of the most that a worker held while decoding. Copies in progress hold more; shared prefixes count twice in it.
_MARGINS = {False: (1.004, 1.04, 1.12), True: (1.002, 0.97)}
_NEARBY = (0.85, 0.95, 0.985, 0.995, 1.003, 1.008, 1.015, 1.03, 1.06, 1.12, 1.25)
_CAPACITY_ERROR = 0.015  # about one step of that search


@dataclass(frozen=True)
class Memory(Stage):
    """Engines differ in whether output tokens, and requests served in place, count towards `capacity`."""

    part = "memory_wait"
    cause = "decode_memory"
    searched = 1.5
    capacity: float
    holds_output: bool = False
    holds_in_place: bool = False

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        """A worker that runs short fills up, so its capacity is just above the most that it ever held."""
        span = best.span
        if span.is_prefill or not (span.rows.done > span.rows.first).any():
            return
        orders = (False, True) if span.holds_copy and span.closes == "first" else (False,)
        outputs, in_place = (False, True)[: 1 + span.rows.output.any()], (False, True)[: 1 + bool(len(span.in_place))]
        for holds in product(outputs, in_place):
            form = cls(0, *holds)
            lane, amount = form._holders(span.rows, span.in_place)
            done = form._joined(span.done, span.in_place.done)
            decoding, asking = (
                queues.peak_held(form._joined(since, span.in_place.first), done, lane, amount)
                for since in (np.fmax(span.rows.first, span.end), span.start)
            )
            for after_copy in orders if asking > decoding else ():
                yield from (replace(form, capacity=decoding * k, after_copy=after_copy) for k in _MARGINS[after_copy])
        for current in best.model.waits:
            if isinstance(current, cls):
                yield from (replace(current, capacity=current.capacity * factor) for factor in _NEARBY)

    @property
    def form(self) -> str:
        return f"capacity {self.capacity:,.0f}" + (", after the copy" if self.after_copy else "")

    @property
    def open_ended(self) -> bool:
        return self.after_copy

    def closed(self, span: Span, ready: Array) -> tuple[Array, Array]:
        lane, amount = self._holders(span.rows, span.in_place)
        asked = self._joined(span.end if self.after_copy else ready, span.in_place.received)
        done = self._joined(span.done, span.in_place.done)
        room, lane = queues.room_times(asked, done, lane, amount, self.capacity)[: len(ready)], lane[: len(ready)]
        if self.after_copy:
            # Requests that one release admits end in any order, so each counts as waiting for that release.
            releases = np.isfinite(room)
            last = queues.latest_before(room[releases], lane[releases], span.end, lane)
            room = np.maximum(room, np.r_[room[releases], -np.inf][last])
        return np.full(len(ready), -np.inf), room

    def changed(self, levers: Levers) -> Self:
        return replace(self, capacity=self.capacity * levers.decode_memory)

    def redrawn(self, reading: Reading, rng: np.random.Generator) -> Self:
        return replace(self, capacity=self.capacity * rng.lognormal(0, _CAPACITY_ERROR))

    def amounts(self, rows: Run) -> Array:
        amounts: Array = rows.size + rows.output * self.holds_output
        return amounts

    def demand(self, span: Span) -> Array:
        """What each request's worker holds or has been asked for as it asks, itself included."""
        lane, amount = self._holders(span.rows, span.in_place)
        asked = self._joined(span.start, span.in_place.received)
        offsets = queues.lane_offsets(lane, done := self._joined(span.done, span.in_place.done))
        order = np.r_[asked + offsets, done + offsets].argsort(kind="stable")
        demand: Array = np.r_[amount, -amount][order].cumsum()[order.argsort()][: len(span.start)]
        return demand

    def play(self, world: World, onward: Enter) -> Enter:
        lanes = world.rows.workers[DECODE_WORKER].tolist()
        pool = Pool(world, "memory", lanes, self.amounts(world.rows), self.capacity, onward)
        world.listeners["done"].append(pool.release)
        if self.holds_in_place:
            world.listeners["in_place"].append(pool.take)
        return pool.enter

    def finding(self, run: Run) -> str:
        when = "once copied, " if self.after_copy else ""
        return (
            f"A decode worker has room for about {number(float(f'{self.capacity:.3g}'))} {run.unit.name}, "
            f"and {when}requests wait until others finish and free it."
        )

    def _joined(self, ours: Array, in_place: Array) -> Array:
        return np.concatenate([ours, in_place]) if self.holds_in_place else ours

    def _holders(self, rows: Run, in_place: Run) -> tuple[Array, Array]:
        """The worker of each request that takes memory, and how much it takes."""
        amounts = self.amounts(rows), self.amounts(in_place)
        return self._joined(rows.workers[DECODE_WORKER], in_place.workers[DECODE_WORKER]), self._joined(*amounts)
