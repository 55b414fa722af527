"""The generations that are running, for their owners to read and to stop.

Lite's genkeys have four random digits, so two users often have the same. A job is therefore found by the genkey and
by all that tells callers apart. Jobs that still cannot be told apart are found by nobody.
"""

import asyncio
import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from starlette.requests import Request

from hotseat_server.http.record import RequestRecord

# Where there are no keys, a client may still send one of its own.
_CALLER_HEADERS = ("authorization", "x-api-key", "x-forwarded-for", "x-real-ip", "forwarded", "user-agent", "origin")


@dataclass(eq=False)
class Job:
    task: asyncio.Task[None]
    pieces: list[str] = field(default_factory=list)
    """The text so far."""
    is_shared: bool = False


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[Hashable, list[Job]] = {}

    @contextlib.contextmanager
    def hold(self, request: Request, genkey: str, job: Job) -> Iterator[None]:
        key = _key(request, genkey)
        jobs = self._jobs.setdefault(key, [])
        jobs.append(job)
        # For good, or the first to finish would go on to read the other.
        rivals = [each for each in jobs if not each.task.done() and not each.task.cancelling()]
        for each in rivals:
            each.is_shared |= len(rivals) > 1
        try:
            yield
        finally:
            jobs.remove(job)
            if not jobs:
                del self._jobs[key]

    def find(self, request: Request, genkey: str) -> Job | None:
        jobs = self._jobs.get(_key(request, genkey), []) if genkey else []
        return jobs[-1] if jobs and not jobs[-1].is_shared else None


def _key(request: Request, genkey: str) -> Hashable:
    headers = RequestRecord.of(request.scope).headers
    return genkey, request.client and request.client.host, *map(headers.get, _CALLER_HEADERS)
