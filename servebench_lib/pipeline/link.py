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
from .block_sizes import best_blocks, rounded_up
from .causes import HIDDEN_MEMORY_WAIT
from .costs import Regression
from .regression import Fit
from .run import DECODE_WORKER, Interval, Run
from .stage import Server, Service, Stage
from .thresholds import MIN_REQUESTS, POOR_SCATTER, SLOW_WORKER

_QUADRATIC_SHARE = 0.15  # of the transfers' time, from which recomputing is worth testing
_FOLLOWS_SIZE = 0.7  # the least rank correlation of service time with size on a real link
_FALSE_SLOW_WORKER = 0.005  # the chance that any worker of a fleet is called slow by mistake
_BUSY_LINK = 0.4  # the least share of the time with requests in the interval for which the link was transferring


class SlowWorkers(NamedTuple):
    """Workers of one role, the slowest first, and the `factors` that multiply their cost per token."""

    role: str
    workers: tuple[int, ...]
    factors: tuple[float, ...]

    def of(self, rows: Run) -> Array:
        """Return the factor of each request's worker."""
        factors = np.ones(len(rows.names[self.role]))
        factors[list(self.workers)] = self.factors
        chosen: Array = factors[rows.workers[self.role]]
        return chosen

    def name(self, rows: Run) -> str:
        """Return the name of the slowest worker."""
        return rows.names[self.role][self.workers[0]]


