"""The busy decode worker: the step in progress, and prompts that it prefills in place."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from ...core.stats import Array
from ...core.words import seconds
from .. import queues
from ..clock import Enter, World
from ..reading import Reading
from ..run import DECODE_WORKER, Run, Span
from ..stage import Stage


@dataclass(frozen=True)
class Step(Stage):
    """A worker that is decoding notices a request only between two steps."""

    part, grows_with_load = "worker_wait", False
    cause = "decode_step"
    searched = 0.5

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        if not best.span.is_prefill and np.any(cls().lag(best.span)):
            yield cls(after_copy=best.span.holds_copy)

    def benefit_of_doubt(self, span: Span) -> float:
        """A time of about the step's size is the step, even if a freely fitted curve has its shape better."""
        return 0.3 * float(np.mean(self.lag(span) > span.duration))

    def lag(self, span: Span) -> Array:
        lag: Array = span.rows.step_s * span.worker_busy
        return lag

    def play(self, world: World, onward: Enter) -> Enter:
        workers, decoding = world.rows.workers[DECODE_WORKER].tolist(), Counter[int]()

        def count(index: int, change: int) -> None:
            decoding[workers[index]] += change

        world.listeners["first"].append(partial(count, change=1))
        world.listeners["done"].append(partial(count, change=-1))
        wait = world.delayed(world.rows.step_s * world.rng.random(len(workers)), onward)
        return lambda index: wait(index) if decoding[workers[index]] else onward(index)

    def numbers(self, run: Run) -> dict[str, Any]:
        return super().numbers(run) | {"step_s": float(np.median(run.step_s))}

    def finding(self, run: Run) -> str:
        return (
            "A request waits for the decode step in progress, half a step on average; "
            f"a step takes about {seconds(self.numbers(run)['step_s'])}."
        )


@dataclass(frozen=True)
class InPlacePrefill(Stage):
    """The dump shows these prefills itself: from arrival to first token of the requests served in place."""

    part = "worker_wait"
    cause = "worker_stall"
    form = "in-place prefills"

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        if not best.span.is_prefill and len(best.span.in_place):
            yield cls(after_copy=best.span.holds_copy)

    def closed(self, span: Span, ready: Array) -> tuple[Array, Array]:
        since, until, worker = _busy_periods(span.in_place)
        period = queues.latest_before(since, worker, ready, span.rows.workers[DECODE_WORKER])
        return np.r_[since, -np.inf][period], np.r_[until, -np.inf][period]

    def play(self, world: World, onward: Enter) -> Enter:
        workers = world.rows.workers[DECODE_WORKER].tolist()
        prefilling: dict[int, set[int]] = defaultdict(set)
        unnoticed: dict[int, list[int]] = defaultdict(list)

        def finished(index: int) -> None:
            prefilling[worker := workers[index]].discard(index)
            if not prefilling[worker]:
                for waiting in unnoticed.pop(worker, ()):
                    world.at(world.now, onward, waiting)

        world.listeners["in_place"].append(lambda index: prefilling[workers[index]].add(index))
        world.listeners["first"].append(finished)
        return lambda index: unnoticed[workers[index]].append(index) if prefilling[workers[index]] else onward(index)

    def finding(self, run: Run) -> str:
        return "A decode worker that is prefilling a prompt in place notices no transfer until it has finished."


def _busy_periods(in_place: Run) -> tuple[Array, Array, Array]:
    """Overlapping prefills merged: the start, end and worker of each period."""
    worker = in_place.workers[DECODE_WORKER]
    offsets = queues.lane_offsets(worker, in_place.first)
    order = (in_place.received + offsets).argsort(kind="stable")
    until = np.maximum.accumulate((in_place.first + offsets)[order])
    opens = np.flatnonzero((in_place.received + offsets)[order] > np.r_[-np.inf, until[:-1]])
    return in_place.received[order[opens]], np.maximum.reduceat(in_place.first[order], opens), worker[order[opens]]
