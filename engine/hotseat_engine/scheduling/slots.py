"""A pool of state slots, in which a snapshot that is more likely to be wanted outlives the others."""

from collections import OrderedDict
from enum import Enum

from hotseat_engine.scheduling.blocks import BlockPool


class Worth(Enum):
    """How likely a snapshot is to be wanted. Its lifetime is this value times the size of the pool."""

    LOW = 0.0
    MEDIUM = 0.125
    HIGH = 0.625


class SlotPool(BlockPool):
    """Each snapshot has a deadline by the `clock`, and the earliest is evicted first.

    By recency alone, the many snapshots of low worth would evict every chat between its turns. By worth alone, the pool
    would fill with chats that have ended.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.clock = 0
        """The caller adds one for each sequence that it admits."""
        # By worth, each snapshot's deadline, earliest first.
        self._deadlines: dict[Worth, OrderedDict[int, float]] = {worth: OrderedDict() for worth in Worth}

    def has_room_for(self, worth: Worth) -> bool:
        """Whether a slot is free, and has no snapshot that should outlive a new one of this worth."""
        return bool(self._blank) or (self.num_free > 0 and self._deadline(self._victim()) < self._new_deadline(worth))

    def renew(self, slot: int, worth: Worth) -> None:
        """Gives a snapshot a new lifetime, unless more is left of the one that it has."""
        if self._new_deadline(worth) > self._deadline(slot):
            self.set_worth(slot, worth)

    def set_worth(self, slot: int, worth: Worth) -> None:
        """Call it for every slot that is published. It does nothing to a slot whose snapshot has been evicted."""
        if slot in self._hash_of:
            self._forget(slot)
            self._deadlines[worth][slot] = self._new_deadline(worth)

    def _new_deadline(self, worth: Worth) -> float:
        return self.clock + worth.value * self.size

    def _deadline(self, slot: int) -> float:
        return next(deadlines[slot] for deadlines in self._deadlines.values() if slot in deadlines)

    def _victim(self) -> int:
        firsts = (next(filter(self._evictable.__contains__, slots), None) for slots in self._deadlines.values())
        return min((slot for slot in firsts if slot is not None), key=self._deadline)

    def _evict(self, block: int) -> int:
        self._forget(block)
        return super()._evict(block)

    def _forget(self, slot: int) -> None:
        for deadlines in self._deadlines.values():
            deadlines.pop(slot, None)
