"""Bounds the work that waits, so that a server that is full says so at once."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hotseat_server.generation.request import MAX_SEQUENCES
from hotseat_server.generation.template_threads import TemplateThreads
from hotseat_server.http.errors import ApiError
from hotseat_server.http.turns import FairSemaphore

T = TypeVar("T")

# With this many, a few long texts still leave other requests a thread. Each thread keeps half a megabyte of caches.
THREADS = 8

_LARGE_BYTES = 200_000
_MAX_LARGE_BYTES = 256 << 20


class AdmissionQueue:
    """Counts the sequences that run, wait or are being prepared."""

    def __init__(self, limit: Callable[[], float]) -> None:
        self._limit = limit
        self._counts: Counter[tuple[int, str]] = Counter()
        """By priority and client."""
        self._total = 0

    def __len__(self) -> int:
        return self._total

    @contextmanager
    def enter(self, count: int, priority: int, client: str) -> Iterator[None]:
        """Raises a 429 if these sequences and those that the engine would start before them exceed the limit.

        A request with nothing ahead of it is admitted whatever its size, up to a hard bound on the whole queue.
        """
        key, limit = (priority, client), self._limit()
        ahead = self._count_ahead(count, priority, client) if self._total + count > limit else 0
        if (ahead and ahead + count > limit) or self._total > max(2 * limit, 2 * MAX_SEQUENCES):
            raise _queue_full(f"{self._total} requests are running or waiting")
        self._counts[key] += count
        self._total += count
        try:
            yield
        finally:
            self._total -= count
            self._counts[key] -= count
            if not self._counts[key]:
                del self._counts[key]

    def _count_ahead(self, count: int, priority: int, client: str) -> int:
        """Clients take turns, so no other client of this priority has more sequences ahead than this one will have."""
        own = self._counts[priority, client] + count
        counts = ((theirs, each) for (theirs, _), each in self._counts.items() if theirs <= priority)
        return sum(each if theirs < priority else min(each, own) for theirs, each in counts)


class WorkerThreads:
    """Runs work off the event loop. Large requests take much time and memory, so only two run at once."""

    def __init__(self) -> None:
        # Work waits here, where clients take turns, and not in the executor's own queue.
        self._any_size, self._large = FairSemaphore(THREADS), FairSemaphore(2)
        self._waiting_bytes = Counter[str]()
        self._templates = TemplateThreads()

    async def run(self, size_bytes: int, work: Callable[[], T], client: str, *, has_template: bool = False) -> T:
        async def on_thread() -> T:
            if has_template:
                return await self._templates.run(work, client)
            async with self._any_size.held_by(client):
                return await asyncio.to_thread(work)

        if size_bytes < _LARGE_BYTES:
            return await on_thread()
        # A client that has nothing waiting is not refused for another's flood.
        if self._waiting_bytes[client] and (total := self._waiting_bytes.total()) > _MAX_LARGE_BYTES:
            raise _queue_full(f"{total >> 20} MiB of large requests are waiting")
        self._waiting_bytes[client] += size_bytes
        try:
            await self._large.acquire(client)
        finally:
            self._waiting_bytes -= Counter({client: size_bytes})
        # A thread cannot be stopped, so it holds the semaphore until it ends, even if its client hangs up.
        running = asyncio.ensure_future(on_thread())
        running.add_done_callback(self._release)
        return await asyncio.shield(running)

    def _release(self, running: asyncio.Future[T]) -> None:
        self._large.release()
        # Reading the exception keeps asyncio from logging it when no client is left to get it.
        if not running.cancelled():
            running.exception()


def _queue_full(why: str) -> ApiError:
    return ApiError(429, f"The server is full: {why}.", code="queue_full")
