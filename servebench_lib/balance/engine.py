"""Driving the ranks: all requests at step 0, or each at its own time."""

import bisect
import math
from collections import deque
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from ..core.errors import InputError
from ..core.stats import Array
from .rank import NEVER, Job, Rank
from .routers import Loads, Request, Router, round_robin


@dataclass(frozen=True)
class StepTime:
    """A step lasts `base_s`, plus `per_token_s` for each token on the most loaded rank."""

    base_s: float = 0.015
    per_token_s: float = 2.5e-8

    def __post_init__(self) -> None:
        if not (self.base_s > 0 and self.per_token_s >= 0):
            raise InputError(f"{self}: base_s must be above zero and per_token_s not below it")

    def __str__(self) -> str:
        return f"{self.base_s * 1e3:g} ms plus {self.per_token_s * 1e9:g} ms per million tokens on the fullest rank"


def token_steps(length: Any, steps: Any) -> Any:
    """The work in a request: its length, summed over the steps that it runs."""
    return steps * length + steps * (steps - 1) // 2


class Dispatcher:
    """Routes requests in order, and counts what it has sent to each rank."""

    def __init__(
        self, ranks: list[Rank], jobs: list[Job], groups: list[str], router: Router, oracle: bool, seed: int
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

    def _place(self, job: Job, rank: int, step: int) -> None:
        self.placed.append(rank)
        self.requests[rank] += 1
        self.tokens[rank] += job.length
        if self._oracle:
            self._work[rank] += token_steps(job.length, job.left)
        self.ranks[rank].add(job, step)

    def _foresight(self, job: Job, step: int) -> list[int]:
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
        finish = now + (step_time.base_s + step_time.per_token_s * tokens.max(axis=1)).cumsum()
        if sent < n:
            span = min(span, int(finish.searchsorted(arrivals[sent])) + 1)
        ends += finish[:span].tolist()
        step, now = step + span, ends[-1]
