"""Binds each request to the revision that serves, or holds it while one is being replaced."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_spec.settings import RolloutSettings

STILL_LOADING = "The model is still loading. /status shows how far it is."
NO_MODEL = "No model is loaded. An admin can load one with POST /v1/model/load."


class Gate:
    """Open, holding or refusing. It starts by refusing."""

    def __init__(self) -> None:
        self.limits = RolloutSettings()
        self.served: LoadedModel | None = None
        """Where new requests go. None unless the gate is open."""
        self.last_arrival = 0.0
        """Of a request, by time.monotonic."""
        self._latest: LoadedModel | None = None
        self._refusal: str | None = STILL_LOADING
        # In order of arrival. A future gets None if the gate turns to refusing.
        self._held: dict[asyncio.Future[LoadedModel | None], None] = {}

    @property
    def accepting(self) -> bool:
        return self._refusal is None

    @property
    def is_empty(self) -> bool:
        """No model serves, and none is wanted."""
        return self._refusal == NO_MODEL

    @property
    def num_held(self) -> int:
        return len(self._held)

    def open(self, served: LoadedModel) -> None:
        self.served, self._latest, self._refusal = served, served, None
        self._release_held()

    def hold(self) -> None:
        self.served, self._refusal = None, None

    def refuse(self, why: str) -> None:
        self.served, self._latest, self._refusal = None, None, why
        self._release_held()

    def latest(self) -> LoadedModel:
        """The revision that serves or is being replaced, for questions that need no engine and so need not wait."""
        if self._refusal is not None or self._latest is None:
            raise _unavailable(self._refusal or STILL_LOADING)
        return self._latest

    @asynccontextmanager
    async def bind(self) -> AsyncIterator[LoadedModel]:
        """The revision to answer with. It stays loaded until the block ends or the drain timeout passes."""
        self.last_arrival = time.monotonic()
        if served := self.served:
            served.users.enter()
        else:
            served = await self._wait()
        try:
            yield served
        finally:
            served.users.leave()

    async def _wait(self) -> LoadedModel:
        if self._refusal is not None:
            raise _unavailable(self._refusal)
        if self.num_held >= self.limits.max_held_requests:
            raise _unavailable(f"The model is being switched, and {self.num_held} requests are waiting already.")
        timeout = self.limits.hold_timeout
        turn: asyncio.Future[LoadedModel | None] = asyncio.get_running_loop().create_future()
        self._held[turn] = None
        try:
            await asyncio.wait([turn], timeout=timeout)
        except asyncio.CancelledError:
            if turn.done() and (served := turn.result()):
                served.users.leave()
            raise
        finally:
            self._held.pop(turn, None)
        if not turn.done():
            raise _unavailable(f"The model is being switched, and was not ready within {timeout:g} s.")
        if (served := turn.result()) is None:
            raise _unavailable(self._refusal or "No model is loaded.")
        return served

    def _release_held(self) -> None:
        held, self._held = self._held, {}
        for turn in held:
            # Bound here and now, so that a switch that follows at once waits for them and does not hold them again.
            if self.served:
                self.served.users.enter()
            turn.set_result(self.served)


def _unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="model_unavailable")
