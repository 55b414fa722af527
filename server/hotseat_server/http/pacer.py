"""Keeps each turn of the event loop short when thousands of requests wake at once."""

import asyncio
import gc

from hotseat_server.http.turns import ClientQueue

# Each takes some tenths of a millisecond, and a probe needs a few turns of the loop.
_PASSES_PER_TURN = 16
# A full garbage collection stops the loop for tenths of a second among thousands of requests, and their arrival would
# set off one after another. So full collections are rarer while callers wait.
_USUAL_THRESHOLDS = gc.get_threshold()
_BUSY_THRESHOLDS = (*_USUAL_THRESHOLDS[:2], 20 * _USUAL_THRESHOLDS[2])


class Pacer:
    """Lets only a few callers pass in each turn of the event loop. Of those that must wait, clients take turns."""

    def __init__(self) -> None:
        self._passed = 0
        self._waiting = ClientQueue()

    async def wait(self, client: str) -> None:
        if self._passed < _PASSES_PER_TURN:
            self._count_pass()
        else:
            await self._waiting.join(client)

    def _count_pass(self) -> None:
        if not self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._passed += 1

    def _next_turn(self) -> None:
        self._passed = 0
        while self._passed < _PASSES_PER_TURN and self._waiting.wake_next():
            self._count_pass()
        gc.set_threshold(*(_BUSY_THRESHOLDS if self._waiting else _USUAL_THRESHOLDS))
