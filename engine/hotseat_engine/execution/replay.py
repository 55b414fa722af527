"""Small steps spend more time in Python than in kernels. So their kernel calls are recorded once, and then repeated.

A CPU's recordings are quick to make and its padding is dear, so each shape gets its own. A CUDA graph is the other way
round, so steps are padded to a few shapes.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from hotseat_engine.execution.layout import Shape
from hotseat_engine.spec.plan import Plan
from hotseat_kernels import BLOCK_SIZE
from hotseat_kernels.interface import Kernels

# In a step of more tokens than these, the Python between kernels no longer counts.
_MOST_EXACT_TOKENS = 64
MOST_PADDED_TOKENS = 512
_MOST_RECORDINGS = 128


def padded_shape(shape: Shape, plan: Plan) -> Shape | None:
    """Decode steps are padded by a quarter at most, once they have 32 rows. Others go to a multiple of 64."""
    if shape.max_query_len == 1:
        power = 1 << (shape.tokens - 1).bit_length()
        unit = min(power, max(8, power // 8))
    else:
        unit = 32 if shape.tokens <= 32 else 64
    tokens = min(-(-shape.tokens // unit) * unit, plan.max_num_batched_tokens)
    rows = min(tokens, plan.max_num_seqs)
    if not shape.tokens <= tokens <= MOST_PADDED_TOKENS or shape.outputs > rows:
        return None
    return Shape(rows, rows, rows, 1) if shape.max_query_len == 1 else Shape(tokens, rows, rows, tokens)


def padded_shapes(plan: Plan) -> list[Shape]:
    """All of them, largest first, so that the others' graphs find room in its memory."""
    most = min(MOST_PADDED_TOKENS, plan.max_num_batched_tokens)
    decodes = [Shape(rows, rows, rows, 1) for rows in range(1, min(most, plan.max_num_seqs) + 1)]
    prompts = [Shape(tokens, 1, 1, tokens) for tokens in range(2, most + 1)]
    return sorted({padded for shape in decodes + prompts if (padded := padded_shape(shape, plan))}, reverse=True)


class Recordings:
    def __init__(self, kernels: Kernels, plan: Plan) -> None:
        self._kernels, self._plan = kernels, plan
        self._made: OrderedDict[tuple[Shape, bool], tuple[Tensor, Callable[[], None]]] = OrderedDict()
        rows = MOST_PADDED_TOKENS if plan.replay == "padded" else _MOST_EXACT_TOKENS
        each_sequence = -(-plan.max_model_len // BLOCK_SIZE) + 3
        size = Shape(rows, rows, rows, rows).size() + min(rows, plan.max_num_seqs) * each_sequence
        self.inputs = torch.zeros(size, dtype=torch.int32, device=kernels.device)
        """Every recording reads its step from the start of this."""

    def shape_for(self, shape: Shape) -> Shape | None:
        """That of the recording which runs such a step, if one does."""
        if self._plan.replay == "padded":
            return padded_shape(shape, self._plan)
        if self._plan.replay == "exact" and shape.tokens <= _MOST_EXACT_TOKENS:
            return shape._replace(max_query_len=shape.tokens)
        return None

    def run(self, shape: Shape, has_lora: bool, work: Callable[[], Tensor]) -> Tensor:
        """What `work` gives, valid until the next call. Only the first of its kind is called."""
        key = (shape, has_lora)
        if key in self._made:
            self._made.move_to_end(key)
            self._made[key][1]()
        else:
            self._made[key] = self._kernels.record(work)
        if len(self._made) > _MOST_RECORDINGS:
            self._made.popitem(last=False)
        return self._made[key][0]

    def forget_lora(self) -> None:
        """For when the adapters change, whose addresses the recordings hold."""
        for key in [key for key in self._made if key[1]]:
            del self._made[key]
