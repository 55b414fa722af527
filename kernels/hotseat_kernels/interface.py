"""What every back end provides.

Activations are one row per token, with the tokens of all sequences laid end to end. They have the back end's
`activation_dtype`. Their last dimension is contiguous, but rows may be strided: q, k and v are slices of one matrix.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from hotseat_kernels import sampling
from hotseat_kernels.quantized import Weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "identity", "clamped_swiglu"]
"""relu2 is the square of ReLU. clamped_swiglu is only for gated experts: with the gate g at most `limit`, and
the other half u within ±`limit`, it gives g * sigmoid(1.702 * g) * (u + 1)."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight matrix, in the layout of the back end that packed it."""

    data: Tensor
    out_features: int
    in_features: int


@dataclass(frozen=True, slots=True)
class Experts:
    """One matrix for each expert or head, all of one shape and format. A back end may add a layout of its own."""

    matrices: tuple[Matrix, ...]


@dataclass(frozen=True, slots=True)
class Mixture:
    """One layer's experts, and how a row chooses among them. The tensors are float32."""

    up: Experts
    down: Experts
    activation: Activation
    top_k: int
    renormalize: bool
    """The weights of a row's chosen experts are scaled to add up to 1."""
    gated: bool = True
    limit: float = 0.0
    """For clamped_swiglu."""
    up_bias: Tensor | None = None
    """[experts, outputs], as is `down_bias`."""
    down_bias: Tensor | None = None
    sigmoid: bool = False
    """An expert's weight is the sigmoid of its score, and not the softmax of the row's scores."""
    choice_bias: Tensor | None = None
    """[experts], only with `sigmoid`. It is added to the weights for choosing, but not for mixing."""
    groups: int = 1
    """Only with `sigmoid`. Neighbouring experts form this many groups, each rated by the sum of its best two."""
    top_groups: int = 1
    """Only the experts of this many best groups can be chosen."""
    scales: Tensor | None = None
    """[experts]. Multiplies the weights, after `renormalize`."""
    weights_inputs: bool = False
    """As in Llama 4, a weight multiplies the expert's input, and not its output."""


@dataclass(frozen=True, slots=True)
class LowRank:
    """A LoRA update, which adds x @ down.T @ up.T to a linear layer's outputs from `start` on."""

    start: int
    down: Matrix
    up: Matrix


@dataclass(frozen=True, slots=True)
class Adapters:
    """Each adapter's updates to one linear layer. An adapter may have none, and its updates share no outputs."""

    updates: tuple[tuple[LowRank, ...], ...]


@dataclass(frozen=True, slots=True)
class Routes:
    """Which adapter each row has. A back end may add the rows of each adapter."""

    choices: Tensor
    """int32 [rows], with -1 for none."""


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's keys and values, in the layout of the back end that made it. Unwritten slots may hold anything."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True, slots=True)
class Rotation:
    """RoPE, which rotates the first n elements of each head, pairing element i with element i + n / 2."""

    positions: Tensor
    """int32 [tokens]."""
    table: Tensor
    """float32 [positions, n]: each row's cosines, then its sines."""
    interleaved: bool = False
    """Element 2i is paired with element 2i + 1 instead."""


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMSNorm of each head, with float32 weights of [head_size]."""

    queries: Tensor
    keys: Tensor | None
    """None if the call has no keys."""
    eps: float
    values: bool = False
    """The values are normalised too, with no weight."""


@dataclass(frozen=True, slots=True)
class Sequences:
    """Where each sequence of a step lies among the rows and in the cache. The tensors are int32.

    A step may be padded: its last sequences may have no rows, and its last rows may belong to no sequence.
    """

    query_starts: Tensor
    """[sequences + 1]: sequence i has the rows query_starts[i] to query_starts[i + 1]."""
    context_lens: Tensor
    """[sequences]: how many tokens each has in the cache, counting this step's rows, which are the last of them."""
    block_starts: Tensor
    """[sequences]: where each one's block table begins in `blocks`."""
    blocks: Tensor
    """Each sequence's blocks in order. Those past its context, or behind the window of all its rows, are never read."""
    max_query_len: int
    """An upper bound on any sequence's rows, kept on the host so that no kernel launch has to read it from a GPU."""


