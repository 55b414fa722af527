"""Reads spec.resources, which the operator passes on to the pods as it is."""

import math
import re

from hotseat_spec.quantity import parse_quantity
from hotseat_spec.settings import ModelServerSpec

GPU = "nvidia.com/gpu"

# NVIDIA's device plugin has other names for a time-sliced GPU and for a MIG slice.
_GPU_RESOURCE = re.compile(r"nvidia\.com/(?:gpu(?:\.shared)?|mig-.+)")


def memory_limit(spec: ModelServerSpec) -> int | None:
    amount = parse_quantity((spec.resources.get("limits") or {}).get("memory"))
    return math.ceil(amount) if amount else None


def count_gpus(spec: ModelServerSpec) -> int | None:
    """Returns None if a count is not written as a whole number. The API server judges such a count."""
    amounts = (spec.resources.get("requests") or {}) | (spec.resources.get("limits") or {})
    texts = [str(amount) for name, amount in amounts.items() if _GPU_RESOURCE.fullmatch(str(name))]
    return sum(map(int, texts)) if all(map(str.isdecimal, texts)) else None
