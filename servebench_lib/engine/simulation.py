"""Engines joined by routers and links, and the clients that send them requests."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..core.stats import Array
from .clock import Callback, Clock, Job
from .link import Fcfs, ProcessorSharing
from .loop import Loop
from .prefix_cache import PrefixCache
from .scheduler import Scheduler
from .stalls import Stalls
from .system import Pool, System, Workload

_CHANCE = (
    2.5  # an instance's relative variance of work times its requests: about 1.3 under random routing, and a margin
)


class Timestamps(NamedTuple):
    """Seconds from the start, with an element a request. `prefill_done` is NaN for one that was not offloaded."""

    arrived: Array
    prefill_done: Array
    first: Array
    done: Array
    work_s: dict[str, float]  # for each limited resource, how long its busiest instance would need, chance aside
    preemptions: int


def simulate(system: System, workload: Workload) -> Timestamps:
    """Play the requests through the system until all are done."""
    if system.slow_requests:
        workload = replace(workload, steps=np.rint(workload.steps * workload.slowness).astype(int))
    if system.stalls is None:
        return _Simulation(system, workload).run()
    return _with_stalls(system, system.stalls, workload)


def _with_stalls(system: System, stalls: Stalls, workload: Workload) -> Timestamps:
    """Simulate on a clock that stops during the stalls, and return the timestamps on the wall clock."""
    arrival_s = workload.arrival_s if workload.clients else stalls.working_time(workload.arrival_s)
    stamps = _Simulation(system, replace(workload, arrival_s=arrival_s)).run()
    return stamps._replace(
        arrived=stalls.wall_time(stamps.arrived) if workload.clients else workload.arrival_s,
        prefill_done=stalls.wall_time(stamps.prefill_done),
        first=stalls.wall_time(stamps.first),
        done=stalls.wall_time(stamps.done),
        work_s={name: work_s / (1 - stalls.share) for name, work_s in stamps.work_s.items()},
    )


class _Workers:
    """A pool's engines, and its router."""

    def __init__(self, pool: Pool, clock: Clock, on_first: Callback, on_done: Callback, block_tokens: int = 0) -> None:
        self._pool, self._clock, self._on_done = pool, clock, on_done
        leave = self._leave if (pool.count or 0) > 1 or pool.overlap else on_done
        self.engines: list[Scheduler] = []
        for number in range(pool.count or 0):
            if number == 0 or not pool.lockstep:
                loop = Loop(clock, async_scheduling=pool.engine.async_scheduling)
            engine = replace(pool.engine, cost=pool.engine.cost.scaled(pool.slowness.get(number, 1)))
            cache = PrefixCache(block_tokens) if block_tokens else None
            self.engines.append(Scheduler(engine, clock, loop, on_first, leave, cache))
        self._loads = dict.fromkeys(range(pool.count or 0), 0.0)
        self._routed: dict[Job, tuple[int, float]] = {}
        self._overlapping_s: dict[Job, float] = {}

    def route(self, job: Job, worker: int) -> int:
        """The named worker, or else the least loaded. Of several as lightly loaded, the one that has waited longest."""
        if len(self.engines) < 2:
            return max(worker, 0)
        worker = worker if worker >= 0 else min(self._loads, key=self._loads.__getitem__)
        if self._pool.ready_s.get(worker, 0) > self._clock.now:
            ready = [each for each in self._loads if self._pool.ready_s.get(each, 0) <= self._clock.now]
            worker = min(ready, key=self._loads.__getitem__, default=worker)
        load = self._loads.pop(worker)
        if self._pool.load == "seconds":  # which holds the time at which it will be free
            self._loads[worker] = max(load, self._clock.now) + self.alone_s(job) * (1 - self._pool.overlap)
        elif self._pool.load == "round robin":
            self._loads[worker] = 0
        else:
            self._routed[job] = worker, job.uncomputed if self._pool.load == "tokens" else 1
            self._loads[worker] = load + self._routed[job][1]
        return worker

    def prefill(self, job: Job, worker: int) -> None:
        if not self.engines:
            self._clock.after(self.alone_s(job), self._on_done, job)
            return
        if overlap := self._pool.overlap:
            self._overlapping_s[job] = overlap * self.alone_s(job)
            job.prefill_factor *= 1 - overlap
        self.engines[worker % len(self.engines)].add(job)

    def alone_s(self, job: Job) -> float:
        cost = self._pool.engine.cost
        return float(cost.step_s + job.prefill_factor * cost.prefill_s(job.tokens, job.uncomputed))

    def _leave(self, job: Job) -> None:
        if routed := self._routed.pop(job, None):
            self._loads[routed[0]] -= routed[1]
        self._clock.after(self._overlapping_s.pop(job, 0), self._on_done, job)


