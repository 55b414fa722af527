"""Bounds the work that waits, so that a server that is full says so at once."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from hotseat_server.generation.request import MAX_SEQUENCES
from hotseat_server.generation.template_threads import TemplateThreads
from hotseat_server.hosting.interfaces import MetricLabels
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.http.turns import FairSemaphore

T = TypeVar("T")

# With this many, a few long texts still leave other requests a thread. Each thread keeps half a megabyte of caches.
THREADS = 8

_LARGE_BYTES = 200_000
_MAX_LARGE_BYTES = 256 << 20

_Counts = Counter[tuple[int, str]]
"""Sequences by priority and client."""


class AdmissionQueue:
    """Counts the sequences that run, wait or are being prepared. Each model has its own count and its own limit."""

    def __init__(self, limit: Callable[[LoadedModel], float]) -> None:
        self._limit = limit
        # A slot's revisions share their labels, and so their count.
        self._counts: dict[MetricLabels, _Counts] = {}
        self._totals: Counter[MetricLabels] = Counter()

    def __len__(self) -> int:
        return self._totals.total()

    @contextmanager
    def enter(self, model: LoadedModel, count: int, priority: int, client: str) -> Iterator[None]:
        """Raises a 429 if these sequences and those that the engine would start before them exceed the limit.

        A request with nothing ahead of it is admitted whatever its size, up to a hard bound on the model's queue.
        """
        key, limit, labels = (priority, client), self._limit(model), model.labels
        counts, total = self._counts.get(labels) or _Counts(), self._totals[labels]
        ahead = _count_ahead(counts, count, priority, client) if total + count > limit else 0
        if (ahead and ahead + count > limit) or total > max(2 * limit, 2 * MAX_SEQUENCES):
            raise _queue_full(f"{total} requests are running or waiting for the model {labels.model_name}")
        self._counts[labels] = counts
        counts[key] += count
        self._totals[labels] += count
        try:
            yield
        finally:
            self._totals[labels] -= count
            counts[key] -= count
            if not counts[key]:
                del counts[key]
            if not counts:
                del self._counts[labels], self._totals[labels]


def _count_ahead(counts: _Counts, count: int, priority: int, client: str) -> int:
    """Clients take turns, so no other client of this priority has more sequences ahead than this one will have."""
    own = counts[priority, client] + count
    earlier = ((theirs, each) for (theirs, _), each in counts.items() if theirs <= priority)
    return sum(each if theirs < priority else min(each, own) for theirs, each in earlier)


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
