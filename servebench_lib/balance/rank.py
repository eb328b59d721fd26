"""One rank's scheduler, which acts only at the steps where something changes.

Between two such events every running request grows by one token a step, so totals are kept as
`offset + step × running` and need no update.
"""

import heapq

NEVER = 1 << 62
Run = tuple[int, int, int, int, bool]  # request, first step, step after its last, offset, finished


class Job:
    __slots__ = ("ends", "floor", "group", "index", "left", "length", "offset", "prefix", "since")

    def __init__(self, index: int, length: int, output: int, group: int, prefix: int) -> None:
        self.index, self.length, self.left = index, length, output or 1
        self.group, self.prefix = group, prefix if group >= 0 else 0
        self.floor = length - self.prefix  # the least room in which it could start
        self.since = self.ends = self.offset = -1


class Rank:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.queue: list[Job] = []
        self.running: dict[int, Job] = {}  # in order of starting
        self.runs: list[Run] = []
        self.next_step = NEVER
        self.offset = self.queued_tokens = 0
        self._groups: dict[int, list[Job]] = {}
        self._shared = 0  # prefix tokens that the running requests need not hold twice
        self._endings: list[tuple[int, int]] = []
        self._least_floor = NEVER  # never above the smallest floor in the queue

    def add(self, job: Job, step: int) -> None:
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

    def close(self, step: int) -> list[Run]:
        """Every run, those still going at `step` included."""
        going = [(j.index, j.since, min(j.ends, step), j.offset, j.ends <= step) for j in self.running.values()]
        return self.runs + going

    def _walk(self, step: int, free: int) -> tuple[int, bool]:
        started, groups, look_again = [], self._groups, False
        # The inner test runs for every queued request, so it is one comparison.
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
        for job in started:
            self.queue.remove(job)
            self.queued_tokens -= job.length
            job.since, job.ends, job.offset = step, step + job.left, job.length - step
            self.offset += job.offset
            self.running[job.index] = job
            heapq.heappush(self._endings, (job.ends, job.index))
        return free, look_again

    def _leave(self, job: Job, step: int, finished: bool) -> None:
        del self.running[job.index]
        self.offset -= job.offset
        self.runs.append((job.index, job.since, step, job.offset, finished))
        if job.group >= 0:
            members = self._groups[job.group]
            if len(members) == 1:
                del self._groups[job.group]
            else:  # the earliest member holds the prefix, and the next takes it over
                self._shared -= members[1].prefix if members[0] is job else job.prefix
                members.remove(job)
