"""Reads what the families with recurrent layers share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from hotseat_engine.spec.config import unsupported

SILU = ["silu", "swish"]
"""The names of the one activation that a recurrent mixer has."""

_Part = TypeVar("_Part")


def by_layer_type(config: Any, **readers: Callable[[Any], _Part]) -> list[_Part]:
    """What the reader of each layer's type makes of the config. Options of a type that no layer has do not count."""
    if others := set(config.layer_types) - set(readers):
        raise unsupported(f"{min(others)} layers")
    parts: Mapping[str, _Part] = {kind: readers[kind](config) for kind in dict.fromkeys(config.layer_types)}
    return [parts[kind] for kind in config.layer_types]
