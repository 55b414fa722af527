"""Bounds the work that waits, so that a server that is full says so at once."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hotseat_server.generation.request import MAX_SEQUENCES
from hotseat_server.generation.template_threads import TemplateThreads
from hotseat_server.http.errors import ApiError

T = TypeVar("T")

# With this many, a few long texts still leave other requests a thread. Each thread keeps half a megabyte of caches.
THREADS = 8

_LARGE_BYTES = 200_000
_MAX_LARGE_BYTES = 256 << 20


class AdmissionQueue:
    """Counts the sequences that run, wait or are being prepared."""

    def __init__(self, limit: Callable[[], float]) -> None:
        self._limit = limit
        self._by_priority: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._by_priority.total()

    @contextmanager
    def enter(self, count: int, priority: int) -> Iterator[None]:
        """Raises a 429 if the sequences of this priority or a better one would exceed the limit.

        A request with nothing ahead of it is admitted whatever its size, up to a hard bound on the whole queue.
        """
        ahead = sum(each for theirs, each in self._by_priority.items() if theirs <= priority)
        if (ahead and ahead + count > self._limit()) or len(self) > max(2 * self._limit(), 2 * MAX_SEQUENCES):
            raise _queue_full(f"{len(self)} requests are running or waiting")
        self._by_priority[priority] += count
        try:
            yield
        finally:
            self._by_priority -= Counter({priority: count})


class WorkerThreads:
    """Runs work off the event loop. Large requests take much time and memory, so only two run at once."""

    def __init__(self) -> None:
        self._large = asyncio.Semaphore(2)
        self._waiting_bytes = 0
        self._templates = TemplateThreads()

    async def run(self, size_bytes: int, work: Callable[[], T], *, has_template: bool = False) -> T:
        on_thread = self._templates.run if has_template else asyncio.to_thread
        if size_bytes < _LARGE_BYTES:
            return await on_thread(work)
        if self._waiting_bytes > _MAX_LARGE_BYTES:
            raise _queue_full(f"{self._waiting_bytes >> 20} MiB of large requests are waiting")
        self._waiting_bytes += size_bytes
        try:
            await self._large.acquire()
        finally:
            self._waiting_bytes -= size_bytes
        # A thread cannot be stopped, so it holds the semaphore until it ends, even if its client hangs up.
        running = asyncio.ensure_future(on_thread(work))
        running.add_done_callback(self._release)
        return await asyncio.shield(running)

    def _release(self, running: asyncio.Future[T]) -> None:
        self._large.release()
        # Reading the exception keeps asyncio from logging it when no client is left to get it.
        if not running.cancelled():
            running.exception()


def _queue_full(why: str) -> ApiError:
    return ApiError(429, f"The server is full: {why}.", code="queue_full")
