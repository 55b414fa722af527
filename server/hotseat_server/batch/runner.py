"""Keeps a bounded number of requests in flight, and writes each result as it comes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable

from hotseat_server.batch import results
from hotseat_server.batch.answers import Answer
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.output import Output
from hotseat_server.batch.progress import Tally
from hotseat_server.batch.requests import Request

logger = logging.getLogger(__name__)

_MOST_BYTES = 64 << 20
_LOGGED_FAILURES = 5


class Runner:
    def __init__(self, output: Output, tally: Tally) -> None:
        self._output, self._tally = output, tally
        self.writes_to_terminal = output.is_terminal
        self._count = self._bytes = self._failures = 0
        self._room = asyncio.Event()

    async def run(self, requests: Iterable[Request], ask: Callable[[Request], Awaitable[Answer]], most: int) -> None:
        """Raises BatchError. Then, as when it is cancelled, the requests in flight get no result."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for request in requests:
                    if request.code is not None:
                        self.write(results.refused(request))
                        # A long run of these must not keep signals and answers waiting.
                        await asyncio.sleep(0)
                        continue
                    while self._count >= most or self._bytes > _MOST_BYTES:
                        self._room.clear()
                        await self._room.wait()
                    self._count, self._bytes = self._count + 1, self._bytes + len(request.body)
                    tasks.create_task(self._one(request, ask))
        except* BatchError as errors:
            raise errors.exceptions[0] from None

    def write(self, result: results.Result) -> None:
        self._output.write(result.encode())
        self._tally.count(result.error is not None)
        if result.error is None:
            return
        self._failures += 1
        if self._failures <= _LOGGED_FAILURES:
            # A route's message may quote the prompt, so the log gets only its code.
            said = f"Line {result.error.line} failed: {result.error.code}." if result.response else result.error.message
            more = " Further failures are only in the output." if self._failures == _LOGGED_FAILURES else ""
            logger.warning("%s%s", said, more)

    async def _one(self, request: Request, ask: Callable[[Request], Awaitable[Answer]]) -> None:
        self.write(results.answered(request, await ask(request)))
        self._count, self._bytes = self._count - 1, self._bytes - len(request.body)
        self._room.set()
