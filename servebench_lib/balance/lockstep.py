"""Routing requests to ranks that step together: all at step 0, or each at its own arrival time."""

import math
from bisect import bisect_right
from collections import deque
from random import Random
from typing import Any

import numpy as np

from ..core.errors import InputError
from .ranks import NEVER, Job, Rank
from .routers import ORACLE, Loads, Request, Router, make_router
from .step_time import StepTime


def token_steps(length: Any, steps: Any) -> Any:
    """Return the work in a request, which is its length summed over the steps that it runs."""
    return steps * length + steps * (steps - 1) // 2


class Dispatcher:
    """Routes requests, and keeps the ranks' past loads for routers that see stale reports."""

    def __init__(self, ranks: list[Rank], router: str | Router, seed: int) -> None:
        self.ranks = ranks
        self._router = make_router(router)
        self._name = router
        self._rng = Random(seed)
        # These three count all that was sent to each rank.
        self._requests = [0] * len(ranks)
        self._tokens = [0] * len(ranks)
        self._work = [0] * len(ranks)
        self._history = deque[tuple[float, list[tuple[int, int, int]]]]([(-math.inf, [])])

    def record(self, now_s: float) -> None:
        """Note each rank's load net of what it has been sent, so that later dispatches can be added to it."""
        states = []
        for rank, requests, tokens in zip(self.ranks, self._requests, self._tokens, strict=True):
            running = len(rank.running)
            states.append((running + len(rank.queue) - requests, rank.offset + rank.queued_tokens - tokens, running))
        self._history.append((now_s, states))

    def route(self, job: Job, step: int, report_s: float = 0, report_step: int = 0) -> None:
        """Queue a request on the rank that the router picks from the loads of a past time and step."""
        while len(self._history) > 1 and self._history[1][0] <= report_s:
            self._history.popleft()
        requests = self._requests.copy()
        tokens = self._tokens.copy()
        for index, (net_requests, net_offset, running) in enumerate(self._history[0][1]):
            requests[index] += net_requests
            tokens[index] += net_offset + report_step * running
        if self._name == ORACLE:
            tokens = self._future_work(job, step)
        request = Request(job.number, job.length, job.group, job.prefix)
        choice = self._router(request, Loads(requests, tokens), self._rng)
        if not isinstance(choice, (int, np.integer)) or not 0 <= choice < len(self.ranks):
            raise InputError(f"the router gave {choice!r} for request {job.number}; ranks are 0 to {len(tokens) - 1}")
        self._requests[choice] += 1
        self._tokens[choice] += job.length
        self._work[choice] += token_steps(job.length, job.remaining)
        self.ranks[choice].receive(job, step)

    def route_all(self, jobs: list[Job]) -> None:
        """Queue every request at step 0. Round robin looks at no load, so it takes a quicker path."""
        for job in jobs:
            if self._name == "round_robin":
                self.ranks[job.number % len(self.ranks)].receive(job, 0)
            else:
                self.route(job, 0)

    def _future_work(self, job: Job, step: int) -> list[int]:
        """Return the work that each rank will do while `job` runs. Before the first step, that is all of its work."""
        if step == 0:
            return self._work
        return [
            rank.queued_tokens * job.remaining
            + sum((other.offset + step) * min(other.end - step, job.remaining) for other in rank.running.values())
            for rank in self.ranks
        ]


def run_at_once(dispatcher: Dispatcher, jobs: list[Job], stop_early: bool, max_steps: int) -> int:
    """Return the number of steps, or NEVER. Once all requests are routed, each rank can run on its own."""
    dispatcher.route_all(jobs)
    stops = []
    for rank in dispatcher.ranks:
        step = 0
        while step < max_steps and not rank.is_done(stop_early):
            step = rank.next_step
            rank.schedule(step)
        stops.append(min(step, max_steps))
    return min(stops) if stop_early else max(stops)


def run_timed(
    dispatcher: Dispatcher, jobs: list[Job], stop_early: bool, max_steps: int, step_time: StepTime, report_age_s: float
) -> tuple[int, list[float]]:
    """Return the number of steps, or NEVER, and the time at which each ends.

    A request is routed at the first step boundary after it arrives. Idle time takes no steps.
    """
    ranks = dispatcher.ranks
    enough_ranks = any if stop_early else all
    pending = deque(jobs)
    now_s = jobs[0].arrival_s if jobs else 0
    ends_s: list[float] = []
    while True:
        step = len(ends_s)
        while pending and pending[0].arrival_s <= now_s:
            job = pending.popleft()
            report_s = job.arrival_s - report_age_s
            dispatcher.route(job, step, report_s, bisect_right(ends_s, report_s))
        states = [(rank.schedule(step), rank.offset, len(rank.running), rank.next_step) for rank in ranks]
        prompts, offsets, batch, next_steps = zip(*states, strict=True)
        if step >= max_steps or (not pending and enough_ranks(rank.is_done(stop_early) for rank in ranks)):
            return step, ends_s
        arrival_s = math.inf
        until = min(max_steps, *next_steps)
        if pending:
            dispatcher.record(now_s)
            arrival_s = pending[0].arrival_s
            until = min(until, step + int((arrival_s - now_s) / step_time.base_s) + 1)
        if any(batch):
            # Take all steps up to the next change on any rank, or up to the next arrival.
            steps = np.arange(step, until)[:, None]
            durations_s = step_time.of(offsets + steps * batch, np.array(batch), (steps == step) * prompts)
            times_s = now_s + durations_s.cumsum()
            ends_s += times_s[: times_s.searchsorted(arrival_s) + 1].tolist()
            now_s = ends_s[-1]
        elif pending:
            now_s = arrival_s
        else:
            return NEVER, ends_s
