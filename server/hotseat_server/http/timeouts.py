"""A timeout that counts only the time in which this process is awake."""

import asyncio
from types import TracebackType


class AwakeTimeout:
    """Like `asyncio.timeout`, but counted off a second at a time, so that a suspended machine fails no request."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._timeout = asyncio.timeout(None)
        self._timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> None:
        await self._timeout.__aenter__()
        if self._seconds is not None:
            self._count_down(self._seconds)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._timer is not None:
            self._timer.cancel()
        await self._timeout.__aexit__(kind, error, traceback)

    def _count_down(self, left: float) -> None:
        loop = asyncio.get_running_loop()
        if left > 0:
            self._timer = loop.call_later(min(left, 1), self._count_down, left - 1)
        else:
            self._timeout.reschedule(loop.time())
