"""Delays the restart of engines that keep dying as soon as they serve."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

# An engine that dies within this time of its start has died early.
_STABLE_SECONDS = 10.0
# The delay after each further early death in a row. The first few have none, because one bad request kills two engines.
_DELAYS = (0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 32, 60)


class RestartBackoff:
    def __init__(self) -> None:
        self._now: Callable[[], float] = time.monotonic
        self._started, self._early_deaths, self._delay = -math.inf, 0, 0
        self._skipped = asyncio.Event()

    def engine_started(self) -> None:
        self._now = asyncio.get_running_loop().time
        self._started = self._now()

    def engine_died(self) -> int:
        """Returns the seconds that `wait` will take."""
        self._early_deaths = self._early_deaths + 1 if self._now() - self._started < _STABLE_SECONDS else 0
        self._delay = _DELAYS[min(self._early_deaths, len(_DELAYS) - 1)]
        self._skipped.clear()
        return self._delay

    def skip(self) -> None:
        """Ends the wait that follows the latest death."""
        self._skipped.set()

    async def wait(self) -> None:
        if self._delay:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._skipped.wait(), self._delay)
