"""The link: a transfer's setup and cost per token, and how transfers get in each other's way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ...core.stats import Array
from ...core.words import times
from .. import queues
from ..clock import Enter, Pool, World
from ..levers import Levers
from ..reading import Reading
from ..run import DECODE_WORKER, Run, Span
from ..stage import Server, Stage
from .link_costs import SlowWorkers, best_blocks, slow_workers


@dataclass(frozen=True)
class Link(Server):
    part, own_part = "link_wait", "copy"
    uncached: bool = False  # cached prefixes do not travel
    one_size: bool = False  # setup then cannot be told from the cost per token, and is taken as nil
    block: float | None = None
    slow: SlowWorkers | None = None

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        link, rows = best.model.server, best.span.rows
        assert isinstance(link, cls)
        # Setup either occupies the link or is a delay before it, and no transfer is shorter than that delay.
        shortest_s = float(np.quantile((best.left - best.window.begin)[best.span.scored], 0.02))
        for form in link.queued_forms(best, [None, *rows.roles]):
            yield form
            if link.sharing == "none" and link.fixed_s > 0.1 * shortest_s > 0:
                yield replace(form, delay_s=min(link.fixed_s, 0.9 * shortest_s))
        if link.sharing != "none":
            yield replace(link, delay_s=_delay_s(best, link, shortest_s))
        if (rows.uncached != rows.size).any():
            yield replace(link, uncached=not link.uncached)
        yield replace(link, slow=slow_workers(best, link.moved(rows)))
        yield replace(link, block=None)
        if link.block is None and not best.loose:
            yield from (replace(link, block=block) for block in best_blocks(best, link.moved(rows)))

    @property
    def cause(self) -> str | None:
        return {"none": None, "shared": "shared_link"}.get(self.sharing, "serial_link")

    @property
    def searched(self) -> float:
        blocks = 0 if self.block is None else 0.7 if np.log2(self.block) % 1 == 0 else 2.3
        return super().searched + blocks + 0.5 * self.uncached + (self.slow is not None)

    @property
    def form(self) -> str:
        forms = {
            f"a link per {self.per}": self.per,
            f"a slow {self.slow.role if self.slow else ''}": self.slow,
            f"blocks of {self.block or 0:,.0f}": self.block,
            "uncached tokens": self.uncached,
        }
        return ", ".join(words for words, applies in forms.items() if applies)

    @property
    def hides_setup(self) -> bool:
        return self.one_size and not self.uncached

    def revised(self, whole: Reading) -> Self | None:
        """In a large fleet, a sample holds too few of each worker's transfers."""
        slow = slow_workers(whole, self.moved(whole.span.rows))
        return replace(self, slow=slow) if slow and slow != self.slow else None

    def moved(self, rows: Run) -> Array:
        size = rows.uncached if self.uncached else rows.size
        return np.ceil(size / self.block) * self.block if self.block else size

    def design(self, rows: Run) -> Array:
        design = np.ones((len(rows), 2))
        design[:, 0] = not self.hides_setup
        design[:, 1] = self.moved(rows) * (self.slow.of(rows) if self.slow else 1)
        return design

    def changed(self, levers: Levers) -> Self:
        cost = (self.cost[0], self.cost[1] / levers.link_speed)
        slow = None if levers.mend_slow_worker else self.slow
        return replace(self, cost=cost, uncached=self.uncached or levers.skip_cached, slow=slow)

    def numbers(self, run: Run) -> dict[str, Any]:
        names = [run.names[self.slow.role][worker] for worker in self.slow.workers] if self.slow else []
        slow = dict(zip(names, self.slow.factors if self.slow else (), strict=True))
        return super().numbers(run) | {"slow": slow, "slow_workers": len(slow)}

    def finding(self, run: Run) -> str:
        link = f"one link per {self.per}" if self.per else "one link"
        if self.sharing == "shared":
            return f"Transfers in flight split {link} between them."
        return "" if self.sharing == "none" else f"Each transfer waits until those ahead of it on {link} have finished."

    def caveats(self, run: Run) -> list[str]:
        if self.cause == "serial_link" and self.per == DECODE_WORKER:
            return ["While such a link is busy, a wait for decode memory ahead of it does not show."]
        return (
            ["With no workers to tell apart, several links may pass for one."] if self.cause and not run.roles else []
        )

    def marks(self, run: Run) -> dict[str, str]:
        found = {"blocks": f"Cost rises in steps of {self.block:,.0f} {run.unit.name}."} if self.block else {}
        if slow := self.slow:
            others = f", and is one of {len(slow.workers)} slow ones" if slow.workers[1:] else ""
            found["slow_worker"] = f"The {slow.role} {slow.name(run)} costs {times(slow.factors[0])} the usual{others}."
        return found


@dataclass(frozen=True)
class Turn(Stage):
    """A serial link as an engine that stamps the copy shows it: the queue lies before `t_copy_start`."""

    part = "link_wait"
    cause = "serial_link"
    per: str | None = None

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        """Only where the link was copying for most of the time that requests spent behind each other."""
        span = best.span
        copied = np.fmax(span.rows.copy_end, span.end)
        for per in [None, *span.rows.roles] if span.closes == "copy_start" else ():
            lane = span.rows.lanes(per)
            asked_for_s = queues.fair_share(span.start, copied, lane)[0]
            queued = cls(per).closed(span, span.start)[1] > span.start
            if queued.any() and queues.fair_share(span.end, copied, lane)[0].sum() > 0.4 * asked_for_s.sum():
                yield cls(per)

    @property
    def searched(self) -> float:
        return 1 + 0.5 * (self.per is not None)

    def closed(self, span: Span, ready: Array) -> tuple[Array, Array]:
        copied = np.fmax(span.rows.copy_end, span.end)
        return np.full(len(ready), -np.inf), queues.turn_starts(span.end, copied, span.rows.lanes(self.per))

    def play(self, world: World, onward: Enter) -> Enter:
        pool = Pool(world, Link.own_part, world.rows.lanes(self.per).tolist(), np.ones(len(world.rows)), 1, onward)
        world.listeners[Link.own_part].append(pool.release)
        return pool.enter

    def finding(self, run: Run) -> str:
        return Link(sharing="serial", per=self.per).finding(run)

    def caveats(self, run: Run) -> list[str]:
        return Link(sharing="serial", per=self.per).caveats(run)


def _delay_s(best: Reading, link: Link, shortest_s: float) -> float:
    """The delay that leaves the time on the link most nearly proportional to size."""

    def misfit(delay_s: float) -> float:
        alone = replace(link, delay_s=delay_s).alone(best.span, best.window.begin, best.left)
        rate = np.log(np.maximum(alone.own_s, 1e-9) / np.maximum(alone.design[:, 1], 1))[best.seen]
        return float(np.log1p(((rate - np.median(rate)) / 0.1) ** 2).mean())

    grid = np.linspace(0, shortest_s, 9)
    if not best.seen.any() or shortest_s <= 0:
        return 0.0
    for _ in range(2):
        at, step = min(grid, key=misfit), grid[1] - grid[0]
        grid = np.linspace(max(at - step * 0.75, 0), at + step * 0.75, 7)
    return float(min(grid, key=misfit))
