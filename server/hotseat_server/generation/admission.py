"""Bounds the work that waits, so that a server that is full says so at once."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hotseat_server.generation.ask import MAX_SEQUENCES
from hotseat_server.http.body import Body
from hotseat_server.http.errors import ApiError

T = TypeVar("T")

# Enough that a few slow templates or long texts leave others a thread. Each keeps half a megabyte of caches.
THREADS = 8

_LARGE_BYTES = 200_000
_MOST_LARGE_BYTES = 256 << 20


class Queue:
    """Counts the sequences that run, wait or are being prepared."""

    def __init__(self, limit: Callable[[], float]) -> None:
        self._limit = limit
        self._by_priority: Counter[int] = Counter()

    def __len__(self) -> int:
        return self._by_priority.total()

    @contextmanager
    def enter(self, count: int, priority: int) -> Iterator[None]:
        """A request that would go first is never too large, and those behind it fill the queue only up to a point."""
        ahead = sum(each for theirs, each in self._by_priority.items() if theirs <= priority)
        if (ahead and ahead + count > self._limit()) or len(self) > max(2 * self._limit(), 2 * MAX_SEQUENCES):
            raise _full(f"{len(self)} requests are running or waiting")
        self._by_priority[priority] += count
        try:
            yield
        finally:
            self._by_priority -= Counter({priority: count})


class Threads:
    """Large texts take long and much memory to tokenize. They take turns, and leave the threads to the rest."""

    def __init__(self) -> None:
        self._turn = asyncio.Semaphore(2)
        self._waiting_bytes = 0

    async def run(self, body: Body, work: Callable[[], T]) -> T:
        if body.size < _LARGE_BYTES:
            return await asyncio.to_thread(work)
        if self._waiting_bytes > _MOST_LARGE_BYTES:
            raise _full(f"{self._waiting_bytes >> 20} MiB of large requests are waiting")
        self._waiting_bytes += body.size
        try:
            await self._turn.acquire()
        finally:
            self._waiting_bytes -= body.size
        # A thread cannot be stopped, so it keeps its turn even if its client hangs up.
        running = asyncio.ensure_future(asyncio.to_thread(work))
        running.add_done_callback(self._end_turn)
        return await asyncio.shield(running)

    def _end_turn(self, running: asyncio.Future[T]) -> None:
        self._turn.release()
        if not running.cancelled():
            running.exception()


def _full(why: str) -> ApiError:
    return ApiError(429, f"The server is full: {why}.", code="queue_full")
