"""The KV-transfer link: what a transfer costs, and how transfers get in each other's way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..core.stats import Array, alike, rank_correlation
from ..core.words import seconds, times
from . import queues
from .causes import HIDDEN_MEMORY_WAIT
from .costs import Regression
from .regression import Fit
from .run import DECODE_WORKER, Interval, Run
from .stage import Server, Service, Stage
from .thresholds import MIN_REQUESTS, POOR_SCATTER, SLOW_WORKER

_QUADRATIC_SHARE, _FOLLOWS_SIZE = 0.15, 0.7
_ROUND_SIZES = np.unique(
    np.r_[
        np.outer([1, 1.5], 2.0 ** np.arange(4, 40)).ravel(),
        np.outer([1, 2, 2.5, 3, 4, 5, 6, 8], 10.0 ** np.arange(2, 11)).ravel(),
    ]
)


class SlowWorkers(NamedTuple):
    """The slowest comes first. `factors` multiply the cost per token."""

    role: str
    workers: tuple[int, ...]
    factors: tuple[float, ...]

    def of(self, rows: Run) -> Array:
        factors = np.ones(len(rows.names[self.role]))
        factors[list(self.workers)] = self.factors
        chosen: Array = factors[rows.workers[self.role]]
        return chosen

    def name(self, rows: Run) -> str:
        return rows.names[self.role][self.workers[0]]


def slow_workers(fit: Fit, moved: Array) -> SlowWorkers | None:
    """Workers whose transfers steadily cost more per token than the others', beyond what a fleet's size explains."""
    from scipy import special

    rows, observed = fit.interval.rows, fit.observed & (moved > 0)
    if not rows.roles or not observed.any():
        return None
    # A fit that a slow worker has bent can take too much for setup.
    fixed_s = min(fit.model.server.cost[0], float(np.quantile(fit.service.seconds[observed], 0.05)) / 2)
    rate = pd.Series(np.log(np.maximum(fit.service.seconds - fixed_s, 1e-9)[observed] / moved[observed]))
    found = []
    for role in rows.roles:
        worker = rows.workers[role][observed]
        groups = rate.groupby(worker).agg(["median", "size"])
        deviation = 1.48 * (rate - groups["median"].reindex(worker).to_numpy()).abs()
        groups = groups.assign(scatter=deviation.groupby(worker).median()).query("size >= 3")
        excess = groups["median"] - groups["median"].quantile(0.5, interpolation="lower")
        error = 1.25 * np.maximum(groups["scatter"], deviation.median()) / np.sqrt(groups["size"])
        clear = excess > -special.ndtri(0.005 / max(len(groups), 1)) * error
        slow = excess[clear & (excess > math.log(SLOW_WORKER)) & (groups["scatter"] < POOR_SCATTER)]
        if len(slow):
            slow = slow.sort_values(ascending=False)
            factors = tuple(np.exp(slow).round(2).tolist())
            gain = float((slow**2 * groups["size"]).sum()) / (1 + 0.05 * len(slow))
            found.append((gain, SlowWorkers(role, tuple(slow.index.tolist()), factors)))
    return max(found)[1] if found else None


def best_blocks(fit: Fit, moved: Array) -> list[float]:
    """The power of two, the round block size and the size of any kind whose steps best match the residuals."""
    sizes = _testable(fit, moved)
    if not len(sizes):
        return []
    top = moved[fit.observed].max()
    counts = np.arange(top / np.ptp(moved[fit.observed]), 64, 1 / 8)  # of blocks in the largest transfer
    for width in (1 / 8, 1 / 64):
        counts = counts[_misfits(fit, moved, top / counts).argmin()] + np.linspace(-width, width, 17)
    ranked = sizes[_misfits(fit, moved, sizes).argsort(kind="stable")]
    return [
        *ranked[np.log2(ranked) % 1 == 0][:1].tolist(),
        float(ranked[0]),
        max(float(np.round(top / counts[8])), 1.0),
    ]


def no_steps_from(fit: Fit, moved: Array) -> float | None:
    """The block size from which steps are ruled out, if any is."""
    sizes = _testable(fit, moved)
    if not len(sizes):
        return None
    misfits = _misfits(fit, moved, np.r_[sizes, 1]) + 1e-12
    rejected = fit.observed.sum() / 2 * np.log(misfits[:-1] / misfits[-1]) > 3
    above = sizes[np.logical_and.accumulate(rejected[::-1])[::-1]]
    return float(above[0]) if len(above) and above[0] < np.ptp(moved[fit.observed]) / 2 else None


def _testable(fit: Fit, moved: Array) -> Array:
    sizes = moved[fit.observed]
    if not len(sizes) or np.ptp(sizes) <= sizes.max() / 20:
        return np.empty(0)
    testable: Array = _ROUND_SIZES[(sizes.max() / 512 < _ROUND_SIZES) & (np.ptp(sizes) > _ROUND_SIZES)]
    return testable


def _misfits(fit: Fit, moved: Array, blocks: Array) -> Array:
    """For each block size, the variance of the residuals once its padding is allowed for."""
    rows = np.flatnonzero(fit.observed)[:1000]
    server, residual = fit.model.server, np.log(fit.ratio[rows])
    per_token = (fit.predicted - server.cost[0]) / (fit.predicted + server.delay_s) / np.maximum(moved, 1)
    padding = np.ceil(moved[rows] / blocks[:, None]) * blocks[:, None] - moved[rows]
    padding -= padding.mean(axis=1, keepdims=True)
    limit = 3 * fit.scatter + 1e-3
    misfits: Array = np.clip(residual - per_token[rows] * padding, -limit, limit).var(axis=1)
    return misfits


@dataclass(frozen=True)
class Transfer(Server):
    uncached: bool = False  # cached prefixes do not travel
    block: float | None = None
    slow: SlowWorkers | None = None
    computes: bool = False  # its cost has attention's term, so the time is the decode worker's and not a link's

    @property
    def part(self) -> str:
        return "worker_wait" if self.computes else "link_wait"

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        link, rows = best.model.server, best.interval.rows
        assert isinstance(link, cls)
        # Setup either occupies the link or is a delay before it, and no transfer is shorter than that delay.
        shortest_s = float(np.quantile((best.left - best.bounds.begin)[best.interval.scored], 0.02))
        for form in link.queued_forms(best.interval, [None, *rows.roles], censored=best.censored):
            yield form
            if link.sharing == "none" and link.fixed_s > 0.1 * shortest_s > 0:
                yield replace(form, delay_s=min(link.fixed_s, 0.9 * shortest_s))
        if link.sharing != "none":
            yield replace(link, delay_s=_delay_s(best, link, shortest_s))
        if (rows.uncached != rows.size).any():
            yield replace(link, uncached=not link.uncached)
        yield replace(link, slow=slow_workers(best, link.moved(rows)))
        yield replace(link, block=None)
        if link.computes or _curves_up(best, link):
            yield replace(link, computes=not link.computes)
        if link.block is None and not best.poor:
            yield from (replace(link, block=block) for block in best_blocks(best, link.moved(rows)))

    @property
    def cause(self) -> str | None:
        if self.computes:
            return "recompute"
        return {"none": None, "processor sharing": "shared_link"}.get(self.sharing, "serial_link")

    @property
    def parameters(self) -> float:
        blocks = 0 if self.block is None else 0.7 if np.log2(self.block) % 1 == 0 else 2.3
        return super().parameters + blocks + 0.5 * self.uncached + (self.slow is not None) + 3 * self.computes

    @property
    def form(self) -> str:
        forms = {
            f"a link per {self.per}": self.per,
            f"a slow {self.slow.role if self.slow else ''}": self.slow,
            f"blocks of {self.block or 0:,.0f}": self.block,
            "uncached tokens": self.uncached,
            "quadratic in length": self.computes,
        }
        return ", ".join(words for words, applies in forms.items() if applies)

    def revised(self, whole: Fit) -> Self | None:
        """In a large fleet, a sample holds too few of each worker's transfers."""
        slow = slow_workers(whole, self.moved(whole.interval.rows))
        return replace(self, slow=slow) if slow and slow != self.slow else None

    def is_credible(self, interval: Interval, service: Service, observed: Array) -> bool:
        """Behind any bottleneck ends come evenly, which passes for one link. Only a real one makes them follow size."""
        size = self.moved(interval.rows)[observed]
        if self.sharing == "fcfs" or interval.rows.named(DECODE_WORKER) or alike(size):
            return True
        return rank_correlation(size, service.seconds[observed]) > _FOLLOWS_SIZE

    def moved(self, rows: Run) -> Array:
        size = rows.uncached if self.uncached else rows.size
        return np.ceil(size / self.block) * self.block if self.block else size

    def slow_share(self, rows: Run) -> Array:
        """Of each transfer's cost, what it would not pay on an ordinary worker."""
        cost_s = self.costs(rows)
        share: Array = (cost_s - replace(self, slow=None).costs(rows)) / (self.delay_s + cost_s + 1e-12)
        return share

    def design(self, rows: Run) -> Array:
        design = np.ones((len(rows), 2))
        design[:, 1] = self.moved(rows) * (self.slow.of(rows) if self.slow else 1)
        return np.column_stack([design, rows.size * design[:, 1]]) if self.computes else design

    def numbers(self, run: Run) -> dict[str, Any]:
        names = [run.names[self.slow.role][worker] for worker in self.slow.workers] if self.slow else []
        slow = dict(zip(names, self.slow.factors if self.slow else (), strict=True))
        return super().numbers(run) | {"uncached": self.uncached, "block": self.block, "slow": slow}

    def mechanism(self, run: Run) -> str:
        if self.computes:
            return "the prompt is recomputed" + ", and requests queue for that" * (self.sharing != "none")
        link = f"one link per {self.per}" if self.per else "one link"
        if self.sharing == "processor sharing":
            return f"concurrent transfers share {link}"
        return "" if self.sharing == "none" else f"transfers queue for {link}"

    def caveats(self, run: Run) -> dict[str, str]:
        if self.cause == "serial_link" and self.per == DECODE_WORKER:
            return {"hidden_memory_wait": HIDDEN_MEMORY_WAIT}
        if self.cause and not self.computes and not run.roles:
            return {"unnamed_links": "Without worker names, several links may appear as one."}
        return {}

    def marks(self, run: Run) -> dict[str, str]:
        found = {"blocks": f"cost rises in blocks of {self.block:,.0f} {run.unit.name}"} if self.block else {}
        if slow := self.slow:
            others = f" (one of {len(slow.workers)} slow workers)" if slow.workers[1:] else ""
            found["slow_worker"] = f"{slow.role} {slow.name(run)} takes {times(slow.factors[0])} as long{others}"
        return found


