"""Keeps a client from giving up on a stream that no pod has begun."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from aiohttp import web

from hotseat_router.paths import RESPONSES
from hotseat_spec.paths import PING_EVENT, PING_SECONDS

_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Pings:
    """The first ping sends the status 200. The request can still go to any pod, but an error must then be an event."""

    def __init__(
        self, request: web.BaseRequest, path: str, headers: Mapping[str, str], should_close: Callable[[], bool]
    ) -> None:
        # OpenAI's SDK refuses any event before response.created, whose id only a pod can give. Codex takes any event,
        # and does not count a comment as a sign of life.
        takes_events = path != RESPONSES or request.headers.get("originator", "").startswith("codex")
        self._ping = PING_EVENT if takes_events else b": ping\n\n"
        self._stream: web.StreamResponse | None = None
        self._task = asyncio.create_task(self._run(request, headers, should_close))

    def stop(self) -> web.StreamResponse | None:
        """Returns the stream, if a ping has begun it."""
        self._task.cancel()
        return self._stream

    async def _run(self, request: web.BaseRequest, headers: Mapping[str, str], closes: Callable[[], bool]) -> None:
        await asyncio.sleep(PING_SECONDS)
        self._stream = web.StreamResponse(headers={**_HEADERS, **headers})
        if closes():
            self._stream.force_close()
        with contextlib.suppress(ConnectionError):
            await self._stream.prepare(request)
            while True:
                await self._stream.write(self._ping)
                await asyncio.sleep(PING_SECONDS)
