"""A pool's engines, and the router in front of them."""

from collections.abc import Callable
from dataclasses import replace

from .clock import Callback, Clock, Job
from .loop import Loop
from .prefix_cache import PrefixCache
from .scheduler import Scheduler
from .system import Engine, Pool

CacheOf = Callable[[Engine], PrefixCache | None]


class Workers:
    """Calls `on_first` and `on_done` as each of its schedulers does."""

    def __init__(self, pool: Pool, clock: Clock, on_first: Callback, on_done: Callback, cache_of: CacheOf) -> None:
        self._pool = pool
        self._clock = clock
        self._on_done = on_done
        leave = self._leave if (pool.count or 0) > 1 or pool.overlap else on_done
        self.engines: list[Scheduler] = []
        for number in range(pool.count or 0):
            if number == 0 or not pool.lockstep:
                loop = Loop(clock, async_scheduling=pool.engine.async_scheduling)
            engine = replace(pool.engine, cost=pool.engine.cost.scaled(pool.slowness.get(number, 1)))
            self.engines.append(Scheduler(engine, clock, loop, on_first, leave, cache_of(engine)))
        self._loads = dict.fromkeys(range(pool.count or 0), 0.0)  # the one that has waited longest comes first
        self._routed: dict[Job, tuple[int, float]] = {}
        self._homes: dict[int, int] = {}  # each session's worker
        self._overlapping_s: dict[Job, float] = {}

    def route(self, job: Job, worker: int) -> int:
        """Return the named worker, or else the router's choice, and count the request towards its load."""
        if len(self.engines) < 2:
            return max(worker, 0)
        worker = self._choose(job, worker)
        router = self._pool.load
        load = self._loads.pop(worker)
        if router == "seconds":  # its load is the time at which it will be free
            load = max(load, self._clock.now) + self.alone_s(job) * (1 - self._pool.overlap)
        elif router != "round robin":
            added = {"requests": 1, "tokens": job.uncomputed, "affinity": job.tokens}[router]
            self._routed[job] = worker, added
            load += added
        if router == "affinity":
            self._homes[job.session] = worker
        self._loads[worker] = load
        return worker

    def _choose(self, job: Job, named: int) -> int:
        worker = named if named >= 0 else self._homes.get(job.session)
        if worker is None:
            worker = min(self._loads, key=self._loads.__getitem__)
        ready_s = self._pool.ready_s
        if ready_s.get(worker, 0) <= self._clock.now:
            return worker
        ready = [each for each in self._loads if ready_s.get(each, 0) <= self._clock.now]
        return min(ready, key=self._loads.__getitem__, default=worker)

    def prefill(self, job: Job, worker: int) -> None:
        """Give a prompt to this worker. A pool without a count has one free for each."""
        if not self.engines:
            self._clock.after(self.alone_s(job), self._on_done, job)
            return
        overlap = self._pool.overlap
        if overlap:
            self._overlapping_s[job] = overlap * self.alone_s(job)
            job.prefill_factor *= 1 - overlap
        self.engines[worker % len(self.engines)].add(job)

    def alone_s(self, job: Job) -> float:
        """Return how long a prompt takes on an idle worker."""
        cost = self._pool.engine.cost
        return float(cost.step_s + job.prefill_factor * cost.prefill_s(job.tokens, job.uncomputed))

    def _leave(self, job: Job) -> None:
        if job in self._routed:
            worker, added = self._routed.pop(job)
            self._loads[worker] -= added
        self._clock.after(self._overlapping_s.pop(job, 0), self._on_done, job)