@dataclass(frozen=True, slots=True)
class Attention:
    """The settings of one layer's attention."""

    scale: float
    window: int = 0
    """The sliding window. If set, a query sees only this many keys, its own being the last."""
    cap: float = 0.0
    """The soft cap. If set, a scaled score s becomes cap * tanh(s / cap)."""
    causal: bool = True
    """If not, a query sees the later keys too, and a window reaches as far ahead as it does back."""
    chunked: bool = False
    """Only if causal. The window does not slide: a query sees the keys from the last multiple of `window` on."""
    sinks: Tensor | None = None
    """float32 [heads]: one more score in each head's softmax, whose value is zero."""
    position_bias: Tensor | None = None
    """float32 [heads, 2 * reach + 1]. A scaled score gets the column reach + the key's position - the query's, before
    the cap. Keys that are further away get the first or the last column."""


@dataclass(frozen=True, slots=True)
class States:
    """One recurrent layer's states, in the layout of the back end that made them. Each slot holds one state."""

    inputs: Tensor
    """The convolution's last inputs, in float32."""
    matrices: Tensor
    """A float32 matrix of keys by values for each head."""


@dataclass(frozen=True, slots=True)
class StateSlots:
    """Where each sequence of a step finds its state, and where states are kept. The tensors are int32.

    A sequence may store to its own source. No slot is stored to twice in a step, or by one sequence while it is
    another's source. A step may be padded as `Sequences` says.
    """

    query_starts: Tensor
    sources: Tensor
    """[sequences]: the slot of the state before its first row, or -1 for a state of zeros."""
    targets: Tensor
    """[rows]: the slot that gets the state after this row, or -1 for none."""
    max_query_len: int


@dataclass(frozen=True, slots=True)
class Recurrence:
    """The settings of a gated delta rule or Mamba-2 layer. The tensors are float32 [heads]."""

    rates: Tensor
    """Negative. Each token multiplies the state by exp(rate * step)."""
    step_bias: Tensor
    step_range: tuple[float, float] = (0.0, math.inf)
    """A token's step is softplus(its input + step_bias), clamped to this range."""
    skip: Tensor | None = None
    """Mamba-2's D: this multiple of a token's value is added to its output."""


