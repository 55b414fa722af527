"""The memory that an adapter takes, from the shapes of its tensors."""

import math
from collections.abc import Mapping

from torch import Tensor

from hotseat_engine.adapters.loaded import SOFT_PROMPT, own_updates
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.spec.sharding import Shard

# The back ends pad a factor's rank and outputs to a multiple of this, at most.
_PADDING = 16


def loaded_bytes(tensors: Mapping[str, Tensor], prepared: Prepared) -> int:
    """On the rank that holds the most of the adapter. The tensors are as `convert` makes them."""
    plan = prepared.plan
    if SOFT_PROMPT in tensors:
        return tensors[SOFT_PROMPT].nbytes
    # On a CPU, only the cpu back end keeps weights in 16 bits.
    is_16_bit = plan.dtype != "float32" and (plan.device == "cuda" or plan.backend in ("auto", "cpu"))

    def num_values(rank: int) -> int:
        updates = own_updates(Shard(prepared.config, plan.tensor_size, plan.stages, rank), tensors)
        return sum(_padded(len(down)) * (down.shape[1] + _padded(len(up))) for _, _, down, up in updates)

    return max(map(num_values, range(plan.ranks))) * (2 if is_16_bit else 4)


def _padded(size: int) -> int:
    return math.ceil(size / _PADDING) * _PADDING