@dataclass(frozen=True)
class Transfer(Server):
    """The KV transfer, which costs a setup and a time per token."""

    uncached: bool = False  # cached prefixes do not travel
    block: float | None = None
    slow: SlowWorkers | None = None
    computes: bool = False  # its cost has attention's term, so the time is the decode worker's and not a link's

    @property
    def part(self) -> str:
        return "worker_wait" if self.computes else "link_wait"

    @property
    def cause(self) -> str | None:
        if self.computes:
            return "recompute"
        return {"none": None, "processor sharing": "shared_link"}.get(self.sharing, "serial_link")

    @property
    def parameters(self) -> float:
        count = super().parameters + 0.5 * self.uncached + (self.slow is not None) + 3 * self.computes
        if self.block:
            count += 0.7 if np.log2(self.block) % 1 == 0 else 2.3  # there are few powers of two to choose from
        return count

    @property
    def form(self) -> str:
        forms = [
            self.per and f"a link per {self.per}",
            self.slow and f"a slow {self.slow.role}",
            self.block and f"blocks of {self.block:,.0f}",
            self.uncached and "uncached tokens",
            self.computes and "quadratic in length",
        ]
        return ", ".join(str(words) for words in forms if words)

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Yield the forms that differ from the best fit's link in one respect."""
        link = best.model.server
        assert isinstance(link, cls)
        rows = best.interval.rows
        # Setup either occupies the link or is a delay before it, and no transfer is shorter than that delay.
        shortest_s = float(np.quantile((best.left - best.bounds.begin)[best.interval.scored], 0.02))
        for form in link.queued_forms(best.interval, [None, *rows.roles], censored=best.censored):
            yield form
            if link.sharing == "none" and link.fixed_s > 0.1 * shortest_s > 0:
                yield replace(form, delay_s=min(link.fixed_s, 0.9 * shortest_s))
        if link.sharing != "none":
            yield replace(link, delay_s=_best_delay_s(best, link, shortest_s))
        if (rows.uncached != rows.size).any():
            yield replace(link, uncached=not link.uncached)
        yield replace(link, slow=link.slow_workers(best))
        yield replace(link, block=None)
        if link.computes or _curves_up(best, link):
            yield replace(link, computes=not link.computes)
        if link.block is None and not best.poor:
            yield from (replace(link, block=block) for block in best_blocks(best, link.moved(rows)))

    def slow_workers(self, fit: Fit) -> SlowWorkers | None:
        """Return the workers whose transfers steadily cost more per token, in the role that shows it most clearly."""
        rows = fit.interval.rows
        moved = self.moved(rows)
        observed = fit.observed & (moved > 0)
        if not rows.roles or not observed.any():
            return None
        service_s = fit.service.seconds[observed]
        # A fit that a slow worker has bent can take too much for setup.
        setup_s = min(self.cost[0], float(np.quantile(service_s, 0.05)) / 2)
        log_cost = pd.Series(np.log(np.maximum(service_s - setup_s, 1e-9) / moved[observed]))
        found = []
        for role in rows.roles:
            slow = _clearly_slower(log_cost, rows.workers[role][observed])
            if len(slow):
                evidence = float(slow["excess"] ** 2 @ slow["size"]) / (1 + 0.05 * len(slow))
                factors = np.exp(slow["excess"]).round(2)
                found.append((evidence, SlowWorkers(role, tuple(slow.index.tolist()), tuple(factors.tolist()))))
        return max(found)[1] if found else None

    def is_credible(self, interval: Interval, service: Service, observed: Array) -> bool:
        """Return whether service times follow size. Ends come evenly behind any bottleneck, which passes for a link."""
        size = self.moved(interval.rows)[observed]
        if self.sharing == "fcfs" or interval.rows.named(DECODE_WORKER) or alike(size):
            return True
        return rank_correlation(size, service.seconds[observed]) > _FOLLOWS_SIZE

    def moved(self, rows: Run) -> Array:
        """Return the size that each transfer moves."""
        size = rows.uncached if self.uncached else rows.size
        return rounded_up(size, self.block) if self.block else size

    def slow_share(self, rows: Run) -> Array:
        """Return the share of each transfer's cost that it would not pay on an ordinary worker."""
        cost_s = self.costs(rows)
        share: Array = (cost_s - replace(self, slow=None).costs(rows)) / (self.delay_s + cost_s + 1e-12)
        return share

    def design(self, rows: Run) -> Array:
        tokens = self.moved(rows)
        if self.slow:
            tokens = tokens * self.slow.of(rows)
        terms = [np.ones(len(rows)), tokens]
        if self.computes:
            terms.append(rows.size * tokens)
        return np.column_stack(terms)

    def numbers(self, run: Run) -> dict[str, Any]:
        slow = {}
        if self.slow:
            names = [run.names[self.slow.role][worker] for worker in self.slow.workers]
            slow = dict(zip(names, self.slow.factors, strict=True))
        return super().numbers(run) | {"uncached": self.uncached, "block": self.block, "slow": slow}

    def mechanism(self, run: Run) -> str:
        if self.sharing == "none":
            return "the prompt is recomputed" if self.computes else ""
        if self.computes:
            return "the prompt is recomputed, and requests queue for that"
        link = f"one link per {self.per}" if self.per else "one link"
        if self.sharing == "processor sharing":
            return f"concurrent transfers share {link}"
        return f"transfers queue for {link}"

    def caveats(self, run: Run) -> dict[str, str]:
        if self.cause == "serial_link" and self.per == DECODE_WORKER:
            return {"hidden_memory_wait": HIDDEN_MEMORY_WAIT}
        if self.cause and not self.computes and not run.roles:
            return {"unnamed_links": "Without worker names, several links may appear as one."}
        return {}

    def marks(self, run: Run) -> dict[str, str]:
        found = {}
        if self.block:
            found["blocks"] = f"cost rises in blocks of {self.block:,.0f} {run.unit.name}"
        if self.slow:
            found["slow_worker"] = f"{self.slow.role} {self.slow.name(run)} takes {times(self.slow.factors[0])} as long"
            if len(self.slow.workers) > 1:
                found["slow_worker"] += f" (one of {len(self.slow.workers)} slow workers)"
        return found


def _clearly_slower(log_cost: "pd.Series[float]", worker: Array) -> pd.DataFrame:
    """Return the workers whose median `excess` over the typical one's is beyond chance, the slowest first."""
    from scipy import special

    by_worker = log_cost.groupby(worker)
    deviation = 1.48 * (log_cost - by_worker.transform("median")).abs()
    workers = by_worker.agg(["median", "size"]).assign(scatter=deviation.groupby(worker).median())
    workers = workers[workers["size"] >= 3]
    excess = workers["median"] - workers["median"].quantile(0.5, interpolation="lower")
    error = 1.25 * np.maximum(workers["scatter"], deviation.median()) / np.sqrt(workers["size"])  # of a median
    critical = -special.ndtri(_FALSE_SLOW_WORKER / max(len(workers), 1))
    slow = (excess > critical * error) & (excess > math.log(SLOW_WORKER)) & (workers["scatter"] < POOR_SCATTER)
    table: pd.DataFrame = workers.assign(excess=excess)[slow]
    return table.sort_values("excess", ascending=False)


