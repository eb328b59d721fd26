"""Driving ranks that step together: all requests at step 0, or each at its own time.

A rank acts only at the steps where something changes. Between two such events every running request grows by one
token a step, so totals are kept as `offset + step × running` and need no update.
"""

import bisect
import heapq
import math
from collections import deque
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from ..core.errors import InputError
from ..core.stats import Array
from ..core.words import in_words
from .routers import Loads, Request, Router, round_robin

NEVER = 1 << 62
Residency = tuple[int, int, int, int, bool]  # request, first step, step after its last, offset, finished


class RankRequest:
    __slots__ = ("ends", "floor", "group", "index", "left", "length", "offset", "prefix", "since")

    def __init__(self, index: int, length: int, output: int, group: int, prefix: int) -> None:
        self.index, self.length, self.left = index, length, output or 1
        self.group, self.prefix = group, prefix if group >= 0 else 0
        self.floor = length - self.prefix  # the least room in which it could start
        self.since = self.ends = self.offset = -1


class Rank:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.queue: list[RankRequest] = []
        self.running: dict[int, RankRequest] = {}  # in order of starting
        self.residencies: list[Residency] = []
        self.next_step = NEVER
        self.offset = self.queued_tokens = 0
        self.started = -1, 0  # the last step at which requests started, and their tokens
        self._groups: dict[int, list[RankRequest]] = {}
        self._shared = 0  # prefix tokens that the running requests need not hold twice
        self._endings: list[tuple[int, int]] = []
        self._least_floor = NEVER  # never above the smallest floor in the queue

    def add(self, job: RankRequest, step: int) -> None:
        self.queue.append(job)
        self.queued_tokens += job.length
        if job.floor < self._least_floor:
            self._least_floor = job.floor
        self.next_step = step

    def schedule(self, step: int) -> None:
        """Let finished requests go, evict while over capacity, then start whatever fits."""
        running, endings = self.running, self._endings
        while endings and endings[0][0] <= step:
            ends, index = heapq.heappop(endings)
            job = running.get(index)
            if job is not None and job.ends == ends:  # else it was evicted since
                self._leave(job, step, True)
        while (free := self.capacity - self.offset - step * len(running) + self._shared) < 0:
            job = running[next(reversed(running))]
            self._leave(job, step, False)
            job.length, job.left = job.offset + step, job.ends - step
            job.floor = job.length - job.prefix
            self.queue.insert(0, job)
            self.queued_tokens += job.length
            self._least_floor = min(self._least_floor, job.floor)
        look_again = False
        if free >= self._least_floor:
            free, look_again = self._walk(step, free)
        if look_again:
            self.next_step = step + 1
        else:
            self.next_step = min(endings[0][0], step + free // len(running) + 1) if running else NEVER

    def close(self, step: int) -> list[Residency]:
        """Every run, those still going at `step` included."""
        going = [(j.index, j.since, min(j.ends, step), j.offset, j.ends <= step) for j in self.running.values()]
        return self.residencies + going

    def _walk(self, step: int, free: int) -> tuple[int, bool]:
        started, groups, look_again = [], self._groups, False
        # The inner test residencies for every queued request, so it is one comparison.
        least = limit = NEVER
        for job in self.queue:
            if job.floor > limit:
                continue
            if (need := job.floor if job.group in groups else job.length) <= free:
                free -= need
                started.append(job)
                if job.group in groups:
                    groups[job.group].append(job)
                    self._shared += job.prefix
                elif job.group >= 0:
                    groups[job.group] = [job]
                    look_again = True  # a request passed over may now share this prefix
                if free < self._least_floor:  # nothing else can fit
                    least = self._least_floor
                    break
            elif job.floor < least:
                least = job.floor
            limit = free if free > least else least - 1
        self._least_floor = least
        self.started = step, sum(job.length for job in started) + self.started[1] * (self.started[0] == step)
        for job in started:
            self.queue.remove(job)
            self.queued_tokens -= job.length
            job.since, job.ends, job.offset = step, step + job.left, job.length - step
            self.offset += job.offset
            self.running[job.index] = job
            heapq.heappush(self._endings, (job.ends, job.index))
        return free, look_again

    def _leave(self, job: RankRequest, step: int, finished: bool) -> None:
        del self.running[job.index]
        self.offset -= job.offset
        self.residencies.append((job.index, job.since, step, job.offset, finished))
        if job.group >= 0:
            members = self._groups[job.group]
            if len(members) == 1:
                del self._groups[job.group]
            else:  # the earliest member holds the prefix, and the next takes it over
                self._shared -= members[1].prefix if members[0] is job else job.prefix
                members.remove(job)


@dataclass(frozen=True)
class StepTime:
    """A step lasts `base_s`, plus the others for each token, sequence and new prompt token on the slowest rank."""

    base_s: float = 0.015
    per_token_s: float = 2.5e-8
    per_sequence_s: float = 0.0
    per_prefill_token_s: float = 0.0

    def __post_init__(self) -> None:
        if not (self.base_s > 0 and min(self.per_token_s, self.per_sequence_s, self.per_prefill_token_s) >= 0):
            raise InputError(f"{self}: base_s must be above zero and no other cost below it")

    def __str__(self) -> str:
        costs = {
            "ms per million tokens": self.per_token_s * 1e9,
            "ms per 100 sequences": self.per_sequence_s * 1e5,
            "ms per 1,000 prompt tokens": self.per_prefill_token_s * 1e6,
        }
        added = [f"{cost:.4g} {unit}" for index, (unit, cost) in enumerate(costs.items()) if cost or not index]
        return f"{self.base_s * 1e3:.4g} ms plus {in_words(added)} on the fullest rank"

    def of(self, tokens: Array, running: Array, prefilled: Array | float) -> Array:
        """Each step's time, from arrays with a row a step and a column a rank."""
        if not (self.per_sequence_s or self.per_prefill_token_s):
            return np.asarray(self.base_s + self.per_token_s * tokens.max(axis=1))
        added = self.per_token_s * tokens + self.per_sequence_s * running + self.per_prefill_token_s * prefilled
        return np.asarray(self.base_s + added.max(axis=1))


def token_steps(length: Any, steps: Any) -> Any:
    """The work in a request: its length, summed over the steps that it runs."""
    return steps * length + steps * (steps - 1) // 2


class Dispatcher:
    """Routes requests in order, and counts what it has sent to each rank."""

    def __init__(
        self, ranks: list[Rank], jobs: list[RankRequest], groups: list[str], router: Router, oracle: bool, seed: int
    ) -> None:
        self.ranks, self.jobs, self.placed = ranks, jobs, list[int]()
        self.requests, self.tokens = [0] * len(ranks), [0] * len(ranks)
        self._work, self._oracle = [0] * len(ranks), oracle
        self._groups, self._router, self._rng = groups, router, Random(seed)

    def send_next(self, step: int, loads: Loads) -> None:
        job = self.jobs[len(self.placed)]
        if self._oracle:
            loads = Loads(loads.requests, self._foresight(job, step))
        group = self._groups[job.group] if job.group >= 0 else None
        rank = self._router(Request(job.index, job.length, group, job.prefix), loads, self._rng)
        if not isinstance(rank, (int, np.integer)) or not 0 <= rank < len(self.ranks):
            raise InputError(f"the router gave {rank!r} for request {job.index}; ranks are 0 to {len(self.ranks) - 1}")
        self._place(job, rank, step)

    def send_all(self) -> None:
        """At step 0. Round robin looks at nothing, so it is spared the views of requests and loads."""
        for job in self.jobs:
            if self._router is round_robin:
                self._place(job, job.index % len(self.ranks), 0)
            else:
                self.send_next(0, Loads(self.requests.copy(), self.tokens.copy()))

    def _place(self, job: RankRequest, rank: int, step: int) -> None:
        self.placed.append(rank)
        self.requests[rank] += 1
        self.tokens[rank] += job.length
        if self._oracle:
            self._work[rank] += token_steps(job.length, job.left)
        self.ranks[rank].add(job, step)

    def _foresight(self, job: RankRequest, step: int) -> list[int]:
        """The work that each rank will do while `job` runs; before any step, all that it has."""
        if step == 0:
            return self._work.copy()
        return [
            rank.queued_tokens * job.left
            + sum((j.offset + step) * min(j.ends - step, job.left) for j in rank.running.values())
            for rank in self.ranks
        ]


def run_at_once(dispatcher: Dispatcher, until_a_queue_empties: bool, max_steps: int) -> int:
    """The steps taken, or NEVER. Once all is routed the ranks are independent, so each runs alone."""
    dispatcher.send_all()
    stops = []
    for rank in dispatcher.ranks:
        step = 0
        while rank.next_step <= max_steps and rank.next_step < NEVER and (rank.queue or not until_a_queue_empties):
            rank.schedule(step := rank.next_step)
        stops.append(NEVER if rank.queue or (rank.running and not until_a_queue_empties) else step)
    return min(max_steps, min(stops) if until_a_queue_empties else max(stops))


def run_timed(
    dispatcher: Dispatcher,
    arrivals: list[float],
    step_time: StepTime,
    report_age_s: float,
    until_a_queue_empties: bool,
    max_steps: int,
) -> tuple[int, Array]:
    """The steps taken, or NEVER, and the time at which each ends.

    A request is routed at the first step boundary after it arrives. Idle time takes no steps.
    """
    ranks, n = dispatcher.ranks, len(arrivals)
    step, now, ends = 0, arrivals[0] if n else 0.0, list[float]()
    # For each stretch between events: its start, and each rank's load less all that was sent to it.
    history = deque([(-math.inf, 0, [(0, 0, 0)] * len(ranks))])

    def remember() -> None:
        state = [
            (len(r.running) + len(r.queue) - requests, r.offset + r.queued_tokens - tokens, len(r.running))
            for r, requests, tokens in zip(ranks, dispatcher.requests, dispatcher.tokens, strict=True)
        ]
        history.append((now, step, state))

    def reported(moment: float) -> Loads:
        while len(history) > 1 and history[1][0] <= moment:
            history.popleft()
        _, since, state = history[0]
        then = bisect.bisect_right(ends, moment, since)
        return Loads(
            [sent + s[0] for sent, s in zip(dispatcher.requests, state, strict=True)],
            [sent + s[1] + then * s[2] for sent, s in zip(dispatcher.tokens, state, strict=True)],
        )

    while True:
        while (sent := len(dispatcher.placed)) < n and arrivals[sent] <= now:
            dispatcher.send_next(step, reported(arrivals[sent] - report_age_s))
        for rank in ranks:
            if rank.next_step <= step:
                rank.schedule(step)
        busy = any(rank.running for rank in ranks)
        queues = [bool(rank.queue) for rank in ranks]
        if step >= max_steps or (
            sent == n and (not all(queues) if until_a_queue_empties else not (busy or any(queues)))
        ):
            return step, np.array(ends)
        if sent < n:
            remember()
        if not busy:
            if sent == n:
                return NEVER, np.array(ends)
            now = arrivals[sent]
            continue
        span = min(max_steps, *(rank.next_step for rank in ranks)) - step
        if sent < n:
            span = min(span, int((arrivals[sent] - now) / step_time.base_s) + 1)
        offsets, sizes = np.array([(rank.offset, len(rank.running)) for rank in ranks]).T
        tokens = offsets + np.arange(step, step + span)[:, None] * sizes
        prefilled: Any = 0
        if step_time.per_prefill_token_s:
            prefilled = np.outer(np.arange(span) == 0, [rank.started[1] * (rank.started[0] == step) for rank in ranks])
        finish = now + step_time.of(tokens, sizes, prefilled).cumsum()
        if sent < n:
            span = min(span, int(finish.searchsorted(arrivals[sent])) + 1)
        ends += finish[:span].tolist()
        step, now = step + span, ends[-1]
