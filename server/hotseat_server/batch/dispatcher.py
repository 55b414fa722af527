"""Keeps a bounded number of requests in flight, and writes each result as it comes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from hotseat_server.batch import results
from hotseat_server.batch.answers import Answer
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.output import BatchOutput
from hotseat_server.batch.progress import Tally
from hotseat_server.batch.requests import BatchRequest

logger = logging.getLogger(__name__)

_MAX_BYTES_IN_FLIGHT = 64 << 20
_MAX_LOGGED_FAILURES = 5


class Dispatcher:
    def __init__(self, output: BatchOutput, tally: Tally) -> None:
        self.output, self.tally = output, tally
        self._count = self._bytes = self._failures = 0
        self._has_room = asyncio.Event()

    async def run(
        self, requests: Iterable[BatchRequest], send: Callable[[BatchRequest], Awaitable[Answer]], max_in_flight: int
    ) -> None:
        """Raises BatchError. After that, or after a cancellation, the requests in flight get no result."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for request in requests:
                    if request.code is not None:
                        self.write(results.refused(request))
                        # A long run of refused requests must not keep signals and answers waiting.
                        await asyncio.sleep(0)
                        continue
                    while self._count >= max_in_flight or self._bytes > _MAX_BYTES_IN_FLIGHT:
                        self._has_room.clear()
                        await self._has_room.wait()
                    self._count, self._bytes = self._count + 1, self._bytes + len(request.body)
                    tasks.create_task(self._complete(request, send))
        except* BatchError as errors:
            raise errors.exceptions[0] from None

    def write(self, result: results.Result) -> None:
        self.output.write(result.encode())
        self.tally.count(result.error is not None)
        if result.error is None:
            return
        self._failures += 1
        if self._failures <= _MAX_LOGGED_FAILURES:
            # A route's message may quote the prompt, so the log gets only its code.
            said = f"Line {result.error.line} failed: {result.error.code}." if result.response else result.error.message
            more = " Further failures are only in the output." if self._failures == _MAX_LOGGED_FAILURES else ""
            logger.warning("%s%s", said, more)

    async def _complete(self, request: BatchRequest, send: Callable[[BatchRequest], Awaitable[Answer]]) -> None:
        self.write(results.answered(request, await send(request)))
        self._count, self._bytes = self._count - 1, self._bytes - len(request.body)
        self._has_room.set()
