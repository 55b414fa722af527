"""Binds each request to the model that serves, or holds it while that model is replaced, woken or loaded."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_spec.settings import RolloutSettings

STILL_LOADING = "The model is still loading. /status shows how far it is."
SHUTTING_DOWN = "The server is shutting down."
NO_MODEL = "No model is loaded. An admin can load one with POST /v1/model/load."
NOT_LOADED = "is waiting for its turn in memory"
_SWITCHING = "is being switched"

# Leaving the Service takes two failed readiness probes and kube-proxy's update. It is over once requests stop coming.
_MIN_LEAVE_SECONDS = 3.5
_MAX_LEAVE_SECONDS = 15.0
_QUIET_SECONDS = 1.0
_LEAVE_POLL_SECONDS = 0.05


class Gate:
    """A gate is open, holds requests, or refuses them. It starts by refusing."""

    def __init__(self, name: str | None = None) -> None:
        self.subject = f"The model {name}" if name else "The model"
        self.limits = RolloutSettings()
        self.model: LoadedModel | None = None
        """Where new requests go. None unless the gate is open."""
        self.latest: LoadedModel | None = None
        """The model that serves, is parked or is being replaced."""
        self.num_active = 0
        """The requests that are held or bound."""
        self.last_used = -math.inf
        """When a request last ended, by the clock `now`."""
        self.now: Callable[[], float] = time.monotonic
        self.on_change: Callable[[], None] = lambda: None
        """Called when a request is held or gives up, and when a model's last running request ends."""
        self._cause = _SWITCHING
        self._refusal: str | None = STILL_LOADING
        self._last_arrival = -math.inf
        # The held requests, in order of arrival. Each future gets a model, or the sentence that refuses the request.
        # Its value is the client, or None for a request that is back after its engine died.
        self._held: dict[asyncio.Future[LoadedModel | str], str | None] = {}

    @property
    def accepting(self) -> bool:
        return self._refusal is None

    @property
    def num_held(self) -> int:
        return len(self._held)

    def open(self, model: LoadedModel) -> None:
        self.model, self.latest, self._refusal = model, model, None
        self._release_held()

    def hold(self, cause: str = _SWITCHING) -> None:
        self.model, self._refusal, self._cause = None, None, cause

    def rest(self) -> None:
        """Holds requests for a model that is not in memory at all."""
        self.hold(NOT_LOADED)
        self.latest = None

    def refuse(self, why: str) -> None:
        self.model, self.latest, self._refusal = None, None, why
        self._release_held()

    def hand_over(self, successor: "Gate") -> None:
        """Passes the held requests on to another gate, which treats them as its own."""
        successor._held |= self._held
        self._held = {}
        successor._release_held()
        successor.on_change()

    def refusal(self) -> ApiError:
        return unavailable(self._refusal or STILL_LOADING)

    def require_latest(self) -> LoadedModel:
        """For questions that need no engine, and so need not wait. Raises a 503 if there is no such model."""
        if self.latest is None:
            raise self.refusal()
        return self.latest

    async def wait_for_traffic_to_leave(self, is_leaving: Callable[[], bool]) -> None:
        """While the pod leaves its Service, waits until other replicas get the traffic, so that few must be held."""
        now = asyncio.get_running_loop().time
        started = now()
        while is_leaving() and (elapsed := now() - started) < _MAX_LEAVE_SECONDS:
            if elapsed >= _MIN_LEAVE_SECONDS and now() - self._last_arrival >= _QUIET_SECONDS:
                return
            await asyncio.sleep(_LEAVE_POLL_SECONDS)

    @asynccontextmanager
    async def bind(self, client: str = "", held_since: float | None = None) -> AsyncIterator[LoadedModel]:
        """The model to answer with. It stays loaded until the block ends or the drain timeout passes.

        A request that is back after its engine died gives the loop's time of that death as `held_since`. Its hold
        timeout runs from then, and it is held however many others are.
        """
        self.now = asyncio.get_running_loop().time
        self._last_arrival = self.now()
        if self._refusal is not None:
            raise self.refusal()
        self.num_active += 1
        model = self.model
        try:
            if model:
                model.in_flight.enter()
            else:
                model = await self._wait(client, held_since)
            try:
                yield model
            finally:
                model.in_flight.leave()
        finally:
            self.num_active -= 1
            self.last_used = self.now()
            if model is None or not model.in_flight.count:
                self.on_change()

    async def _wait(self, client: str, held_since: float | None) -> LoadedModel:
        # Only a held request brings a model back into memory, so one is always let in.
        limit = max(self.limits.max_held_requests, self._cause == NOT_LOADED)
        if held_since is None and self.num_held >= limit:
            self._make_room_for(client)
        timeout = self.limits.hold_timeout
        spent = 0 if held_since is None else asyncio.get_running_loop().time() - held_since
        outcome: asyncio.Future[LoadedModel | str] = asyncio.get_running_loop().create_future()
        self._held[outcome] = client if held_since is None else None
        self.on_change()
        try:
            await asyncio.wait([outcome], timeout=timeout - spent)
        except asyncio.CancelledError:
            if outcome.done() and isinstance(model := outcome.result(), LoadedModel):
                model.in_flight.leave()
            raise
        finally:
            self._held.pop(outcome, None)
            # The request may have been handed over to another gate, which must not bind it now.
            outcome.cancel()
        if outcome.cancelled():
            why = f"{self.subject} {self._cause}, and was not"
            why = why if held_since is None else "The engine died, and no other was"
            raise unavailable(f"{why} ready within {timeout:g} s.")
        if isinstance(result := outcome.result(), str):
            raise unavailable(result)
        return result

    def _make_room_for(self, client: str) -> None:
        """Refuses the newest request of the client that has the most held, which may be the one that arrives."""
        refusal = f"{self.subject} {self._cause}, and {self.num_held} requests are waiting already."
        counts = Counter(each for each in self._held.values() if each is not None)
        largest = max(counts, key=counts.__getitem__, default=client)
        if counts[largest] <= counts[client] + 1:
            raise unavailable(refusal)
        del self._held[newest := next(outcome for outcome in reversed(self._held) if self._held[outcome] == largest)]
        if not newest.cancelled():
            newest.set_result(refusal)

    def _release_held(self) -> None:
        if (result := self.model or self._refusal) is None:
            return  # The gate is holding.
        held, self._held = self._held, {}
        for outcome in held:
            if outcome.cancelled():
                continue
            # The request is bound before it wakes, so a switch that follows at once drains it and cannot hold it again.
            if self.model:
                self.model.in_flight.enter()
            outcome.set_result(result)


def unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="model_unavailable")
