"""One rank's adapters on its device, each under a small number."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from hotseat_engine.spec.sharding import Shard
from hotseat_kernels.interface import Adapters, Kernels, LowRank

SOFT_PROMPT = "soft_prompt"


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
        """`tensors` has a soft prompt, or the pairs MODULE@START.down and .up. With none, the number is freed."""
        kernels = self._kernels
        if not tensors:
            self.soft_prompts.pop(number, None)
            self._updates.pop(number, None)
        elif SOFT_PROMPT in tensors:
            self.soft_prompts[number] = tensors[SOFT_PROMPT].to(kernels.device, kernels.activation_dtype, copy=True)
        else:
            updates = defaultdict(list)
            for module, start, down, up in self._own_parts(tensors):
                updates[module].append(kernels.pack_low_rank(start, down, up))
            self._updates[number] = updates
        self.count = max((*self._updates, *self.soft_prompts), default=-1) + 1
        by_number = [self._updates.get(each, {}) for each in range(self.count)]
        self.modules = {
            module: kernels.pack_adapters([each.get(module, ()) for each in by_number])
            for module in set().union(*by_number)
        }

    def _own_parts(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, int, Tensor, Tensor]]:
        """Each update, cut as its layer is."""
        shard = self._shard
        for name in (name.removesuffix(".down") for name in tensors if name.endswith(".down")):
            module, first = name.split("@")
            if not (shard.is_first_stage if module == "head" else int(module.split(".")[0]) in shard.layers):
                continue
            start, down, up = int(first), tensors[f"{name}.down"], tensors[f"{name}.up"]
            if (columns := shard.columns(module)) is not None:
                down = down[:, columns.start : columns.stop]
            if (rows := shard.rows(module)) is not None:
                own = torch.cat([torch.arange(each.start, each.stop) for each in rows]) - start
                start, up = int((own < 0).sum()), up[own[(own >= 0) & (own < len(up))]]
            if len(up):
                yield module, start, down, up
