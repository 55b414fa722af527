"""Queues in which clients take turns, so that a flood from one does not hold up another."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class ClientQueue:
    """Wakes each client's waiters in their order of arrival, and the clients in rotation."""

    def __init__(self) -> None:
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def join(self, client: str) -> asyncio.Future[None]:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(client, deque()).append(turn)
        return turn

    def wake_next(self) -> bool:
        """False if nobody waits any longer."""
        while self._waiting:
            client = next(iter(self._waiting))
            queue = self._waiting.pop(client)
            turn = queue.popleft()
            if queue:
                self._waiting[client] = queue
            if not turn.cancelled():
                turn.set_result(None)
                return True
        return False


class FairSemaphore:
    def __init__(self, permits: int) -> None:
        self._free = permits
        self._queue = ClientQueue()

    async def acquire(self, client: str) -> None:
        if self._free:
            self._free -= 1
            return
        turn = self._queue.join(client)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()  # The permit had been handed over already.
            raise

    def release(self) -> None:
        if not self._queue.wake_next():
            self._free += 1

    @asynccontextmanager
    async def held_by(self, client: str) -> AsyncIterator[None]:
        await self.acquire(client)
        try:
            yield
        finally:
            self.release()
