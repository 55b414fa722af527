"""The tensors that a checkpoint may have though the model does not read them. Any other would make it another model."""

import re
from collections.abc import Iterable

from hotseat_engine.api.errors import ModelError

_SIDE_MODULE = re.compile(
    r"""(^|\.)(
    # The towers for other media, and what joins them to the text model.
    visual | (vision|audio|image|video)_\w+ | embed_(vision|audio) | (multi_modal|mm)_projector
    # Heads that propose draft tokens.
    | mtp | mtp_layers | medusa_head
    # Heads that only training used: BERT's pooler and pretraining heads, GPT-2's second head, and that of RLHF.
    | pooler | cls | multiple_choice_head | v_head
    )(\.|$)""",
    re.VERBOSE,
)
_HARMLESS = re.compile(
    r"""
    # Buffers that are worked out from the config, and the causal masks that old releases of transformers saved.
    \b(inv_freq|original_inv_freq|cos_cached|sin_cached|position_ids|token_type_ids)$
    | \b((attn|attention)\.(bias|masked_bias)|causal_mask)$
    # How activations and the KV cache would be rounded. Both stay in floats.
    | (\b|_)(input|output|act|activation|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)$
    | \b(k_proj\.k_bias|v_proj\.v_bias|\w+_quantizer\._amax)$
    # What a quantized format repeats from its settings.
    | \b(g_idx|weight_g_idx|weight_shape)$
    """,
    re.VERBOSE,
)


def is_in_side_module(name: str) -> bool:
    """Whether the tensor is in a module that text passes through in no family."""
    return _SIDE_MODULE.search(name) is not None


def is_harmless(name: str) -> bool:
    return is_in_side_module(name) or _HARMLESS.search(name) is not None


def unread_error(names: Iterable[str], family: str) -> ModelError:
    first, *others = sorted(names)
    found = f"{first} and {len(others)} more" if others else first
    problem = f"The weights have {found}, which the {family} model of this config.json does not use."
    return ModelError("UnsupportedModel", f"{problem} Its outputs would be wrong.")
