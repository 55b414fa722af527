"""One rank's adapters on its device, each under a small number."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.sharding import Shard
from hotseat_kernels.interface import Adapters, Kernels, LowRank

SOFT_PROMPT = "soft_prompt"


def factor_names(key: str, first_row: int) -> tuple[str, str]:
    """The names of A and of the scaled B, for an update of a weight's outputs from `first_row` on."""
    return f"{key}@{first_row}.down", f"{key}@{first_row}.up"


def dummy_lora(config: ModelConfig) -> dict[str, Tensor]:
    """An adapter of zeros to warm kernels up with. It is on the head, and on one weight of each layer."""
    first_in_layer = {weight.layer: weight for weight in reversed(config.lora_targets().values())}
    tensors = {}
    for weight in first_in_layer.values():
        down, up = factor_names(weight.key, 0)
        tensors[down], tensors[up] = torch.zeros(1, weight.shape[1]), torch.zeros(min(weight.shape[0], 64), 1)
    return tensors


class LoadedAdapters:
    def __init__(self, kernels: Kernels, shard: Shard) -> None:
        self.modules: dict[str, Adapters] = {}
        """For each linear layer that some adapter changes, the updates of all."""
        self.count = 0
        self.soft_prompts: dict[int, Tensor] = {}
        self._kernels, self._shard = kernels, shard
        self._updates: dict[int, Mapping[str, list[LowRank]]] = {}

    def is_low_rank(self, number: int) -> bool:
        return number in self._updates

    def put(self, number: int, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` has a soft prompt, or LoRA factors under their `factor_names`. With none, the number is freed."""
        kernels = self._kernels
        if not tensors:
            self.soft_prompts.pop(number, None)
            self._updates.pop(number, None)
        elif SOFT_PROMPT in tensors:
            self.soft_prompts[number] = tensors[SOFT_PROMPT].to(kernels.device, kernels.activation_dtype, copy=True)
        else:
            updates = defaultdict(list)
            for key, start, down, up in own_updates(self._shard, tensors):
                updates[key].append(kernels.pack_low_rank(start, down, up))
            self._updates[number] = updates
        self.count = max((*self._updates, *self.soft_prompts), default=-1) + 1
        self.pack_modules()

    def pack_modules(self) -> None:
        """Makes `modules` anew. They may hold the addresses of the adapters' weights, so call it when those move."""
        by_number = [self._updates.get(each, {}) for each in range(self.count)]
        self.modules = {
            module: self._kernels.pack_adapters([each.get(module, ()) for each in by_number])
            for module in set().union(*by_number)
        }


def own_updates(shard: Shard, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, int, Tensor, Tensor]]:
    """Each update of a weight that the shard's rank holds, sharded as the weight is."""
    targets = shard.config.lora_targets()
    for place in dict.fromkeys(name.rpartition(".")[0] for name in tensors):
        key, _, first_row = place.partition("@")
        weight, start = targets[key], int(first_row)
        if not (shard.is_first_stage if weight.layer is None else weight.layer in shard.layers):
            continue
        down, up = (tensors[name] for name in factor_names(key, start))
        if (columns := shard.columns(weight)) is not None:
            down = down[:, columns.start : columns.stop]
        if (rows := shard.rows(weight)) is not None:
            # These are the rank's rows, counted from the update's first.
            own = torch.cat([torch.arange(each.start, each.stop) for each in rows]) - start
            start, up = int((own < 0).sum()), up[own[(own >= 0) & (own < len(up))]]
        if len(up):
            yield key, start, down, up
