"""One data-parallel rank, which queues, runs and evicts requests as SGLang's schedule simulator does.

A rank acts only at the steps where something changes. In between, every running request grows by one token per step,
so a length is kept as `offset + step` and needs no update.
"""

import sys
from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter

NEVER = sys.maxsize
STRETCH_FIELDS = ("request", "rank", "start", "end", "offset", "finished")
_BY_END = attrgetter("end")


@dataclass(slots=True, eq=False)
class Job:
    """A request inside the simulation. `length` and `remaining` are as of the last time that it was queued."""

    number: int
    arrival_s: float
    length: int
    remaining: int  # output tokens
    group: str | None
    prefix: int  # 0 without a group
    rank: int = -1
    least_room: int = 0  # the KV tokens that it needs if its prefix is there already
    start: int = 0
    end: int = 0  # the step after its last, unless it is evicted
    offset: int = 0

    def stretch(self, end: int) -> tuple[int, ...]:
        """Return the `STRETCH_FIELDS` of its current run, if that lasts until `end`."""
        return self.number, self.rank, self.start, end, self.offset, end == self.end


class Rank:
    """A queue and a running batch that share `capacity` KV tokens."""

    def __init__(self, number: int, capacity: int) -> None:
        self.number = number
        self.capacity = capacity
        self.queue: list[Job] = []
        self.queued_tokens = 0
        self.running: dict[int, Job] = {}  # by number, in order of starting
        self.offset = 0  # summed over the running requests
        self.next_step = NEVER  # at which something changes
        self.stretches: list[tuple[int, ...]] = []  # of the requests that have finished or been evicted
        self._by_end: list[Job] = []
        self._least_rooms = [NEVER]  # of the queued requests, sorted
        self._groups: dict[str | None, list[Job]] = defaultdict(list)  # the first running member holds the prefix
        self._shared = 0  # the prefix tokens that the other members need not hold

    def receive(self, job: Job, step: int) -> None:
        """Put a new request at the back of the queue."""
        job.rank = self.number
        self._enqueue(job, len(self.queue))
        self.next_step = step

    def is_done(self, stop_early: bool) -> bool:
        """Return whether the queue is empty and, unless `stop_early`, the batch too."""
        return not self.queue and (stop_early or not self.running)

    def schedule(self, step: int) -> int:
        """Release finished requests, evict while over capacity and start what fits. Return the tokens to prefill."""
        if step < self.next_step:
            return 0
        while self._by_end and self._by_end[0].end <= step:
            self._release(self._by_end[0], step)
        while (free := self.capacity - self.offset - step * len(self.running) + self._shared) < 0:
            newest = next(reversed(self.running.values()))
            self._release(newest, step)
            newest.length = newest.offset + step
            newest.remaining = newest.end - step
            self._enqueue(newest, 0)
        self.next_step = NEVER
        queued_before = self.queued_tokens
        if free >= self._least_rooms[0]:
            free = self._admit(step, free)
        if self.running:
            overflow = step + free // len(self.running) + 1
            self.next_step = min(self.next_step, self._by_end[0].end, overflow)
        return queued_before - self.queued_tokens

    def _admit(self, step: int, free: int) -> int:
        """Start every queued request that fits, in order, and return the tokens that are still free."""
        started = []
        for job in self.queue:
            if job.least_room > free:  # nearly every request of a long queue stops at this one comparison
                continue
            members = self._groups[job.group]
            needed = job.least_room if members else job.length
            if needed > free:
                continue
            free -= needed
            self._shared += job.length - needed
            if job.group is not None:
                if not members:
                    self.next_step = step + 1  # a request that was passed over may now share this prefix
                members.append(job)
            started.append(job)
            del self._least_rooms[bisect_left(self._least_rooms, job.least_room)]
            if free < self._least_rooms[0]:
                break
        for job in started:
            self._start(job, step)
        return free

    def _enqueue(self, job: Job, place: int) -> None:
        job.least_room = job.length - job.prefix
        self.queue.insert(place, job)
        self.queued_tokens += job.length
        insort(self._least_rooms, job.least_room)

    def _start(self, job: Job, step: int) -> None:
        self.queue.remove(job)
        self.queued_tokens -= job.length
        job.start = step
        job.end = step + job.remaining
        job.offset = job.length - step
        self.offset += job.offset
        self.running[job.number] = job
        insort(self._by_end, job, key=_BY_END)

    def _release(self, job: Job, step: int) -> None:
        self.stretches.append(job.stretch(step))
        self.offset -= job.offset
        del self.running[job.number]
        self._by_end.remove(job)
        members = self._groups[job.group]
        if len(members) > 1:
            stops_sharing = members[1] if members[0] is job else job
            self._shared -= stops_sharing.prefix
        if members:
            members.remove(job)
