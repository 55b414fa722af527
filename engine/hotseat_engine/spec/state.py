"""What a layer keeps of a sequence from one step to the next."""

from typing import TypeAlias

from msgspec import Struct

from hotseat_kernels import BLOCK_SIZE


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


class PagedKV(Struct, frozen=True, kw_only=True):
    """Keys and values, in blocks of BLOCK_SIZE tokens. Layers whose states are equal form one cache group."""

    kv_heads: int
    head_size: int
    window: int = 0
    """How many keys a query sees, its own included, or 0 for all. Blocks behind the window are freed."""
    latent_size: int = 0
    """If set, a value is this many first elements of its key, and takes no room of its own."""

    def block_bytes(self, item_bytes: int) -> int:
        return (1 if self.latent_size else 2) * self.kv_heads * self.head_size * BLOCK_SIZE * item_bytes

    def first_block(self, position: int) -> int:
        """The index of the earliest block that the query at `position` reads."""
        return max(position + 1 - self.window, 0) // BLOCK_SIZE if self.window else 0

    def max_blocks(self, length: int, step_tokens: int) -> int:
        """The most blocks that a sequence of `length` tokens needs at once, if a step computes `step_tokens`."""
        if not self.window:
            return blocks_for(length)
        # The window rarely starts where a block does, which costs one more.
        return min(blocks_for(length), blocks_for(self.window - 1 + step_tokens) + 1)


class RecurrentState(Struct, frozen=True, kw_only=True):
    """A convolution's last inputs and a matrix for each head, in float32. The size is the same for any context."""

    channels: int
    width: int
    heads: int
    key_size: int
    value_size: int

    @property
    def slot_bytes(self) -> int:
        return 4 * (self.channels * (self.width - 1) + self.heads * self.key_size * self.value_size)


class SharedKV(Struct, frozen=True, kw_only=True):
    """The layer keeps nothing, and reads the keys and values of an earlier one."""

    layer: int


LayerState: TypeAlias = PagedKV | RecurrentState | SharedKV
