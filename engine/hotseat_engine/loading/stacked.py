"""Shows one expert of a checkpoint that stacks them all in one tensor, as if it were a module of its own."""

import functools
from collections.abc import Iterable, Mapping

from torch import Tensor

from hotseat_engine.loading.formats.checkpoint import StoredTensor, Tensors
from hotseat_engine.spec.weights import WeightSpec

# By what follows the stacked tensor's name, the name that each companion has in a module of its own.
_SUFFIXES: Mapping[str, str] = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_scale": "weight_scale",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
    "_blocks": "weight_blocks",
    "_scales": "weight_scales",
}
# MXFP4 as gpt-oss is published has a row for each output, though the same model's floats have one for each input.
_NEVER_TRANSPOSED = ("_blocks", "_scales")


def is_stacked(weight: WeightSpec, tensors: Tensors) -> bool:
    return weight.stacked_name is not None and any(weight.stacked_name + end in tensors for end in ("", "_blocks"))


def are_transposed(weights: Iterable[WeightSpec], tensors: Tensors) -> bool:
    """Whether the weights that are published as [experts, inputs, outputs] are so here.

    `transformers` saves some families the other way round. A square matrix cannot show that, so another one does.
    """
    for weight in weights:
        stacked = tensors.get(weight.stacked_name or "") if weight.stacked_transposed else None
        if (
            stacked
            and len(stacked.shape) == 3
            and (stacked.shape[1] == weight.shape[0]) != (stacked.shape[2] == weight.shape[0])
        ):
            return stacked.shape[2] == weight.shape[0]
    return True


def expert_tensors(weight: WeightSpec, tensors: Tensors, expert: int, transposed: bool) -> tuple[str, Tensors]:
    """A name for the expert's weight, and its tensors under the names that go with that one."""
    module, own = f"{weight.stacked_name}.{expert}.", {}
    for suffix, name in _SUFFIXES.items():
        if (stacked := tensors.get(f"{weight.stacked_name}{suffix}")) is None:
            continue
        if stacked.shape[:1] != (weight.experts,):
            # One scale may serve all experts. Any other shape is then refused as that of one expert's tensor.
            own[module + name] = stacked
        elif transposed and len(stacked.shape) == 3 and suffix not in _NEVER_TRANSPOSED:
            view = functools.partial(_transposed_expert, stacked, expert)
            own[module + name] = StoredTensor(stacked.name, stacked.shape[:0:-1], stacked.dtype, view)
        else:
            view = functools.partial(stacked.view, index=expert)
            own[module + name] = StoredTensor(stacked.name, stacked.shape[1:], stacked.dtype, view)
    return f"{module}weight", own


def _transposed_expert(stacked: StoredTensor, expert: int) -> Tensor:
    return stacked.view(index=expert).T
