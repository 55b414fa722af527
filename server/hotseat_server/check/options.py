"""What a check may read and run, and the hardware that it assumes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hotseat_server.check.gpus import Gpu


@dataclass(frozen=True)
class CheckOptions:
    offline: bool
    gpus: Sequence[Gpu]
    memory_limit: int | None
    copies: Sequence[tuple[str, Path]]
    """Pairs of a source and the folder on this machine that has a copy of it."""
    trust_remote_code: bool
