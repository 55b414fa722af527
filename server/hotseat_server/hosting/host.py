"""A server's model slots, which share one pool of engines and one ledger of memory."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

from hotseat_server.hosting.checks import Checker, Routes
from hotseat_server.hosting.engines import EnginePool
from hotseat_server.hosting.history import SlotHistory, StateFolder
from hotseat_server.hosting.interfaces import Loader
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.hosting.slot import Slot
from hotseat_server.hosting.states import State
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import ModelState, ServerStatus


@dataclass(frozen=True)
class Listing:
    context: int | None
    """The most tokens in a request, if that is known."""
    parent: str | None = None
    """The model that an adapter is for."""
    state: ModelState = ModelState.LOADED


def list_adapters(model: LoadedModel, parent: str) -> dict[str, Listing]:
    context = model.engine.prepared.plan.max_model_len
    return {name: Listing(context - each.info.soft_tokens, parent) for name, each in model.adapters.items()}


class Host:
    def __init__(self, loader: Loader, state: StateFolder | None = None, routes: Routes | None = None) -> None:
        self._checker = Checker(routes)
        self.engines = EnginePool(loader)
        self.events = self.engines.events
        self.slots: list[Slot] = []
        self.default = self.add_slot(SlotHistory(StateFolder(None) if state is None else state))
        """The slot that answers a request which names no model, and that /status describes."""
        self.incoming: Slot | None = None
        """The slot that is being loaded to take the default slot's place."""
        self.policy = HostPolicy(self)

    def add_slot(self, history: SlotHistory) -> Slot:
        """Slots are added before `run`."""
        self.slots.append(slot := Slot(self.engines, history, self._checker))
        return slot

    def find(self, name: str | None) -> Slot:
        """The slot whose model has this name. Any other name is for the default slot, whose next model may have it."""
        return next((slot for slot in self.slots if name and slot.answers_to(name)), self.default)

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
        """The model that serves or is being replaced, for questions that need no engine. Raises a 503 if none is."""
        return self.default.gate.require_latest()

    def peek(self, name: str | None) -> LoadedModel | None:
        """The loaded or parked model of this name, for questions that need no engine. It wakes nothing."""
        return self.find(name).gate.latest

    def status(self) -> ServerStatus:
        status = self.default.status()
        if self.incoming is None:
            # An empty host is ready if it takes a request to load a model.
            is_idle = self.default.supervisor.state is State.IDLE and not self.engines.is_draining
            return status.model_copy(update={"ready": True}) if is_idle and self.policy.loads_on_demand else status
        # To its readers, a change of slots is one switch: from what serves in the one to what is wanted in the other.
        incoming = self.incoming.status()
        fields = ("attempt", "wanted", "error", *(("phase", "progress") if self.incoming.steps.current else ()))
        return status.model_copy(update={name: getattr(incoming, name) for name in fields})

    async def run(self) -> None:
        """Runs the supervisors until `stop`."""
        await asyncio.gather(*(slot.supervisor.run() for slot in self.slots))

    def stop(self) -> None:
        """Gives up all loading. Running requests go on, and held requests are refused."""
        for slot in self.slots:
            slot.supervisor.stop()


class HostPolicy:
    """Decides which slot takes a model, and what becomes of a request whose model is not loaded.

    Under this base policy, each slot keeps the model that it is assigned, and no request loads one.
    """

    loads_on_demand = False

    def __init__(self, host: Host) -> None:
        self._host = host

    def slot_for(self, assignment: Assignment) -> Slot:
        return self._host.default

    @asynccontextmanager
    async def acquire(
        self, name: str | None, client: str, held_since: float | None
    ) -> AsyncIterator[tuple[LoadedModel, str]]:
        async with self._host.find(name).gate.bind(client, held_since) as model:
            yield model, model.name_for(name)

    def listings(self) -> dict[str, Listing]:
        listings: dict[str, Listing] = {}
        for slot in self._host.slots:
            # Only the default slot answers 503 while its first model loads.
            if slot.gate.latest or (slot is self._host.default and slot.supervisor.state is not State.IDLE):
                model = slot.gate.require_latest()
                listings |= dict.fromkeys(model.names, Listing(model.engine.prepared.plan.max_model_len))
                listings |= list_adapters(model, model.names[0])
        return listings

    def num_queued(self, slot: Slot) -> int:
        """How many requests wait for the slot's turn, apart from those that its gate holds."""
        return 0
