"""A server's model slots, which share one pool of engines and one arbiter of memory."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from hotseat_server.hosting.arbiter import Arbiter
from hotseat_server.hosting.checks import Checker, Routes
from hotseat_server.hosting.engines import EnginePool
from hotseat_server.hosting.history import SlotHistory, StateFolder
from hotseat_server.hosting.interfaces import Loader
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.hosting.model_list import ModelList
from hotseat_server.hosting.policy import HostPolicy, Listing
from hotseat_server.hosting.slot import Slot
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import MAX_EVENTS, Failure, ServerEvent, ServerStatus

__all__ = ["Host", "HostPolicy", "Listing"]

logger = logging.getLogger(__name__)


class Host:
    def __init__(self, loader: Loader, state: StateFolder | None = None, routes: Routes | None = None) -> None:
        self.engines = EnginePool(loader)
        self.events, self.arbiter = self.engines.events, Arbiter(self.engines)
        self.assignment: Assignment | None = None
        """What `assign` last took."""
        self.slots: list[Slot] = []
        self.hostname: str | None = None
        """For /status. It is set only in a pod."""
        self._checker, self._state = Checker(routes), StateFolder(None) if state is None else state
        self._server_events: deque[ServerEvent] = deque(maxlen=MAX_EVENTS)
        self._rejection: Failure | None = None
        self.is_stopped = False
        self._now: Callable[[], float] = time.monotonic
        # The slots that `run` has yet to start. None ends it.
        self._new_slots: asyncio.Queue[Slot | None] = asyncio.Queue()
        self._draining: set[Slot] = set()
        # When the host started, or when a slot that is gone last had a request.
        self._last_active: float | None = None
        self.default = self.add_slot()
        """The slot that answers a request which names no model."""
        self.policy = HostPolicy(self)

    def add_slot(self, name: str | None = None) -> Slot:
        """A slot with a name is one of several, and loads its model on demand."""
        history = SlotHistory(self._state, name, self._server_events)
        self.slots.append(slot := Slot(self.arbiter, history, self._checker, is_on_demand=name is not None))
        self._new_slots.put_nowait(slot)
        return slot

    def remove_slot(self, slot: Slot, refusal: str) -> None:
        """Its running requests finish, and those that it holds are refused."""
        self.slots.remove(slot)
        self._draining.add(slot)
        slot.supervisor.remove(refusal)

    def assign(self, assignment: Assignment) -> None:
        """Takes one model or a list, whichever the first assignment had."""
        if self.is_stopped:
            return
        if self.assignment is not None and bool(self.assignment.models) != bool(assignment.models):
            self.reject("A running server cannot go between spec.model and spec.models. Restart it, or undo the edit.")
            return
        self.assignment, self._rejection = assignment, None
        if not assignment.models:
            self.default.supervisor.assign(assignment)
            return
        if not isinstance(self.policy, ModelList):
            self.policy = ModelList(self)
        self.policy.assign(assignment)

    def reject(self, message: str) -> None:
        """Reports an assignment that could not be read. The assignment before it stays in force."""
        self._rejection = Failure(reason="InvalidSpec", message=message)
        logger.error("%s", message)

    def find(self, name: str | None) -> Slot:
        """The slot whose model has this name. Any other name gives the default slot."""
        return (self.policy.find(name) if name else None) or self.default

    def acquire(
        self, name: str | None, client: str = "", held_since: float | None = None
    ) -> AbstractAsyncContextManager[tuple[LoadedModel, str]]:
        """The model to answer with, and the name to answer under. `Gate.bind` has the rules."""
        return self.policy.acquire(name, client, held_since)

    def listings(self) -> dict[str, Listing]:
        """The models and adapters that a request may name."""
        return self.policy.listings()

    @property
    def serving(self) -> LoadedModel | None:
        """The model that answers a request which names none. None while such requests are held or refused."""
        return self.default.gate.model

    @property
    def accepting(self) -> bool:
        """Whether a request that names no model is answered, now or after a wait."""
        return self.default.gate.accepting

    def latest(self) -> LoadedModel:
        """The default slot's model, for questions that need no engine. Raises a 503 if it has none in memory."""
        return self.default.gate.require_latest()

    def peek(self, name: str | None) -> LoadedModel | None:
        """The loaded or parked model of this name, for questions that need no engine. It wakes nothing."""
        return self.policy.peek(name) if name else self.default.gate.latest

    def status(self) -> ServerStatus:
        status = self.policy.status()
        fields = {
            "error": self._rejection or status.error,
            "events": tuple(self._server_events),
            "models": tuple(slot.model_status() for slot in self.policy.described()),
            "hostname": self.hostname,
            "idle_seconds": self._idle_seconds(),
        }
        return status.model_copy(update=fields)

    async def run(self) -> None:
        """Runs the supervisors until `stop`."""
        self._now = asyncio.get_running_loop().time
        self._last_active = self._now()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.arbiter.run())
            while slot := await self._new_slots.get():
                tasks.create_task(self._run_slot(slot))

    def stop(self) -> None:
        """Gives up all loading. Running requests go on, and held requests are refused."""
        self.is_stopped = True
        self._new_slots.put_nowait(None)
        self.arbiter.stop()
        for slot in self.slots:
            slot.supervisor.stop()

    async def _run_slot(self, slot: Slot) -> None:
        slot.residency.changed_at = self._now()
        await slot.supervisor.run()
        if not self.is_stopped:
            await slot.residency.wait_for_drains()
            self._last_active = max(self._last_active or 0.0, slot.gate.last_used)
            self._draining.discard(slot)

    def _idle_seconds(self) -> float:
        if self._last_active is None or any(slot.gate.num_active for slot in (*self.slots, *self._draining)):
            return 0.0
        return self._now() - max(self._last_active, *(slot.gate.last_used for slot in self.slots))
