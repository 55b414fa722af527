"""Holds the requests that no pod can take, and tells the operator whether pods are needed."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from hotseat_router.fleet import Fleet
from hotseat_spec.errors import ApiError

# Those who wait for demand must leave connections of the status port for its probes.
_MAX_WATCHING = 16


class Holding:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        fleet.on_change = self._wake_all
        self.running = 0
        self.requests = 0
        """How many have been held or passed to a pod."""
        self._num_active = 0
        self._idle_since = time.monotonic()
        # In order of arrival, so that requests go out in that order.
        self._held: dict[asyncio.Future[None], None] = {}
        self._demand = asyncio.Event()
        self._num_watching = 0
        self._refusal: str | None = None

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def idle_seconds(self) -> float:
        return 0 if self._num_active else time.monotonic() - self._idle_since

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """A request for a model is held or running."""
        self._num_active += 1
        self.requests += 1
        try:
            yield
        finally:
            self._num_active -= 1
            self._idle_since = time.monotonic()

    @contextlib.contextmanager
    def passing(self) -> Iterator[None]:
        """A pod has a request that is `active`."""
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1

    def check_open(self) -> None:
        """Raises the reason why no request is held."""
        if why := self._refusal or self._fleet.routes.no_pods:
            raise unavailable(why)

    async def wait(self, since: float, seconds: float) -> None:
        """Returns after `seconds`, or once the pods have changed. `since` is when the request arrived."""
        self.check_open()
        limits = self._fleet.routes.rollout
        # Even a request that is refused asks for a pod, or none would ever start with a limit of 0.
        self._demand.set()
        self._demand.clear()
        if (left := since + limits.hold_timeout - time.monotonic()) <= 0:
            raise unavailable(f"No replica could take the request within {limits.hold_timeout:g} s.")
        if self.held >= limits.max_held_requests:
            raise unavailable(f"No replica can take the request yet, and {self.held} requests are waiting already.")
        changed = asyncio.get_running_loop().create_future()
        self._held[changed] = None
        self._fleet.hurry(True)
        try:
            await asyncio.wait([changed], timeout=min(left, seconds))
        finally:
            del self._held[changed]
            if not self._held:
                self._fleet.hurry(False)

    async def until_demand(self, seconds: float) -> None:
        if self._held or self._num_watching >= _MAX_WATCHING:
            return
        self._num_watching += 1
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._demand.wait(), seconds)
        finally:
            self._num_watching -= 1

    def refuse(self, why: str) -> None:
        self._refusal = why
        self._wake_all()

    def _wake_all(self) -> None:
        for changed in self._held:
            if not changed.done():
                changed.set_result(None)


def unavailable(message: str) -> ApiError:
    return ApiError(503, message, code="model_unavailable")
