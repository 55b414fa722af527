"""Reads spec.resources, which the operator passes on to the pods as it is."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

from hotseat_spec.settings import ModelServerSpec

GPU = "nvidia.com/gpu"

# NVIDIA's device plugin has other names for a shared card and for a slice of one.
_CARD = re.compile(r"nvidia\.com/(?:gpu(?:\.shared)?|mig-.+)")
_QUANTITY = re.compile(r"\+?((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)([KMGTPE]i|[numkMGTPE]|)")
_POWERS_OF_1000: Mapping[str, int] = {"n": -3, "u": -2, "m": -1, "": 0, "k": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}


def quantity(written: object) -> Decimal | None:
    """None unless Kubernetes would take it as an amount."""
    if (match := _QUANTITY.fullmatch(str(written))) is None:
        return None
    number, unit = Decimal(match[1]), match[2]
    if unit.endswith("i"):
        return number * Decimal(1024) ** ("KMGTPE".index(unit[0]) + 1)
    return number * Decimal(1000) ** _POWERS_OF_1000[unit]


def memory_limit(spec: ModelServerSpec) -> int | None:
    amount = quantity((spec.resources.get("limits") or {}).get("memory"))
    return math.ceil(amount) if amount else None


def count_gpus(spec: ModelServerSpec) -> int | None:
    """None if it is not written as a whole number, which is for the API server to judge."""
    amounts = (spec.resources.get("requests") or {}) | (spec.resources.get("limits") or {})
    texts = [str(amount) for name, amount in amounts.items() if _CARD.fullmatch(str(name))]
    return sum(map(int, texts)) if all(map(str.isdecimal, texts)) else None