class Kernels(ABC):
    """A back end, bound to a device and to the type that weights are kept in. No method waits for a GPU."""

    name: ClassVar[str]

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
    def pack(self, weight: Weight) -> Matrix:
        """Copy a [out_features, in_features] matrix from the CPU or the device.

        Floats of any type are rounded to `dtype`. A quantized matrix stays quantized, except in the reference back end.
        """

    @abstractmethod
    def pack_int8(self, weight: Tensor) -> Matrix:
        """Like `pack`, but quantizes floats as `hotseat_kernels.int8` does."""

    def pack_experts(self, matrices: Sequence[Matrix]) -> Experts:
        return Experts(tuple(matrices))

    def pack_low_rank(self, start: int, down: Tensor, up: Tensor) -> LowRank:
        """`down` is floats of [rank, in_features], and `up` of [outputs, rank]."""
        return LowRank(start, self.pack(down), self.pack(up))

    def pack_adapters(self, updates: Sequence[Sequence[LowRank]]) -> Adapters:
        """Copies no weights. An adapter's index in `updates` is its number."""
        return Adapters(tuple(map(tuple, updates)))

    def record(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        """Runs `work`. Returns its result, and a function that replays its kernel calls on their inputs' new values.

        The work may make views, but must compute with kernels alone. The caller keeps its inputs alive. The result is
        valid until the next recording or replay, of this work or another.
        """
        result = work()

        def repeat() -> None:
            result.copy_(work())

        return result, repeat

    def end_recordings(self) -> None:  # noqa: B027
        """Frees the device memory of all recordings, even those still referred to. None may be replayed afterwards."""

    def release_memory(self) -> None:
        """Ends all recordings and frees all scratch space. The back end stays usable, and can record again."""
        self.end_recordings()

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """A copy of the rows at these int32 indices."""
        return x.index_select(0, rows)

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias."""

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        """x @ weight.T as float32."""
        return self.linear(x, weight).float()

    def route(self, choices: Tensor, count: int) -> Routes:
        """Prepares each row's choice among `count` adapters for `add_low_rank`. Call it once a step."""
        return Routes(choices)

    @abstractmethod
    def add_low_rank(self, out: Tensor, x: Tensor, adapters: Adapters, routes: Routes) -> None:
        """To `out`, which `linear` or `logits` made of x, add the updates of each row's adapter."""

    @abstractmethod
    def mix_experts(self, x: Tensor, scores: Tensor, mixture: Mixture) -> Tensor:
        """For each row, the weighted sum of down(activation of up(x)) over the `top_k` experts that it chooses.

        The scores may be float32. A tie goes to the first expert or group. NaN in one row affects no other row.
        """

    @abstractmethod
    def linear_by_head(self, x: Tensor, weights: Experts) -> Tensor:
        """Multiplies each head of x, [tokens, heads, size], by its own float matrix. The result is contiguous.

        A head's elements past the matrix's inputs are copied, and follow its outputs.
        """

    @abstractmethod
    def embed(self, ids: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        """The rows of `weight` at the int32 indices `ids`, times `scale`.

        The matrix is packed as for `linear`, so that tied embeddings are stored once. It comes from `pack_int8`, or
        from `pack` with floats.
        """

    @abstractmethod
    def add_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, centre: bool
    ) -> Tensor:
        """Add x to `residual` in place, and return the normalised sum: LayerNorm if `centre`, else RMSNorm.

        The weight and the bias are float32.
        """

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """activation(x), or if `gated`, the activation of each row's first half times its second half."""

    @abstractmethod
    def gate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        """activation(gate) * x. The gate has the shape of x, or one column."""

    @abstractmethod
    def combine(self, x: Tensor, x_scale: float, y: Tensor | None = None, y_scale: float = 1.0) -> Tensor:
        """x * x_scale + y * y_scale, as a new tensor."""

    @abstractmethod
    def group_norm(self, x: Tensor, weight: Tensor, group: int, eps: float) -> Tensor:
        """RMSNorm of each run of `group` elements in a row, times a float32 weight that is as long as the row."""

    @abstractmethod
    def new_cache(self, num_blocks: int, kv_heads: int, head_size: int) -> KVCache:
        """Room for `num_blocks` blocks of BLOCK_SIZE tokens."""

    @abstractmethod
    def new_latent_cache(self, num_blocks: int, latent_size: int, head_size: int) -> KVCache:
        """A cache with one KV head, whose value is the first `latent_size` elements of its key. It is stored once."""

    @abstractmethod
    def write_latent(
        self, cache: KVCache, queries: Tensor, keys: Tensor, slots: Tensor, rotation: Rotation, norm: Tensor, eps: float
    ) -> None:
        """`write_kv` for a latent cache. Queries are [tokens, heads, head_size], and keys [tokens, head_size].

        The latent part of a key gets RMSNorm with the float32 weight `norm`. The rest of it, and of each query, is
        rotated.
        """

    @abstractmethod
    def write_kv(
        self,
        cache: KVCache,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        slots: Tensor,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
    ) -> None:
        """Normalise and rotate the queries in place, and the keys, which may be overwritten. Store keys and values.

        Each is [tokens, its heads, head_size]. A slot is int32: block * BLOCK_SIZE + offset, or -1 to store nothing.
        The values may be overwritten too. A layer that reads another's cache gives no keys and no values.
        """

    @abstractmethod
    def attention(self, queries: Tensor, cache: KVCache, sequences: Sequences, kind: Attention) -> Tensor:
        """Attention of queries, [tokens, heads, head_size], over a cache that already holds their own keys.

        Neighbouring query heads share a KV head. The result is contiguous, [tokens, heads, a value's size]. Padding
        rows may hold anything.
        """

    @abstractmethod
    def new_states(
        self, num_slots: int, channels: int, width: int, heads: int, key_size: int, value_size: int
    ) -> States:
        """Room for the states of a layer whose convolution has this `width`. Unwritten slots may hold anything."""

    @abstractmethod
    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, states: States, slots: StateSlots) -> Tensor:
        """SiLU of each channel's causal convolution along its sequence. Padding rows may hold anything.

        The weight is float32 [width, channels], with the token's own tap last. The bias is float32.
        """

    @abstractmethod
    def recur(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        rule: Recurrence,
        states: States,
        slots: StateSlots,
    ) -> Tensor:
        """For each token and head, decays the state S, adds a value to it under the key k, and reads it with the query.

        With `betas` it is the gated delta rule. Queries and keys are scaled to length 1, the queries also by
        key_size ** -0.5, and what is added is sigmoid(beta) * (value - k @ S). Without, it is Mamba-2, and what is
        added is step * value.

        Queries and keys are [tokens, key heads, key_size], and neighbouring heads share a key head. Values are
        [tokens, heads, value_size], as is the contiguous result. Steps and betas are [tokens, heads]. Padding rows may
        hold anything.
        """

    def sample(self, logits: Tensor, settings: Tensor) -> Tensor:
        """An int32 token for each float32 row, as `hotseat_kernels.sampling` defines."""
        return sampling.sample(logits, settings)
