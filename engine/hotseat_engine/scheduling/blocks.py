"""A pool of blocks or of state slots: how many sequences use each, and which can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

NO_BLOCK = -1
"""Stands in a block table for a block behind the sliding window. Attention never reads it."""


def root_hash(salt: str) -> bytes:
    """The parent of a first block. It is longer than any block's hash, so that no salt can pass for a prefix."""
    return b"root" + hashlib.sha256(salt.encode()).digest()


def block_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by all the tokens up to its end. A collision would leak another user's prompt, so SHA-256."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks in one pool, in order."""

    blocks: list[int]
    first: int = 0
    """The entries before this index are NO_BLOCK."""


class BlockPool:
    """A block is in use, or free. A free block keeps its content, and can be found, until its room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        # A stack, so that memory which was touched before is used again ahead of memory that never was.
        self._blank = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self.by_hash: dict[bytes, int] = {}
        """The full blocks that a prefix hit can use, whether or not they are free."""
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def can_take(self, count: int, shared: Sequence[int] = ()) -> bool:
        return count + sum(block in self._evictable for block in shared) <= self.num_free

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        """The `shared` blocks followed by `count` new ones. Ask `can_take` first."""
        for block in shared:
            self._evictable.pop(block, None)
        blocks = [*shared, *(self._blank.pop() if self._blank else self._evict(self._victim()) for _ in range(count))]
        for block in blocks:
            self._users[block] += 1
        return blocks

    def publish(self, block: int, name: bytes) -> None:
        """Enters a full block in `by_hash`, unless one that is in use has the same content."""
        # A free copy would be evicted before the blocks that follow this one, and make them useless.
        if name in self.by_hash:
            self.discard(self.by_hash[name])
        if name not in self.by_hash:
            self.by_hash[name] = block
            self._hash_of[block] = name

    def discard(self, block: int) -> None:
        """Forgets what a published block holds, unless it is in use."""
        if block in self._evictable:
            self._blank.append(self._evict(block))

    def release(self, blocks: Sequence[int]) -> None:
        # The end of a sequence is evicted first, since a prefix hit has no use for it without the start.
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] > 0:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def _victim(self) -> int:
        return next(iter(self._evictable))

    def _evict(self, block: int) -> int:
        del self._evictable[block]
        del self.by_hash[self._hash_of.pop(block)]
        return block
