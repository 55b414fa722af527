"""Ranks that torchrun started, on any hosts. They outlive each model, and hear of the next through torchrun's store."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

LOADS = "hotseat/loads"
"""The store's count of the models that rank 0 has begun to load. The key LOADS/N has rank 0's port for the Nth."""


@dataclass(frozen=True)
class Torchrun:
    rank: int
    local_rank: int
    size: int
    host: str
    """Rank 0's host, where torchrun's store listens on `port`."""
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


def tune_tcp(connection: socket.socket) -> socket.socket:
    """Sets up a connection between hosts, so that steps go out at once and a vanished host is noticed within 15 s."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 15_000}
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
