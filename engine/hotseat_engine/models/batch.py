"""What a model is given for one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from hotseat_kernels.interface import Adapters, KVCache, Sequences


@dataclass(frozen=True, slots=True)
class LoraBatch:
    modules: Mapping[str, Adapters]
    count: int
    choices: Tensor
    """Each token's adapter, or -1."""
    output_choices: Tensor


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's keys and values, and the index of the cache group whose block tables address them."""

    kv: KVCache
    group: int


@dataclass(frozen=True, slots=True)
class Batch:
    """The tensors are int32, with one entry for each token unless said otherwise."""

    tokens: Tensor
    positions: Tensor
    slots: Sequence[Tensor]
    """For each cache group, where the tokens' keys and values go."""
    sequences: Sequence[Sequences]
    """For each cache group, where the sequences' earlier keys and values are."""
    output_rows: Tensor
    """The tokens whose logits are wanted."""
    lora: LoraBatch | None = None
    soft_prompts: Sequence[tuple[int, Tensor]] = ()
    """A first row, and the vectors of a soft prompt that take the place of the embeddings from there."""
