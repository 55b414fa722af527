"""Small steps spend more time in Python than in kernels. So their kernel calls are recorded once, and then repeated.

On a CPU a recording is quick to make and padding costs time, so each shape gets its own. A CUDA graph is slow to
capture and padding costs a GPU little, so there steps are padded to a few shapes.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from hotseat_engine.execution.layout import Shape
from hotseat_engine.spec.plan import Plan
from hotseat_engine.spec.state import blocks_for
from hotseat_kernels.interface import Kernels

# In a step of more tokens than these, the Python between kernels no longer counts.
_MAX_EXACT_TOKENS = 64
MAX_PADDED_TOKENS = 512
_MAX_RECORDINGS = 128


def padded_shape(shape: Shape, plan: Plan) -> Shape | None:
    """Decode steps are padded by a quarter at most, once they have 32 rows. Others go to a multiple of 64."""
    if shape.max_query_len == 1:
        power = 1 << (shape.tokens - 1).bit_length()
        unit = min(power, max(8, power // 8))
    else:
        unit = 32 if shape.tokens <= 32 else 64
    tokens = min(-(-shape.tokens // unit) * unit, plan.max_num_batched_tokens)
    rows = min(tokens, plan.max_num_seqs)
    if not shape.tokens <= tokens <= MAX_PADDED_TOKENS or shape.outputs > rows:
        return None
    return Shape(rows, rows, rows, 1) if shape.max_query_len == 1 else Shape(tokens, rows, rows, tokens)


def padded_shapes(plan: Plan) -> list[Shape]:
    """Every padded shape, largest first, so that the smaller graphs find room in the largest one's memory."""
    longest = min(MAX_PADDED_TOKENS, plan.max_num_batched_tokens)
    decodes = [Shape(rows, rows, rows, 1) for rows in range(1, min(longest, plan.max_num_seqs) + 1)]
    prompts = [Shape(tokens, 1, 1, tokens) for tokens in range(2, longest + 1)]
    return sorted({padded for shape in decodes + prompts if (padded := padded_shape(shape, plan))}, reverse=True)


class Recordings:
    def __init__(self, kernels: Kernels, plan: Plan) -> None:
        self._kernels, self._plan = kernels, plan
        self._made: OrderedDict[tuple[Shape, bool], tuple[Tensor, Callable[[], None]]] = OrderedDict()
        rows = MAX_PADDED_TOKENS if plan.replay == "padded" else _MAX_EXACT_TOKENS
        # A sequence has a block table in each paged group, and two numbers more if its last token is pending.
        each_sequence = len(plan.cache.groups) * blocks_for(plan.max_model_len) + 2
        size = sum(Shape(rows, rows, rows, rows).lengths(plan.cache.num_groups).values())
        size += min(rows, plan.max_num_seqs) * each_sequence
        self.inputs = torch.zeros(size, dtype=torch.int32, device=kernels.device)
        """Every recording reads its step from the start of this."""
        self.is_paused = False
        """While this is set, a step that has no recording runs without making one."""

    def shape_for(self, shape: Shape) -> Shape | None:
        """The shape of the recording that runs such a step, or None if the step is not replayed."""
        if self._plan.replay == "padded":
            return padded_shape(shape, self._plan)
        if self._plan.replay == "exact" and shape.tokens <= _MAX_EXACT_TOKENS:
            return shape._replace(max_query_len=shape.tokens)
        return None

    def run(self, shape: Shape, has_lora: bool, work: Callable[[], Tensor]) -> Tensor:
        """The result of `work`, valid until the next call. It is recorded the first time, and replayed after that."""
        key = (shape, has_lora)
        if key in self._made:
            self._made.move_to_end(key)
            self._made[key][1]()
        elif self.is_paused:
            return work()
        else:
            self._made[key] = self._kernels.record(work)
        if len(self._made) > _MAX_RECORDINGS:
            self._made.popitem(last=False)
        return self._made[key][0]

    def forget_lora(self) -> None:
        """Drops the recordings that hold the adapters' addresses, which are about to change."""
        for key in [key for key in self._made if key[1]]:
            del self._made[key]
