"""One engine's prefix cache. Running requests share what they can, and the rest stays until its room is needed.

A `BlockCache` knows each prompt's block hashes. A `SessionCache` knows only which session a prompt continues.
"""

import itertools
from collections import OrderedDict
from typing import Protocol

from .clock import Job


class PrefixCache(Protocol):
    """What a scheduler asks of its cache. All amounts are tokens."""

    def found(self, job: Job) -> float:
        """Return the leading tokens of a prompt that are in GPU memory."""

    def reloadable(self, job: Job) -> float:
        """Return the leading tokens of a prompt that are in host memory."""

    def in_use(self, job: Job) -> float:
        """Return the tokens of a prompt that running requests hold, and that so take no more memory."""

    def acquire(self, job: Job) -> None:
        """Let an admitted request use its prefix."""

    def release(self, job: Job) -> None:
        """Keep what a request has computed, as the most recently used."""

    def evict(self, free_tokens: float) -> None:
        """Drop the least recently used tokens that no request holds, until the rest fit."""


class BlockCache:
    """A least-recently-used cache of blocks, with no host tier."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first

    def found(self, job: Job) -> float:
        hits = itertools.takewhile(lambda block: block in self._users or block in self._unused, job.blocks)
        return sum(1 for _ in hits) * self._block_tokens

    def reloadable(self, job: Job) -> float:
        return 0

    def in_use(self, job: Job) -> float:
        return sum(block in self._users for block in job.blocks) * self._block_tokens

    def acquire(self, job: Job) -> None:
        for block in job.blocks:
            self._users[block] = self._users.get(block, 0) + 1
            self._unused.pop(block, None)

    def release(self, job: Job) -> None:
        for block in reversed(job.blocks):  # so that a prompt's first block is the last to be evicted
            users = self._users.pop(block) - 1
            if users:
                self._users[block] = users
            else:
                self._unused[block] = None

    def evict(self, free_tokens: float) -> None:
        while self._unused and len(self._unused) * self._block_tokens > free_tokens:
            self._unused.popitem(last=False)


class _Tier:
    """The leading tokens that are kept of each session. The one that has been idle longest loses its end first."""

    def __init__(self) -> None:
        self.tokens: OrderedDict[int, float] = OrderedDict()
        self._total = 0.0

    def remove(self, session: int) -> None:
        self._total -= self.tokens.pop(session, 0)

    def put(self, session: int, tokens: float) -> None:
        self.remove(session)
        self.tokens[session] = tokens
        self._total += tokens

    def shrink_to(self, room: float) -> None:
        while self.tokens and self._total > room:
            session, tokens = next(iter(self.tokens.items()))
            if tokens <= self._total - room:
                self.remove(session)
            else:
                self.tokens[session] -= self._total - room
                self._total = room


class SessionCache:
    """Sessions' histories beyond a prefix that all share, in GPU memory and in a host tier that also has those."""

    def __init__(self, shared_tokens: float, host_tokens: float) -> None:
        self._shared = shared_tokens
        self._host_tokens = host_tokens
        self._gpu = _Tier()
        self._host = _Tier()
        self._running = 0

    def found(self, job: Job) -> float:
        return min(job.reusable, self._shared + self._gpu.tokens.get(job.session, 0))

    def reloadable(self, job: Job) -> float:
        return min(job.reusable, self._shared + self._host.tokens.get(job.session, 0))

    def in_use(self, job: Job) -> float:
        return self._shared if self._running else 0

    def acquire(self, job: Job) -> None:
        self._running += 1
        self._gpu.remove(job.session)

    def release(self, job: Job) -> None:
        self._running -= 1
        job.reusable = job.tokens - job.uncomputed  # if it was preempted, it may find all that again
        own = max(job.reusable - self._shared, 0)
        self._gpu.put(job.session, own)
        if self._host_tokens:
            self._host.put(job.session, own)
            self._host.shrink_to(self._host_tokens)

    def evict(self, free_tokens: float) -> None:
        self._gpu.shrink_to(free_tokens)
