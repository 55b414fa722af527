"""Refuses a checkpoint that has parameters which the model would not use, since it would then be another model."""

import re
from collections.abc import Iterable

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.checkpoint import FLOAT_DTYPES, StoredTensor
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.unread import is_harmless, is_in_side_module, unread_error

_ZEROS_TYPES = (*FLOAT_DTYPES, "I8", "F8_E4M3")


def is_skipped(name: str, config: ModelConfig) -> bool:
    """Whether the tensor of this standard name is in a module that text does not pass through."""
    return is_in_side_module(name) or f"{name}.".startswith(tuple(f"{module}." for module in config.skipped_modules))


def check_unread(unread: Iterable[tuple[str, StoredTensor]], config: ModelConfig) -> None:
    """Takes the tensors that no weight is read from, each with its standard name."""
    names = {name: tensor.name for name, tensor in unread if not _may_go_unread(name, tensor, config)}
    if not names:
        return
    count = len(config.layers)
    if extra := next((name for name in names if re.match(rf"(encoder\.)?(layers?|h)\.{count}\.", name)), None):
        raise ModelError("BadWeights", f"The weights have {names[extra]}, but config.json says {count} layers.")
    raise unread_error(names.values(), config.family)


def _may_go_unread(name: str, tensor: StoredTensor, config: ModelConfig) -> bool:
    if is_harmless(name) or is_skipped(name, config):
        return True
    if config.pooling is not None and name.startswith(f"{config.head_module}."):
        return True
    # AutoGPTQ saves zeros for a bias that the model lacks, and compressed-tensors did for symmetric zero points.
    return (
        name.endswith((".bias", ".weight_zero_point"))
        and tensor.dtype in _ZEROS_TYPES
        and not tensor.view().float().any()
    )
