"""A timeout for a wait on a client."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


@asynccontextmanager
async def client_timeout(seconds: float | None) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but counted off a second at a time, so that a suspended machine blames no client."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle | None = None

    def count_down(left: float) -> None:
        nonlocal timer
        if left > 0:
            timer = loop.call_later(min(left, 1), count_down, left - 1)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        if seconds is not None:
            count_down(seconds)
        try:
            yield
        finally:
            if timer is not None:
                timer.cancel()