def _best_delay_s(best: Fit, link: Transfer, shortest_s: float) -> float:
    """Return the delay that leaves the time on the link most nearly proportional to size."""
    if not best.observed.any() or shortest_s <= 0:
        return 0.0

    def misfit(delay_s: float) -> float:
        service = replace(link, delay_s=delay_s).service(best.interval, best.bounds.begin, best.left)
        log_cost = np.log(np.maximum(service.seconds, 1e-9) / np.maximum(service.design[:, 1], 1))[best.observed]
        return float(np.log1p(((log_cost - np.median(log_cost)) / 0.1) ** 2).mean())

    grid = np.linspace(0, shortest_s, 9)
    for _ in range(2):
        centre = min(grid, key=misfit)
        reach = 0.75 * (grid[1] - grid[0])
        grid = np.linspace(max(centre - reach, 0), centre + reach, 7)
    return float(min(grid, key=misfit))


def _curves_up(best: Fit, link: Transfer) -> bool:
    """Return whether a fair share of the transfers' own time goes with the square of their length."""
    rows = best.observed & ~best.late & (best.service.seconds > 0)
    size = link.moved(best.interval.rows)[rows]
    if best.poor or best.interval.known_as or len(size) < MIN_REQUESTS or alike(size):
        return False
    service_s = best.service.seconds[rows]
    design = np.column_stack([np.ones(len(size)), size, size**2])
    cost = Regression.vague(design, service_s, best.predicted[rows] ** -2).solve()
    return bool(cost[2] * design[:, 2].sum() > _QUADRATIC_SHARE * service_s.sum())


@dataclass(frozen=True)
class LinkQueue(Stage):
    """A serial link as an engine that logs the transfer's start shows it: the queue lies before `t_copy_start`."""

    part = "link_wait"
    cause = "serial_link"
    per: str | None = None

    @property
    def parameters(self) -> float:
        return 1 + 0.5 * (self.per is not None)

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Yield each link that was transferring for much of the time that requests spent behind each other."""
        interval = best.interval
        if interval.closes != "copy_start":
            return
        copied = np.fmax(interval.rows.copy_end, interval.end)
        for per in [None, *interval.rows.roles]:
            worker = interval.rows.workers_of(per)
            wanted_s, _ = queues.fair_share(interval.start, copied, worker)
            busy_s, _ = queues.fair_share(interval.end, copied, worker)
            _, turn = cls(per).blocked(interval, interval.start)
            if (turn > interval.start).any() and busy_s.sum() > _BUSY_LINK * wanted_s.sum():
                yield cls(per)

    def blocked(self, interval: Interval, ready: Array) -> tuple[Array, Array]:
        copied = np.fmax(interval.rows.copy_end, interval.end)
        turn = queues.turn_starts(interval.end, copied, interval.rows.workers_of(self.per))
        return np.full(len(ready), -np.inf), turn

    def numbers(self, run: Run) -> dict[str, Any]:
        return {"discipline": "fcfs", "per": self.per}

    def mechanism(self, run: Run) -> str:
        return Transfer(sharing="fcfs", per=self.per).mechanism(run)

    def caveats(self, run: Run) -> dict[str, str]:
        return Transfer(sharing="fcfs", per=self.per).caveats(run)


@dataclass(frozen=True)
class Handover(Server):
    """The small fixed cost in an interval before or after a timed transfer."""

    part = "worker_wait"
    cause = None

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        return iter(())

    def design(self, rows: Run) -> Array:
        return np.ones((len(rows), 1))

    def mechanism(self, run: Run) -> str:
        return f"the handover takes about {seconds(self.fixed_s)}"
