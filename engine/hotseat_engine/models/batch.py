"""What a model is given for one step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from hotseat_kernels.interface import Adapters, KVCache, Sequences, States, StateSlots


@dataclass(frozen=True, slots=True)
class LoraBatch:
    modules: Mapping[str, Adapters]
    count: int
    choices: Tensor
    """Each token's adapter, or -1."""
    output_choices: Tensor


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's storage, and the index of the cache group whose numbers address it."""

    stored: KVCache | States
    group: int

    @property
    def kv(self) -> KVCache:
        assert isinstance(self.stored, KVCache)
        return self.stored

    @property
    def states(self) -> States:
        assert isinstance(self.stored, States)
        return self.stored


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

    def state_slots(self, group: int) -> StateSlots:
        """A recurrent group has no block tables, so `block_starts` holds its sources, and `slots` its targets."""
        sequences = self.sequences[group]
        return StateSlots(sequences.query_starts, sequences.block_starts, self.slots[group], sequences.max_query_len)
