"""The timing of an engine's steps.

Between two events every step holds the same batch, and is longer than the one before by a constant. Such a burst of
steps is one event, so the cost of a simulation follows the requests and not their tokens.
"""

import math
from typing import Protocol

from .clock import Clock

Burst = tuple[float, float, float]  # its first step's time, what each further one adds, and its steps


class Rank(Protocol):
    """What forms the batches."""

    def next_burst(self, visible_from: float) -> Burst | None:
        """Form a batch of the requests that came by `visible_from`, and return its steps, or None if it is empty."""

    def missed(self, visible_from: float) -> bool:
        """Return whether a request came too late for that batch."""

    def advance(self, steps: int, took_s: float) -> None:
        """Account for the steps that the batch has run."""


class Loop:
    """Runs the steps of one rank, or of several in lockstep, where each step lasts as long as the slowest rank's."""

    def __init__(self, clock: Clock, *, async_scheduling: bool) -> None:
        self.ranks: list[Rank] = []
        self._clock = clock
        self._async = async_scheduling
        self._began = self._first_s = self._growth_s = 0.0
        self._length = 0  # of the burst in progress, in steps
        self._version = 0  # tells the end of that burst from ends that were planned before it was cut short

    def wake(self, *, changes_batch: bool) -> None:
        """Start the loop if it is idle. If the batch may change, end the burst with the step in progress."""
        if not self._length:
            self._schedule(self._clock.now)
        elif self._length > 1 and changes_batch:
            elapsed_s = self._clock.now - self._began
            slope_s = self._first_s - self._growth_s / 2
            done = 2 * elapsed_s / (slope_s + math.sqrt(slope_s * slope_s + 2 * self._growth_s * elapsed_s) or 1)
            if done + 1 < self._length:
                self._run(int(done) + 1)

    def _schedule(self, visible_from: float) -> None:
        self._length = 1  # so that what callbacks add meanwhile only queues
        slowest = None
        length = math.inf
        missed = False
        for rank in self.ranks:
            burst = rank.next_burst(visible_from)
            missed = missed or rank.missed(visible_from)
            if burst:
                slowest = max(slowest, burst) if slowest else burst
                length = min(length, burst[2])
        if slowest:
            self._began = self._clock.now
            self._first_s, self._growth_s, _ = slowest
            self._run(1 if missed or length < 1 else int(length))
        elif missed:
            self._schedule(self._clock.now)
        else:
            self._length = 0

    def _run(self, length: int) -> None:
        self._length = length
        self._version += 1
        self._clock.at(self._end_of(length), self._finish, self._version)

    def _end_of(self, steps: int) -> float:
        return self._began + steps * (self._first_s + self._growth_s * (steps - 1) / 2)

    def _finish(self, version: int) -> None:
        if version != self._version:
            return
        steps = self._length
        self._length = 1
        for rank in self.ranks:
            rank.advance(steps, self._clock.now - self._began)
        # With asynchronous scheduling, the next batch was fixed as the last step began.
        self._schedule(self._end_of(steps - 1) if self._async else self._clock.now)
