"""Runs a job for each key that asks for one: never two at once for a key, and with back-off after a failure."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from hotseat_operator.workloads.names import Key

logger = logging.getLogger(__name__)

Job = Callable[[Key], Awaitable[float | None]]


class WorkQueue:
    def __init__(self, job: Job, first_backoff: float = 0.5, max_backoff: float = 60) -> None:
        """`job` returns the seconds until it wants to run again for that key, or None."""
        self._job = job
        self._first_backoff = first_backoff
        self._max_backoff = max_backoff
        self._runnable: asyncio.Queue[Key] = asyncio.Queue()
        self._pending: set[Key] = set()
        self._running: dict[Key, float] = {}
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._backoffs: dict[Key, float] = {}

    def add(self, key: Key) -> None:
        """Asks for a run that starts after this call. Several requests that wait for a key make one run."""
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._pending and key not in self._running:
            self._runnable.put_nowait(key)
        self._pending.add(key)

    def depth(self) -> int:
        """How many keys wait for a worker."""
        return self._runnable.qsize()

    def running(self) -> dict[Key, float]:
        """The seconds that each job in progress has taken so far."""
        return {key: time.monotonic() - start for key, start in self._running.items()}

    async def run(self, workers: int) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(workers):
                group.create_task(self._work())

    async def _work(self) -> None:
        while True:
            key = await self._runnable.get()
            self._pending.remove(key)
            self._running[key] = time.monotonic()
            delay = await self._attempt(key)
            del self._running[key]
            if key in self._pending:
                self._runnable.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def _attempt(self, key: Key) -> float | None:
        try:
            delay = await self._job(key)
        except Exception:
            backoff = self._backoffs.get(key, self._first_backoff)
            self._backoffs[key] = min(2 * backoff, self._max_backoff)
            logger.exception("%s failed; trying again in %g s", key, backoff)
            return backoff
        self._backoffs.pop(key, None)
        return delay