class _Simulation:
    """Each method takes a request one stage further, in the order in which they stand here."""

    def __init__(self, system: System, workload: Workload) -> None:
        self.system, self.link, self.workload, self.clock = system, system.link, workload, Clock()
        cached = workload.block_tokens if workload.blocks is not None else 0
        self.decode = _Workers(system.decode, self.clock, self.stamp_first, self.finish, cached)
        self.prefill = system.prefill and _Workers(system.prefill, self.clock, _nothing, self.hand_over, cached)
        local = system.local_prefill and replace(
            system.local_prefill, count=system.local_prefill.count and system.decode.count
        )
        self.local = local and _Workers(local, self.clock, _nothing, self.after_local_prefill)
        self.links: dict[Any, Fcfs | ProcessorSharing] = {}
        self.unnoticed: dict[int, list[Job]] = defaultdict(list)
        self.prefilling_locally = Counter[int]()
        sent = workload.prompt if self.link.sends_cached else workload.uncached
        self.sent = (np.ceil(sent / self.link.block_tokens) * self.link.block_tokens).tolist()
        self.arrival_s, self.between_s, self.offloaded, self.steps, self.copy_factor = (
            getattr(workload, name).tolist() for name in ("arrival_s", "between_s", "offloaded", "steps", "copy_factor")
        )
        self.overhead_s = (system.overhead_s + system.overhead_per_token_s * workload.prompt).tolist()
        self.delay_s = [0.0] * len(workload) if system.front_end_queues else self.overhead_s
        self.front_end = Fcfs(self.clock, self.dispatch) if system.front_end_queues else None
        self.jobs = _jobs(system, workload)
        self.pending = iter(self.jobs)
        self.arrived, self.prefill_done, self.done = ([math.nan] * len(workload) for _ in range(3))

    def run(self) -> Timestamps:
        if self.workload.clients:
            for _ in range(self.workload.clients):
                self.send_next()
        else:
            self.send_all()
        self.clock.run()
        times = map(np.array, (self.arrived, self.prefill_done, [job.first for job in self.jobs], self.done))
        preemptions = sum(engine.preemptions for engine in self.decode.engines)
        return Timestamps(next(times), next(times), next(times), next(times), self.work_s(), preemptions)

    def send_all(self) -> None:
        """An open loop's arrivals are known beforehand, and stay out of the event queue."""
        self.arrived = self.arrival_s
        entered = np.add(self.arrival_s, self.delay_s)
        for index in entered.argsort(kind="stable").tolist():
            self.clock.run(until=entered.item(index))
            self.enter(self.jobs[index])

    def send_next(self) -> None:
        """A closed loop's client thinks, and then sends the next request."""
        if job := next(self.pending, None):
            self.arrived[job.index] = self.clock.now + self.arrival_s[job.index]
            self.clock.at(self.arrived[job.index] + self.delay_s[job.index], self.enter, job)

    def enter(self, job: Job) -> None:
        if self.front_end:
            self.front_end.add(job, self.overhead_s[job.index])
        else:
            self.dispatch(job)

    def dispatch(self, job: Job) -> None:
        job.decode_worker = self.decode.route(job, job.decode_worker)
        if self.offloaded[job.index] and self.prefill:
            job.steps, job.prefill_worker = 0, self.prefill.route(job, job.prefill_worker)
            self.prefill.prefill(job, job.prefill_worker)
        elif self.offloaded[job.index]:
            self.hand_over(job)
        elif self.local:
            job.steps = 0
            self.prefilling_locally[job.decode_worker] += 1
            self.local.prefill(job, job.decode_worker)
        else:
            self.decode.engines[job.decode_worker].add(job)

    def after_local_prefill(self, job: Job) -> None:
        job.steps, job.uncomputed, job.first = self.steps[job.index], 0, self.clock.now
        self.decode.engines[job.decode_worker].hold(job)
        self.decode.engines[job.decode_worker].add(job)
        self.prefilling_locally[job.decode_worker] -= 1
        if not self.prefilling_locally[job.decode_worker]:
            for waiting in self.unnoticed.pop(job.decode_worker, ()):
                self.join_batch(waiting)

    def hand_over(self, job: Job) -> None:
        job.steps, job.uncomputed, self.prefill_done[job.index] = self.steps[job.index], 0, self.clock.now
        self.clock.after(self.between_s[job.index] + self.link.handshake_s, self.ask_for_memory, job)

    def ask_for_memory(self, job: Job) -> None:
        if self.link.reserves_first:
            self.decode.engines[job.decode_worker].reserve(job, self.set_up)
        else:
            self.set_up(job)

    def set_up(self, job: Job) -> None:
        self.clock.after(self.link.setup_s, self.transfer, job)

    def transfer(self, job: Job) -> None:
        link, source, target = self.link, job.prefill_worker, job.decode_worker
        slow = link.slow and (
            link.slow.get((source, target)) or link.slow.get((source, None)) or link.slow.get((None, target))
        )
        seconds = (link.fixed_s + link.per_token_s * self.sent[job.index] * (slow or 1)) * self.copy_factor[job.index]
        if link.sharing == "none":
            self.clock.after(seconds, self.receive, job)
            return
        key = link.per and (
            source if link.per != "decode worker" else None,
            target if link.per != "prefill worker" else None,
        )
        if key not in self.links:
            self.links[key] = (Fcfs if link.sharing == "fcfs" else ProcessorSharing)(self.clock, self.receive)
        self.links[key].add(job, seconds)

    def receive(self, job: Job) -> None:
        if not job.has_memory:
            self.decode.engines[job.decode_worker].reserve(job, self.receive)
        elif self.link.waits_for_local_prefill and self.prefilling_locally[job.decode_worker]:
            self.unnoticed[job.decode_worker].append(job)
        else:
            self.clock.after(self.link.poll_s and -self.clock.now % self.link.poll_s, self.join_batch, job)

    def join_batch(self, job: Job) -> None:
        if not self.link.waits_for_step:
            self.stamp_first(job)
        self.decode.engines[job.decode_worker].add(job)

    def stamp_first(self, job: Job) -> None:
        job.first = self.clock.now

    def finish(self, job: Job) -> None:
        self.done[job.index] = self.clock.now
        if self.workload.clients:
            self.send_next()

    def work_s(self) -> dict[str, float]:
        limits, engines = self.system.decode.engine, self.decode.engines
        work = {
            "prefill": [engine.work_s for engine in self.prefill.engines] if self.prefill else [],
            "front_end": [self.front_end.work_s] if self.front_end else [],
            "link": [link.work_s for link in self.links.values()],
            "compute": [engine.work_s for engine in engines],
            "max_num_seqs": [engine.slot_s / limits.max_num_seqs for engine in engines],
            "kv_cache": [engine.token_s / limits.kv_cache_tokens for engine in engines],
        }
        return {name: _busiest(seconds, len(self.jobs)) for name, seconds in work.items() if any(seconds)}


def _jobs(system: System, workload: Workload) -> list[Job]:
    reserved = workload.prompt + workload.output * (system.decode.engine.memory != "prompt")
    columns = (
        workload.prompt,
        np.maximum(workload.uncached, 1),
        workload.steps,
        np.maximum(reserved, 1) * (workload.offloaded | system.local_memory),
        workload.prefill_factor,
        workload.prefill_worker,
        workload.decode_worker,
    )
    jobs = list(map(Job, range(len(workload)), *(column.tolist() for column in columns)))
    for job, blocks in zip(jobs, () if workload.blocks is None else workload.blocks, strict=False):
        job.blocks = blocks
    return jobs


def _busiest(work_s: list[float], requests: int) -> float:
    """Shrunk towards the mean by as much as chance explains of the differences, which a longer run would even out."""
    mean = float(np.mean(work_s))
    by_chance = _CHANCE * mean**2 * len(work_s) / requests
    return mean + (max(work_s) - mean) * max(1 - by_chance / (float(np.var(work_s)) or 1), 0)


def _nothing(_: Job) -> None:
    """A prefill worker's token is not the one that the client sees."""
