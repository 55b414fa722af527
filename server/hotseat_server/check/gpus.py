"""The memory of GPUs, by name."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass

from hotseat_spec.manifest import did_you_mean

# Each size is what CUDA offers a program, rounded down. That is less than the advertised size, especially with ECC on.
GPU_GIBIBYTES: Mapping[str, float] = {
    "A10": 21.9,
    "A10G": 21.9,
    "L4": 21.9,
    "RTX-3090": 23.4,
    "RTX-4090": 23.4,
    "A30": 23.4,
    "RTX-5090": 31.2,
    "A100-40GB": 39.3,
    "A40": 44.3,
    "L40": 44.3,
    "L40S": 44.3,
    "RTX-A6000": 47.4,
    "A100-80GB": 79.1,
    "H100": 79.1,
    "H100-NVL": 93.0,
    "H200": 139.7,
    "B200": 178.3,
}


@dataclass(frozen=True)
class Gpu:
    name: str
    size: int


def read_gpu(text: str) -> Gpu:
    """An argparse type for a name or a size. GPUs are sold by the GiB, so G means GiB here."""
    size = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([GM])i?B?", text, re.IGNORECASE)
    if size and (amount := int(float(size[1]) * (2**30 if size[2] in "Gg" else 2**20))):
        return Gpu("a GPU", amount)
    for name, gibibytes in GPU_GIBIBYTES.items():
        if _plain(text) in (_plain(name), _plain(name).removeprefix("RTX")):
            return Gpu(name, int(gibibytes * 2**30))
    alike = [name for name in GPU_GIBIBYTES if name.startswith(f"{text.upper()}-")]
    hint = f" (did you mean {' or '.join(alike)}?)" if alike else did_you_mean(text, GPU_GIBIBYTES)
    raise argparse.ArgumentTypeError(f"{text} is neither a known GPU{hint} nor a size such as 24Gi")


def _plain(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|[-_ ]", "", name.upper())
