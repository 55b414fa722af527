"""Refuses a checkpoint that has parameters which the model would not use, since it would then be another model."""

import re
from collections.abc import Iterable

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.checkpoint import FLOAT_DTYPES, StoredTensor
from hotseat_engine.spec.config import ModelConfig

_HARMLESS = re.compile(
    r"""
    # Buffers that are worked out from the config, and GPT-2's causal masks.
    \b(inv_freq|original_inv_freq|cos_cached|sin_cached|position_ids|token_type_ids|attn\.bias|attn\.masked_bias)$
    # How activations and the KV cache would be rounded. Both stay in floats.
    | (\b|_)(input|output|activation|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)$
    | \b(k_proj\.k_bias|v_proj\.v_bias|\w+_quantizer\._amax)$
    # What a quantized format repeats from its settings.
    | \b(g_idx|weight_g_idx|weight_shape)$
    # Heads that only training used: BERT's pooler and pretraining heads, and the value head of RLHF.
    | ^(pooler|cls|v_head)\.
    """,
    re.VERBOSE,
)
_ZEROS_TYPES = (*FLOAT_DTYPES, "I8", "F8_E4M3")
_IMAGE_MODULES = ("vision_tower", "multi_modal_projector")


def is_skipped(name: str, config: ModelConfig) -> bool:
    """Whether the tensor of this standard name is in a module that text does not pass through."""
    return f"{name}.".startswith(tuple(f"{module}." for module in (*_IMAGE_MODULES, *config.skipped_modules)))


def check_unread(unread: Iterable[tuple[str, StoredTensor]], config: ModelConfig) -> None:
    """Takes the tensors that no weight is read from, each with its standard name."""
    names = {name: tensor.name for name, tensor in unread if not _may_go_unread(name, tensor, config)}
    if not names:
        return
    count = len(config.layers)
    if extra := next((name for name in names if re.match(rf"(encoder\.)?(layers?|h)\.{count}\.", name)), None):
        raise ModelError("BadWeights", f"The weights have {names[extra]}, but config.json says {count} layers.")
    first, *others = sorted(names.values())
    found = f"{first} and {len(others)} more" if others else first
    problem = f"The weights have {found}, which a {config.family} model with this config.json does not use."
    raise ModelError("UnsupportedModel", f"{problem} Its outputs would be wrong.")


def _may_go_unread(name: str, tensor: StoredTensor, config: ModelConfig) -> bool:
    if _HARMLESS.search(name) or is_skipped(name, config):
        return True
    if config.pooling is not None and name.startswith(f"{config.head_module}."):
        return True
    # AutoGPTQ saves zeros for a bias that the model lacks, and compressed-tensors did for symmetric zero points.
    return (
        name.endswith((".bias", ".weight_zero_point"))
        and tensor.dtype in _ZEROS_TYPES
        and not tensor.view().float().any()
    )
