"""The event loop that engines and links share, and the request that moves between them."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Callback = Callable[[Any], None]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callback, Any]] = []
        self._order = itertools.count()

    def at(self, time: float, callback: Callback, argument: Any) -> None:
        heapq.heappush(self._events, (time, next(self._order), callback, argument))

    def after(self, seconds: float, callback: Callback, argument: Any) -> None:
        if seconds > 0:
            self.at(self.now + seconds, callback, argument)
        else:
            callback(argument)

    def run(self, until: float = math.inf) -> None:
        """Play the events up to that time, or all."""
        events = self._events
        pop = heapq.heappop
        while events and events[0][0] <= until:
            self.now, _, callback, argument = pop(events)
            callback(argument)
        self.now = until


@dataclass(slots=True, eq=False)
class Job:
    """A request on its way."""

    index: int
    tokens: float  # its context: the prompt, and after a preemption the output so far
    uncomputed: float  # of those
    steps: int  # still to decode, as of its last admission
    reserved: float  # KV tokens, on an engine whose memory does not grow; 0 if it counts towards no limit
    prefill_factor: float
    prefill_worker: int
    decode_worker: int
    session: int
    reusable: float  # the most that it can find of its session's history
    blocks: Sequence[int] = ()
    found: float = math.nan  # in the prefix cache, at its first admission
    reload_s: float = 0.0  # for what it found in host memory, at its last admission
    has_memory: bool = False
    held: float = 0.0  # KV tokens, as of its last admission
    made: int = 0  # output tokens that a preemption has added to `tokens`
    queued_at: float = 0.0
    last_step: int = -1  # the engine's count of decode steps when it will be done; -1 unless it is decoding
    first: float = math.nan
