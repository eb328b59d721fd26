"""What a stage is: one way in which requests are delayed, which can be undone from their timestamps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from ..core.stats import Array
from . import queues
from .run import Interval, Run


@dataclass(frozen=True)
class Stage(ABC):
    """One way in which requests are delayed. It overrides one of `blocked`, `lag` and `explained_s`."""

    last_resort: ClassVar[bool] = False  # it is offered only what no other stage explains
    is_cost: ClassVar[bool] = False  # its time is the request's own, not a wait for others
    after_copy: bool = field(default=False, kw_only=True)  # it follows the transfer, within the same interval

    @property
    @abstractmethod
    def part(self) -> str:
        """The part of the budget that its waits go to."""

    @property
    @abstractmethod
    def cause(self) -> str | None:
        """The name that a diagnosis gives its waits."""

    @property
    def parameters(self) -> float:
        """The number of free parameters, for which the score has a penalty."""
        return 1

    def prior(self, interval: Interval) -> float:
        """Return how much worse per request it may score than a model without it, and still be kept."""
        return 0.0

    @property
    def form(self) -> str:
        """A few words that tell this form from the others, for a table."""
        return ""

    @property
    def family(self) -> Hashable:
        """A key shared by the forms that are refuted together."""
        return self.cause

    @property
    def open_ended(self) -> bool:
        """Whether it can claim any late request that happens to end at a release, however long it took."""
        return False

    def could_hold_up(self, interval: Interval) -> float:
        """Return the most requests that can have waited at it, by what the timestamps show directly."""
        return np.inf

    def blocked(self, interval: Interval, ready: Array) -> tuple[Array, Array] | None:
        """Return from when and until when it blocks each request that is `ready` at these times."""
        return None

    def lag(self, interval: Interval) -> Array | float:
        """Return the upper end of each request's wait, which is uniformly distributed from zero."""
        return 0.0

    def explained_s(self, interval: Interval, unexplained: Array) -> Array | float:
        """Return the `unexplained` seconds that a last resort accounts for."""
        return 0.0

    def numbers(self, run: Run) -> dict[str, Any]:
        """Return what was fitted, under the keys that `--json` documents."""
        return {}

    @abstractmethod
    def mechanism(self, run: Run) -> str:
        """Return what happens here, as a phrase for a table."""

    def caveats(self, run: Run) -> dict[str, str]:
        """Return what the fit of this stage cannot rule out, by code."""
        return {}

    def marks(self, run: Run) -> dict[str, str]:
        """Return the mechanisms that matter even if requests hardly wait here, by cause."""
        return {}


class Service(NamedTuple):
    """The service times that remain when a server's queue is undone."""

    seconds: Array  # what each request would have needed with the server to itself
    design: Array  # the terms of the cost that this should equal
    slowdown: Array | float = 1.0  # seconds on the clock for one more of its own
    choices: Array | float = 1.0  # how many requests the server could have picked instead
    blurred_s: Array | float = 0.0  # waiting that is as uncertain, second for second, as its own cost


@dataclass(frozen=True)
class Server(Stage):
    """The stage at which a request pays a cost of its own. Each interval has exactly one."""

    sharing: Literal["none", "processor sharing", "fcfs", "random order"] = "none"
    per: str | None = None  # the role whose workers each have a queue
    servers: int = 1  # on each serial queue
    delay_s: float = 0.0  # setup that does not occupy the server
    cost: tuple[float, ...] = field(default=(), compare=False)  # seconds for each term of `design`

    @abstractmethod
    def design(self, rows: Run) -> Array:
        """Return a row for each request and a column for each term of its cost. The first term is the fixed one."""

    @property
    def parameters(self) -> float:
        return (self.sharing != "none") + 0.5 * (self.per is not None) + (self.servers > 1)

    @property
    def fixed_s(self) -> float:
        return self.delay_s + self.cost[0]

    def costs(self, rows: Run) -> Array:
        """Return the time for which each request occupies the server."""
        costs: Array = self.design(rows) @ self.cost
        return costs

    def numbers(self, run: Run) -> dict[str, Any]:
        return {
            "discipline": self.sharing,
            "per": self.per,
            "servers": self.servers,
            "delay_s": self.delay_s,
            "cost": self.cost,
        }

    def unqueued(self) -> Self:
        """Return this server with no queue."""
        return replace(self, sharing="none", per=None, servers=1, delay_s=0.0)

    def is_credible(self, interval: Interval, service: Service, observed: Array) -> bool:
        """Return whether the service times that its queue leaves are plausible for this kind of work."""
        return True

    def queued_forms(self, interval: Interval, roles: list[str | None], *, censored: Array) -> Iterator[Self]:
        """Yield this server with each queueing discipline, for each role on whose workers requests met at all."""
        if not interval.timed:
            return
        for per in roles:
            _, concurrency = queues.fair_share(interval.start, interval.end, interval.rows.workers_of(per))
            low, high, most = np.quantile(concurrency[interval.scored], [0.1, 0.9, 1])
            if most == 1:
                continue
            yield replace(self, sharing="fcfs", per=per, servers=1)
            if not censored.any():
                yield replace(self, sharing="random order", per=per, servers=1)
            # At a steady concurrency, sharing cannot be told from a larger cost.
            if high >= 2 * low or low < 4:
                yield replace(self, sharing="processor sharing", per=per, servers=1)

    def service(self, interval: Interval, begin: Array, end: Array) -> Service:
        """Return the service times of requests that reached the server at `begin` and left it at `end`."""
        design = self.design(interval.rows)
        worker = interval.rows.workers_of(self.per)
        begin = begin + self.delay_s
        if self.sharing == "none":
            return Service(end - begin, design)
        if self.sharing == "fcfs":
            turn = queues.turn_starts(begin, end, worker, self.servers)
            return Service(end - np.maximum(begin, turn), design)
        service_s, concurrency = queues.fair_share(np.minimum(begin, end), end, worker)
        if self.sharing == "processor sharing":
            return Service(service_s + np.minimum(end - begin, 0), design, slowdown=concurrency)
        turn = queues.turn_starts(end, end, worker)  # in random order, only the ends show who went first
        return Service(end - np.maximum(begin, turn), design, choices=concurrency)
