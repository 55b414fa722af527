"""Ranks that torchrun started, on any hosts. They outlive each model, and hear of the next through torchrun's store."""

import os
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

LOADS = "hotseat/loads"
"""Counts the models that rank 0 has begun to load. Under LOADS/N is the port on which it awaits the others for each."""


@dataclass(frozen=True)
class Torchrun:
    rank: int
    local_rank: int
    size: int
    host: str
    """Rank 0's."""
    port: int

    def store(self) -> Store:
        """A new connection, since a forked process cannot share one."""
        store = TCPStore(self.host, self.port, timeout=timedelta(hours=1))
        return PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


def find_torchrun() -> Torchrun | None:
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env or env["WORLD_SIZE"] == "1":
        return None
    rank, local_rank, size, port = (int(env[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"))
    return Torchrun(rank, local_rank, size, env["MASTER_ADDR"], port)