@dataclass(frozen=True)
class LinkQueue(Stage):
    """A serial link as an engine that logs the transfer's start shows it: the queue lies before `t_copy_start`."""

    part = "link_wait"
    cause = "serial_link"
    per: str | None = None

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Only where the link was copying for most of the time that requests spent behind each other."""
        interval = best.interval
        copied = np.fmax(interval.rows.copy_end, interval.end)
        for per in [None, *interval.rows.roles] if interval.closes == "copy_start" else ():
            worker = interval.rows.workers_of(per)
            asked_for_s = queues.fair_share(interval.start, copied, worker)[0]
            queued = cls(per).blocked(interval, interval.start)[1] > interval.start
            if queued.any() and queues.fair_share(interval.end, copied, worker)[0].sum() > 0.4 * asked_for_s.sum():
                yield cls(per)

    @property
    def parameters(self) -> float:
        return 1 + 0.5 * (self.per is not None)

    def blocked(self, interval: Interval, ready: Array) -> tuple[Array, Array]:
        copied = np.fmax(interval.rows.copy_end, interval.end)
        return np.full(len(ready), -np.inf), queues.turn_starts(
            interval.end, copied, interval.rows.workers_of(self.per)
        )

    def numbers(self, run: Run) -> dict[str, Any]:
        return {"discipline": "fcfs", "per": self.per}

    def mechanism(self, run: Run) -> str:
        return Transfer(sharing="fcfs", per=self.per).mechanism(run)

    def caveats(self, run: Run) -> dict[str, str]:
        return Transfer(sharing="fcfs", per=self.per).caveats(run)


def _delay_s(best: Fit, link: Transfer, shortest_s: float) -> float:
    """The delay that leaves the time on the link most nearly proportional to size."""

    def misfit(delay_s: float) -> float:
        service = replace(link, delay_s=delay_s).service(best.interval, best.bounds.begin, best.left)
        rate = np.log(np.maximum(service.seconds, 1e-9) / np.maximum(service.design[:, 1], 1))[best.observed]
        return float(np.log1p(((rate - np.median(rate)) / 0.1) ** 2).mean())

    grid = np.linspace(0, shortest_s, 9)
    if not best.observed.any() or shortest_s <= 0:
        return 0.0
    for _ in range(2):
        at, step = min(grid, key=misfit), grid[1] - grid[0]
        grid = np.linspace(max(at - step * 0.75, 0), at + step * 0.75, 7)
    return float(min(grid, key=misfit))


def _curves_up(best: Fit, link: Transfer) -> bool:
    """Whether a fair share of the transfers' own time goes with the square of their length."""
    size = link.moved(best.interval.rows)[rows := best.observed & ~best.late & (best.service.seconds > 0)]
    if best.poor or best.interval.known_as or len(size) < MIN_REQUESTS or alike(size):
        return False
    time_s, design = best.service.seconds[rows], np.column_stack([np.ones(len(size)), size, size**2])
    cost = Regression.vague(design, time_s, best.predicted[rows] ** -2).solve()
    return bool(cost[2] * design[:, 2].sum() > _QUADRATIC_SHARE * time_s.sum())


@dataclass(frozen=True)
class Handover(Server):
    part = "worker_wait"
    cause = None

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        return iter(())

    def design(self, rows: Run) -> Array:
        return np.ones((len(rows), 1))

    def mechanism(self, run: Run) -> str:
        return f"the handover takes about {seconds(self.fixed_s)}"
