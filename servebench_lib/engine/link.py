"""One link, on which transfers queue or share the bandwidth."""

import heapq

from .clock import Callback, Clock, Job


class Fcfs:
    def __init__(self, clock: Clock, on_done: Callback) -> None:
        self._clock = clock
        self._on_done = on_done
        self._free_at = 0.0
        self.work_s = 0.0

    def add(self, job: Job, seconds: float) -> None:
        self._free_at = max(self._free_at, self._clock.now) + seconds
        self.work_s += seconds
        self._clock.at(self._free_at, self._on_done, job)


class ProcessorSharing:
    """The transfers in flight split the link evenly. Each ends when the virtual time has advanced by its own."""

    def __init__(self, clock: Clock, on_done: Callback) -> None:
        self._clock = clock
        self._on_done = on_done
        self._in_flight: list[tuple[float, int, Job]] = []
        self._virtual_s = self._updated = self.work_s = 0.0
        self._version = 0

    def add(self, job: Job, seconds: float) -> None:
        self._catch_up()
        heapq.heappush(self._in_flight, (self._virtual_s + seconds, job.index, job))
        self.work_s += seconds
        self._plan()

    def _catch_up(self) -> None:
        if self._in_flight:
            self._virtual_s += (self._clock.now - self._updated) / len(self._in_flight)
        self._updated = self._clock.now

    def _plan(self) -> None:
        self._version += 1
        if self._in_flight:
            left_s = max(self._in_flight[0][0] - self._virtual_s, 0) * len(self._in_flight)
            self._clock.at(self._clock.now + left_s, self._finish, self._version)

    def _finish(self, version: int) -> None:
        if version == self._version:  # otherwise an arrival has moved this end
            self._catch_up()
            job = heapq.heappop(self._in_flight)[2]
            self._plan()
            self._on_done(job)
