"""A role's workers: how the run's router chose among them, and how it would with more or fewer."""

import itertools
from dataclasses import replace
from typing import Literal, NamedTuple, Self

import numpy as np

from ...core.stats import Array
from ..clock import Enter, World
from ..run import DECODE_WORKER, PAIR, PREFILL_WORKER, UNNAMED, Run
from ..stage import Server

Router = Literal["soonest", "fewest", "lightest", "in turn", "at random"]
_IN_TURN = 0.85  # the share of choices that repeat the one a round before
_LEAST_CHOICES, _LEAST_HEED = 10, 0.3


class Fleet(NamedTuple):
    """`workers` are codes of `Run.workers[role]`, and there are none if the run names none.

    A router that goes by load picks the worker that is free soonest, has the fewest prompts, or has the lightest ones.
    """

    role: str
    workers: tuple[int, ...]
    router: Router = "soonest"
    heed: float = 1.0  # the share of requests for which the router goes by load, and not by chance or by their cache

    @classmethod
    def of(cls, role: str, rows: Run, start: Array, end: Array, everyone: Array) -> Self:
        """`rows` are in order of `start`. `everyone` has the codes that the whole run used."""
        workers = tuple(code for code in np.unique(everyone).tolist() if rows.names[role][code] != UNNAMED)
        named = np.isin(rows.workers[role], workers) & (end >= start)
        if len(workers) < 2:
            return cls(role, workers)
        chosen = np.searchsorted(workers, rows.workers[role][named])
        return cls(role, workers, *_router(chosen, start[named], end[named], rows.uncached[named], len(workers)))

    @property
    def load_aware(self) -> bool:
        return self.router in ("soonest", "fewest", "lightest")

    def resized(self, rows: Run, count: int | None, served: Array, rng: np.random.Generator) -> tuple[Self, Run]:
        """The `served` requests dealt to `count` workers. A random router moves as few of them as it can."""
        old, codes = len(self.workers), rows.workers[self.role].copy()
        count = count or old
        if not old or (count == old and np.isin(codes[served], self.workers).all()):
            return self, rows
        added = tuple(itertools.islice(itertools.count(len(rows.names[self.role])), max(count - old, 0)))
        workers = self.workers[:count] + added
        if self.router == "at random":
            codes = np.where(np.isin(codes, workers), codes, rng.choice(workers[:old], len(codes)))
            drawn = rng.choice(workers, len(codes))
            codes = np.where(np.isin(drawn, added), drawn, codes)
        else:
            codes[served] = np.resize(workers, served.sum())
        return self._replace(workers=workers), _with_workers(rows, self.role, codes)


class Routed(NamedTuple):
    """A server on each worker of a fleet, behind a router that looks at their load as each request comes."""

    server: Server
    fleet: Fleet

    def play(self, world: World, onward: Enter) -> Enter:
        need = self.server.costs(world.rows) * world.noise.get(self.server.own_part, 1.0)
        needs, workers, soonest = need.tolist(), [0] * len(need), self.fleet.router == "soonest"
        heeded = (world.rng.random(len(need)) < self.fleet.heed).tolist()
        by_chance = world.rng.choice(self.fleet.workers, len(need)).tolist()
        load = dict.fromkeys(self.fleet.workers, -np.inf if soonest else 0.0)  # when it is free, or what it has
        weights = world.rows.uncached.tolist() if self.fleet.router == "lightest" else [1] * len(need)

        def leave(index: int) -> None:
            if not soonest:
                load[workers[index]] -= weights[index]
            onward(index)

        queue = self.server.queue(world, workers, need, leave)

        def enter(index: int) -> None:
            worker = workers[index] = min(load, key=load.__getitem__) if heeded[index] else by_chance[index]
            before = load.pop(worker)  # it goes to the back, so ties take turns
            load[worker] = max(before, world.now) + needs[index] if soonest else before + weights[index]
            queue(index)

        return enter


def _router(chosen: Array, start: Array, end: Array, tokens: Array, count: int) -> tuple[Router, float]:
    """The router that makes the run's own choices, where the workers' loads differed."""
    if np.mean(chosen[count:] == chosen[:-count] if len(chosen) > count else 0) > _IN_TURN:
        return "in turn", 1.0
    backlog_s, requests, tokens_held = np.zeros((3, count, len(start)))
    for worker in range(count):
        own = chosen == worker
        backlog_s[worker] = np.r_[-np.inf, np.maximum.accumulate(np.where(own, end, -np.inf))[:-1]] - start
        order = np.flatnonzero(own)[end[own].argsort()]
        ended = end[order].searchsorted(start, "right")
        requests[worker] = own.cumsum() - own - ended
        tokens_held[worker] = np.r_[0, (tokens * own).cumsum()[:-1]] - np.r_[0, tokens[order].cumsum()][ended]
    heeds: dict[Router, float] = {"at random": _LEAST_HEED}
    loads: dict[Router, Array] = {"soonest": np.maximum(backlog_s, 0), "fewest": requests, "lightest": tokens_held}
    for router, load in loads.items():
        best = load == load.min(axis=0)
        mattered = ~best.all(axis=0)
        if mattered.sum() >= _LEAST_CHOICES:
            hits, by_chance = best[chosen, np.arange(len(chosen))][mattered].mean(), best[:, mattered].mean()
            beyond_chance = hits - by_chance > 3 * np.sqrt(by_chance * (1 - by_chance) / mattered.sum())
            heeds[router] = float(beyond_chance * (hits - by_chance) / (1 - by_chance))
    return max(heeds.items(), key=lambda item: item[1])


def _with_workers(rows: Run, role: str, codes: Array) -> Run:
    """Pairs of workers that the run had keep their codes."""

    def pairs(workers: dict[str, Array]) -> list[tuple[int, int]]:
        return list(zip(workers[PREFILL_WORKER].tolist(), workers[DECODE_WORKER].tolist(), strict=True))

    workers, known = rows.workers | {role: codes}, dict(zip(pairs(rows.workers), rows.workers[PAIR], strict=True))
    new = dict(zip(dict.fromkeys(pairs(workers)), itertools.count(len(rows.names[PAIR])), strict=False))
    workers[PAIR] = np.array([known.get(pair, new[pair]) for pair in pairs(workers)])
    names = {key: [*old, *["new"] * (workers[key].max() + 1 - len(old))] for key, old in rows.names.items()}
    return replace(rows, workers=workers, names=names)
