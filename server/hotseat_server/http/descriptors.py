"""Shares out the process's file descriptors, so that clients cannot take those that a probe or a switch needs."""

import contextlib
import resource
from dataclasses import dataclass
from typing import Self


def raise_descriptor_limit() -> None:
    """The soft limit is often 1,024, where the hard one is hundreds of thousands."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """An eighth of the descriptors is left for files and for the sockets of workers."""

    status_connections: int
    api_connections: int
    api_requests: int
    """It is below `api_connections`, so that a full server has connections left to answer probes and to say 503."""

    @classmethod
    def of_process(cls) -> Self:
        sixteenth = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16
        return cls(status_connections=sixteenth, api_connections=13 * sixteenth, api_requests=11 * sixteenth)
