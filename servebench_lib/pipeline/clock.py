"""One event loop for all stages, since they feed each other, and the queues that run on it."""

import bisect
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from ..core.stats import Array
from .run import DECODE_WORKER, Run

Enter = Callable[[int], None]  # takes a request, by its index, at the clock's present time


class World:
    """What the stages share while requests are played through them. Rows not `offloaded` are served in place."""

    def __init__(self, rows: Run, noise: dict[str, Array], rng: np.random.Generator) -> None:
        self.rows, self.rng = rows, rng
        self.noise = noise  # for the part that a server's own cost goes to, a factor a request
        self.now = -np.inf
        self.listeners: dict[str, list[Enter]] = defaultdict(list)
        self.busy_s: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))  # by resource and lane
        self._events: list[tuple[float, int, Enter, int]] = []
        self._order = itertools.count()

    def at(self, time: float, enter: Enter, index: int) -> None:
        heapq.heappush(self._events, (time, next(self._order), enter, index))

    def delayed(self, seconds: Array, onward: Enter) -> Enter:
        delays = seconds.tolist()
        return lambda index: self.at(self.now + delays[index], onward, index)

    def announcing(self, event: str, onward: Enter) -> Enter:
        """Tell the `listeners` of this event about each request on its way onward."""
        listeners = self.listeners[event]

        def enter(index: int) -> None:
            for listener in listeners:
                listener(index)
            onward(index)

        return enter

    def closed_during(self, since: Array, until: Array, worker: Array, onward: Enter) -> Enter:
        """A request that comes within one of its decode worker's periods goes onward at its end."""
        ours, periods = self.rows.workers[DECODE_WORKER].tolist(), defaultdict(list)
        for label, *period in sorted(zip(worker.tolist(), since.tolist(), until.tolist(), strict=True)):
            periods[label].append(period)

        def enter(index: int) -> None:
            own = periods[ours[index]]
            last = bisect.bisect(own, [self.now, np.inf]) - 1
            self.at(max(self.now, own[last][1]) if last >= 0 else self.now, onward, index)

        return enter

    def run(self) -> None:
        while self._events:
            self.now, _, enter, index = heapq.heappop(self._events)
            enter(index)


class Pool:
    """A capacity on each lane, granted first come first served and held until it is released."""

    def __init__(
        self, world: World, name: str, worker: list[int], amount: Array, capacity: float, onward: Enter
    ) -> None:
        self._world, self._onward, self._capacity = world, onward, capacity
        self._worker, self._amount = worker, np.minimum(amount, capacity).tolist()
        self._busy_s = world.busy_s[name]
        self._held: dict[int, float] = defaultdict(float)
        self._waiting: dict[int, deque[int]] = defaultdict(deque)
        self._granted: dict[int, float] = {}

    def enter(self, index: int) -> None:
        self._waiting[self._worker[index]].append(index)
        self._admit(self._worker[index])

    def take(self, index: int) -> None:
        """Hold a share without waiting for it."""
        self._held[self._worker[index]] += self._amount[index]
        self._granted[index] = self._world.now

    def release(self, index: int) -> None:
        if index not in self._granted:
            return
        worker, amount = self._worker[index], self._amount[index]
        self._busy_s[worker] += (self._world.now - self._granted.pop(index)) * amount / self._capacity
        self._held[worker] -= amount
        self._admit(worker)

    def _admit(self, worker: int) -> None:
        waiting = self._waiting[worker]
        while waiting and self._held[worker] + self._amount[waiting[0]] <= self._capacity * (1 + 1e-9):
            self.take(index := waiting.popleft())
            self._onward(index)


def in_turn(world: World, name: str, worker: list[int], need: Array, servers: int, onward: Enter) -> Enter:
    """Each lane has this many servers, which take one request at a time."""

    def leave(index: int) -> None:
        pool.release(index)
        onward(index)

    pool = Pool(world, name, worker, np.ones(len(worker)), servers, world.delayed(need, leave))
    return pool.enter


def side_by_side(world: World, name: str, workers: list[int], need: Array, onward: Enter) -> Enter:
    """The requests in flight on a lane split its speed evenly."""
    needs, busy_s = need.tolist(), world.busy_s[name]
    active: dict[int, list[tuple[float, int]]] = defaultdict(list)
    served: dict[int, float] = defaultdict(float)  # the time that a request in flight all along has had
    updated: dict[int, float] = {}
    due: dict[int, float] = {}

    def catch_up(worker: int) -> None:
        if active[worker]:
            served[worker] += (world.now - updated[worker]) / len(active[worker])
        updated[worker] = world.now

    def plan(worker: int) -> None:
        if active[worker]:
            due[worker] = world.now + max(active[worker][0][0] - served[worker], 0) * len(active[worker])
            world.at(due[worker], finish, worker)

    def finish(worker: int) -> None:
        if active[worker] and due[worker] == world.now:  # otherwise an arrival has moved this end
            catch_up(worker)
            index = heapq.heappop(active[worker])[1]
            plan(worker)
            onward(index)

    def enter(index: int) -> None:
        worker = workers[index]
        catch_up(worker)
        heapq.heappush(active[worker], (served[worker] + needs[index], index))
        busy_s[worker] += needs[index]
        plan(worker)

    return enter
