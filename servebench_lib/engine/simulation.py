"""Engines joined by routers and links, and the clients that send them requests."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..core.stats import Array
from .clock import Clock, Job
from .link import Fcfs, ProcessorSharing
from .prefix_cache import BlockCache, PrefixCache, SessionCache
from .stalls import Stalls
from .system import Engine, System, Workload
from .workers import Workers

# An instance's relative variance of work times its requests: about 1.3 under random routing, and a margin.
_CHANCE = 2.5


class Timestamps(NamedTuple):
    """Seconds from the start, with an element a request. `prefill_done` is NaN for one that was not offloaded."""

    arrived: Array
    prefill_done: Array
    first: Array
    done: Array
    uncached: Array  # the tokens of each prompt that were not found in a cache
    decode_worker: Array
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
    timetabled = ~workload.follows & (not workload.clients)
    arrival_s = np.where(timetabled, stalls.working_time(workload.arrival_s), workload.arrival_s)
    stamps = _Simulation(system, replace(workload, arrival_s=arrival_s)).run()
    return stamps._replace(
        arrived=np.where(timetabled, workload.arrival_s, stalls.wall_time(stamps.arrived)),
        prefill_done=stalls.wall_time(stamps.prefill_done),
        first=stalls.wall_time(stamps.first),
        done=stalls.wall_time(stamps.done),
        work_s={name: work_s / (1 - stalls.share) for name, work_s in stamps.work_s.items()},
    )


class _Simulation:
    """Each method takes a request one stage further, in the order in which they stand here."""

    def __init__(self, system: System, workload: Workload) -> None:
        self.system = system
        self.link = system.link
        self.workload = workload
        self.clock = clock = Clock()
        self.decode = Workers(system.decode, clock, self.stamp_first, self.finish, self.cache_of)
        self.prefill = system.prefill and Workers(system.prefill, clock, _nothing, self.hand_over, self.cache_of)
        local = system.local_prefill
        local = local and replace(local, count=local.count and system.decode.count)
        self.local = local and Workers(local, clock, _nothing, self.after_local_prefill, _nothing)
        self.links: dict[Any, Fcfs | ProcessorSharing] = {}
        self.unnoticed: dict[int, list[Job]] = defaultdict(list)
        self.prefilling_locally = Counter[int]()
        self.front_end = Fcfs(clock, self.dispatch) if system.front_end_queues else None
        self.driver = Fcfs(clock, self.send_after)

        # Lists are several times faster to index than arrays.
        sent = workload.prompt if self.link.sends_cached else workload.uncached
        self.sent = (np.ceil(sent / self.link.block_tokens) * self.link.block_tokens).tolist()
        self.arrival_s = workload.arrival_s.tolist()
        self.between_s = workload.between_s.tolist()
        self.offloaded = workload.offloaded.tolist()
        self.steps = workload.steps.tolist()
        self.copy_factor = workload.copy_factor.tolist()
        self.is_followed = [*workload.follows[1:].tolist(), False]
        overhead_s = workload.overhead_terms() @ system.overhead
        self.overhead_s = (overhead_s * workload.overhead_factor).tolist()
        self.delay_s = [0.0] * len(workload) if system.front_end_queues else self.overhead_s
        self.jobs = _jobs(system, workload)
        self.openers = np.flatnonzero(~workload.follows)
        self.pending = iter(self.openers.tolist())
        self.arrived = self.arrival_s.copy()
        self.prefill_done = [math.nan] * len(workload)
        self.done = [math.nan] * len(workload)

    def cache_of(self, engine: Engine) -> PrefixCache | None:
        if self.workload.shared_tokens is not None:
            return SessionCache(self.workload.shared_tokens, engine.host_cache_tokens)
        return None if self.workload.blocks is None else BlockCache(self.workload.block_tokens)

    def run(self) -> Timestamps:
        workload = self.workload
        if workload.clients:
            for _ in range(workload.clients):
                self.send_next()
        else:
            self.send_all()
        self.clock.run()
        found = np.array([job.found for job in self.jobs])
        return Timestamps(
            arrived=np.array(self.arrived),
            prefill_done=np.array(self.prefill_done),
            first=np.array([job.first for job in self.jobs]),
            done=np.array(self.done),
            uncached=np.where(np.isnan(found) | workload.offloaded, workload.uncached, workload.prompt - found),
            decode_worker=np.array([job.decode_worker for job in self.jobs]),
            work_s=self.work_s(),
            preemptions=sum(engine.preemptions for engine in self.decode.engines),
        )

    def send_all(self) -> None:
        """An open loop's arrivals are known beforehand, and stay out of the event queue."""
        entered = np.add(self.arrival_s, self.delay_s)
        for index in self.openers[entered[self.openers].argsort(kind="stable")].tolist():
            self.clock.run(until=entered.item(index))
            self.enter(self.jobs[index])

    def send_next(self) -> None:
        """A closed loop's client takes the next request, or the next session."""
        index = next(self.pending, None)
        if index is not None:
            self.send(index)

    def send_after(self, job: Job) -> None:
        """A session's next turn follows, or else its client is free."""
        if self.is_followed[job.index]:
            self.send(job.index + 1)
        elif self.workload.clients:
            self.send_next()

    def send(self, index: int) -> None:
        self.arrived[index] = self.clock.now + self.arrival_s[index]
        self.clock.at(self.arrived[index] + self.delay_s[index], self.enter, self.jobs[index])

    def enter(self, job: Job) -> None:
        if self.front_end:
            self.front_end.add(job, self.overhead_s[job.index])
        else:
            self.dispatch(job)

    def dispatch(self, job: Job) -> None:
        job.decode_worker = self.decode.route(job, job.decode_worker)
        if self.offloaded[job.index] and self.prefill:
            job.steps = 0
            job.prefill_worker = self.prefill.route(job, job.prefill_worker)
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
        job.steps = self.steps[job.index]
        job.uncomputed = 0
        job.first = self.clock.now
        self.decode.engines[job.decode_worker].hold(job)
        self.decode.engines[job.decode_worker].add(job)
        self.prefilling_locally[job.decode_worker] -= 1
        if not self.prefilling_locally[job.decode_worker]:
            for waiting in self.unnoticed.pop(job.decode_worker, ()):
                self.join_batch(waiting)

    def hand_over(self, job: Job) -> None:
        job.steps = self.steps[job.index]
        job.uncomputed = 0
        self.prefill_done[job.index] = self.clock.now
        self.clock.after(self.between_s[job.index] + self.link.handshake_s, self.ask_for_memory, job)

    def ask_for_memory(self, job: Job) -> None:
        if self.link.reserves_first:
            self.decode.engines[job.decode_worker].reserve(job, self.set_up)
        else:
            self.set_up(job)

    def set_up(self, job: Job) -> None:
        self.clock.after(self.link.setup_s, self.transfer, job)

    def transfer(self, job: Job) -> None:
        link = self.link
        source = job.prefill_worker
        target = job.decode_worker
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
        reply_s = self.workload.reply_s.item(job.index)
        if reply_s and self.system.replies_queue:
            self.driver.add(job, reply_s)
        else:
            self.clock.after(reply_s, self.send_after, job)

    def work_s(self) -> dict[str, float]:
        limits = self.system.decode.engine
        engines = self.decode.engines
        work = {
            "prefill": [engine.work_s for engine in self.prefill.engines] if self.prefill else [],
            "front_end": [self.front_end.work_s] if self.front_end else [],
            "replies": [self.driver.work_s],
            "link": [link.work_s for link in self.links.values()],
            "compute": [engine.work_s for engine in engines],
            "max_num_seqs": [engine.slot_s / limits.max_num_seqs for engine in engines],
            "kv_cache": [engine.token_s / limits.kv_cache_tokens for engine in engines],
        }
        return {name: _busiest(seconds, len(self.jobs)) for name, seconds in work.items() if any(seconds)}


def _jobs(system: System, workload: Workload) -> list[Job]:
    reserved = workload.prompt + workload.output * (system.decode.engine.memory != "prompt")
    cache_decides = workload.blocks is not None or workload.follows & (workload.shared_tokens is not None)
    columns = (
        workload.prompt,
        np.maximum(np.where(cache_decides, workload.prompt, workload.uncached), 1),
        workload.steps,
        np.maximum(reserved, 1) * (workload.offloaded | system.local_memory),
        workload.prefill_factor,
        workload.prefill_worker,
        workload.decode_worker,
        workload.session,
        workload.reusable,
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


def _nothing(_: object) -> None:
    """A prefill worker's token is not the one that the client sees, and a colocated prefill has no cache of its own."""
