"""The names that weight specs use for a checkpoint's tensors and modules."""

import re
from collections.abc import Mapping

# What wraps the layers depends on the class that saved them: with a head or none, beside a vision tower, under PEFT.
_WRAPPERS = re.compile(
    r"^((base_model|model|language_model|text_model|backbone|transformer|bert|roberta|mpnet|nomic_bert)\.)+"
)
_OLD_NAMES: Mapping[str, str] = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "gamma": "weight",
    "beta": "bias",
}


def standard_name(stored: str) -> str:
    """The name of a tensor or a module as weight specs write it."""
    return ".".join(_OLD_NAMES.get(word, word) for word in _WRAPPERS.sub("", stored).split("."))
