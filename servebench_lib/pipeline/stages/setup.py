"""A transfer's setup, in engines where it goes on before the wait for decode memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...core.stats import Array
from ...core.words import seconds
from ..clock import Enter, World
from ..reading import Reading
from ..run import Run, Span
from ..stage import Stage
from .memory import Memory


@dataclass(frozen=True)
class EarlySetup(Stage):
    part, is_cost, grows_with_load = "copy", True, False
    cause = None
    setup_s: float

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        """The difference between the own times of requests that got memory at once and those that waited."""
        stages = {type(stage): stage for stage in best.model.waits if not stage.after_copy}
        if not best.span.holds_copy or Memory not in stages:
            return
        waited, excess = best.waits[stages[Memory]] > 0, best.alone.own_s - best.predicted
        groups = excess[best.seen & ~waited], excess[best.seen & waited]
        if all(map(len, groups)):
            so_far_s = sum(stage.setup_s for stage in stages.values() if isinstance(stage, cls))
            setup_s = so_far_s + float(np.median(groups[0]) - np.median(groups[1]))
            yield from [cls(setup_s)] if setup_s > 0 else ()

    def closed(self, span: Span, ready: Array) -> tuple[Array, Array]:
        return ready, ready + self.setup_s

    def play(self, world: World, onward: Enter) -> Enter:
        return world.delayed(np.full(len(world.rows), self.setup_s), onward)

    def finding(self, run: Run) -> str:
        return f"A transfer spends {seconds(self.setup_s)} on setup before it asks for memory."
