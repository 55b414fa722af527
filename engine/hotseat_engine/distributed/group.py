"""The tensors that ranks exchange: over NCCL between GPUs, and over Gloo between CPU processes."""

from contextlib import ExitStack
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from hotseat_engine.spec.sharding import Shard

# This is long because a rank may wait for another's download. The executor notices a dead rank at once, by its socket.
_TIMEOUT = timedelta(hours=1)


class Group:
    """One rank's collectives. With no store, the rank is alone and they do nothing. A process has one at a time."""

    def __init__(self, shard: Shard, device: torch.device, store: Store | None = None) -> None:
        self.shard, self.device = shard, device
        self.users = ExitStack()
        """Callbacks that run before the group is destroyed, such as freeing CUDA graphs that hold its collectives."""
        self._size = shard.tensor_size * shard.stages
        self._stage_group: dist.ProcessGroup | None = None
        if store is None:
            assert self._size == 1
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=shard.rank, world_size=self._size, timeout=_TIMEOUT)
        if shard.tensor_size > 1:
            self._stage_group = dist.new_subgroups(shard.tensor_size, timeout=_TIMEOUT)[0]  # type: ignore[no-untyped-call]

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums x in place over the tensor-parallel ranks of this pipeline stage."""
        if self._stage_group is not None and x.numel():
            dist.all_reduce(x, group=self._stage_group)
        return x

    def all_gather_columns(self, x: Tensor, width: int) -> Tensor:
        """Concatenates the matrices of this stage's ranks, to `width` columns in all."""
        if self._stage_group is None:
            return x
        if not len(x):
            return x.new_empty(0, width)
        own = F.pad(x, (0, -(-width // self.shard.tensor_size) - x.shape[1]))
        parts = [torch.empty_like(own) for _ in range(self.shard.tensor_size)]
        dist.all_gather(parts, own, group=self._stage_group)
        return torch.cat(parts, 1)[:, :width].contiguous()

    def send_to_next_stage(self, x: Tensor) -> None:
        """The last stage sends to the first."""
        if x.numel():
            dist.send(x, (self.shard.rank + self.shard.tensor_size) % self._size)

    def receive_from_previous_stage(self, into: Tensor) -> Tensor:
        if into.numel():
            dist.recv(into, (self.shard.rank - self.shard.tensor_size) % self._size)
        return into

    def broadcast(self, x: Tensor) -> None:
        """Overwrites x with rank 0's, on the ranks of the first stage."""
        if self._stage_group is not None and self.shard.is_first_stage:
            dist.broadcast(x, 0, group=self._stage_group)

    def min_over_ranks(self, number: int) -> int:
        if self._size == 1:
            return number
        numbers = torch.tensor([number], device=self.device)
        dist.all_reduce(numbers, dist.ReduceOp.MIN)
        return int(numbers)

    def close(self) -> None:
        self.users.close()
        if self._size > 1 and dist.is_initialized():
            if self.device.type == "cuda":
                # Destroying the group in the usual way would wait for ranks that are gone.
                dist.distributed_c10d._abort_process_group()
            else:
                dist.destroy_process_group()
