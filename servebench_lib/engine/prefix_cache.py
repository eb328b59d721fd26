"""One engine's prefix cache. Running requests share blocks, and the others stay until their room is needed."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence


class PrefixCache:
    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._users: dict[int, int] = {}
        self._unused: OrderedDict[int, None] = OrderedDict()  # the least recently used comes first

    def lookup(self, blocks: Sequence[int]) -> tuple[int, int]:
        """The tokens of a prompt's leading blocks that are cached, and those of them that running requests hold."""
        hits = list(itertools.takewhile(lambda block: block in self._users or block in self._unused, blocks))
        return len(hits) * self._block_tokens, sum(block in self._users for block in hits) * self._block_tokens

    def acquire(self, blocks: Sequence[int]) -> int:
        """Returns the tokens that were held already, and so take no more memory."""
        shared = sum(block in self._users for block in blocks)
        for block in blocks:
            self._users[block] = self._users.get(block, 0) + 1
            self._unused.pop(block, None)
        return shared * self._block_tokens

    def release(self, blocks: Sequence[int]) -> int:
        """Returns the tokens that others still hold. A prompt's first block is the last to be evicted."""
        for block in reversed(blocks):
            if users := self._users.pop(block) - 1:
                self._users[block] = users
            else:
                self._unused[block] = None
        return sum(block in self._users for block in blocks) * self._block_tokens

    def evict(self, free_tokens: float) -> None:
        while self._unused and len(self._unused) * self._block_tokens > free_tokens:
            self._unused.popitem(last=False)
