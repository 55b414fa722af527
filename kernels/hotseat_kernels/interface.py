"""What every back end provides.

Activations are one row per token, with the tokens of all sequences laid end to end. They have the back end's
`activation_dtype`. Their last dimension is contiguous, but rows may be strided: q, k and v are slices of one matrix.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix, in the layout of the back end that packed it."""

    data: Tensor
    out_features: int
    in_features: int


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's keys and values, in the layout of the back end that made it. Unwritten slots may hold anything."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True)
class Sequences:
    """Where each sequence of a step lies among the rows and in the cache. The tensors are int32."""

    query_starts: Tensor
    """[sequences + 1]: sequence i has the rows query_starts[i] to query_starts[i + 1], at least one."""
    context_lens: Tensor
    """[sequences]: its tokens in the cache. Its rows are the last of those."""
    block_tables: Tensor
    """[sequences, blocks]: its blocks in order. Entries past its context are never read."""
    max_query_len: int
    """The most rows of one sequence, here so that nobody reads it back from a GPU."""


class Kernels(ABC):
    """A back end, bound to a device and to the type that weights are kept in."""

    name: ClassVar[str]
    can_record: ClassVar[bool] = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        # A CPU has no fast 16-bit arithmetic, so it computes in float32 whatever the weights are.
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype
        # Where queries are float32, float16 is the more exact of the two 16-bit types to keep keys in.
        self.cache_dtype = torch.float16 if device.type == "cpu" and dtype != torch.float32 else dtype

    def describe(self) -> str:
        """The name, and whatever else the log should say of this back end."""
        return self.name

    @abstractmethod
    def pack(self, weight: Tensor) -> Matrix:
        """Copy a [out_features, in_features] CPU tensor of any float type to the device, rounded to `dtype`."""

    @abstractmethod
    def pack_int8(self, weight: Tensor) -> Matrix:
        """Like `pack`, but rounded as `hotseat_kernels.int8` does. Only the cpu back end saves memory by it."""

    def record(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        """Does `work`, and gives its result and a way to repeat its kernel calls on what their inputs then hold.

        The work may make views, but must compute with kernels alone. The caller keeps its inputs alive. The result is
        valid until the next recording or repeat, of this work or another.
        """
        raise NotImplementedError

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """A copy of the rows with these int32 numbers."""
        return x.index_select(0, rows)

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias."""

    @abstractmethod
    def embed(self, ids: Tensor, weight: Matrix) -> Tensor:
        """The rows of `weight` with the int32 numbers `ids`, so that tied embeddings are stored once."""

    @abstractmethod
    def add_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        """Add x to `residual` in place, and return the normalised sum: LayerNorm if `centre`, else RMSNorm."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """activation(x), or if `gated`, the activation of each row's first half times its second half."""

    @abstractmethod
    def rope(self, x: Tensor, positions: Tensor, table: Tensor) -> None:
        """Rotate x, [tokens, heads, head_size], in place, pairing element i with element i + head_size / 2.

        `positions` is int32. `table` is float32 [positions, head_size]: each row's cosines, then its sines.
        """

    @abstractmethod
    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        """Room for `num_blocks` blocks of BLOCK_SIZE tokens."""

    @abstractmethod
    def write_kv(self, cache: KVCache, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """Store keys and values, [tokens, kv_heads, head_size], at the int32 `slots`: block * BLOCK_SIZE + offset."""

    @abstractmethod
    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, scale: float) -> Tensor:
        """Causal attention of queries, [tokens, heads, head_size], over a cache that already holds their own keys.

        Neighbouring query heads share a KV head. The result is contiguous and has the shape of `queries`.
        """
