"""Changes the model of a server that follows no manifest: one change at a time, and each undone if it fails."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.capabilities import describe_loss
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.slot import Slot
from hotseat_server.hosting.states import State
from hotseat_server.hosting.strategy import can_share_engine
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import CAPABILITY_LOST, Failure


class ModelManager:
    def __init__(self, host: Host, first: Assignment | None) -> None:
        self.chosen = first
        """The model that the owner chose last, on the command line or through the admin routes."""
        self.slot_locks: defaultdict[Slot, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._host = host
        # Under inline loading, a model that is in the catalog has a slot there, and this one is for any other.
        self._own_slot = host.default
        self._lock = asyncio.Lock()
        self._attempts = itertools.count()

    async def start(self) -> None:
        """Returns only if the first model fails. That ends the server, since its owner is still watching."""
        async with self._lock:
            slot = self._host.default = self._host.policy.slot_for(self.chosen) if self.chosen else self._own_slot
            async with self.slot_locks[slot]:
                failure = await slot.supervisor.settle(self._numbered(self.chosen))
        if failure is None:
            await asyncio.Future()
        # Running the command again asks for the model anew, even if it once got the server killed.
        slot.history.clear_crash_marker()

    async def choose(self, assignment: Assignment | None) -> Failure | None:
        """Loads the owner's model. None unloads every model."""
        return await self.amend(lambda chosen: assignment)

    async def amend(self, change: Callable[[Assignment | None], Assignment | None]) -> Failure | None:
        """`change` gets the owner's model as earlier changes left it, so changes that arrive together all count."""

        async def apply() -> Failure | None:
            async with self._lock:
                assignment = change(self.chosen)
                return await (self._load(assignment) if assignment else self._unload())

        # A change that was abandoned halfway would not be undone.
        return await asyncio.shield(apply())

    async def switch(self, slot: Slot, assignment: Assignment) -> Failure | None:
        """Call it with the slot's lock. After a failure all is as it was, so no retry switches the model later."""
        before = slot.supervisor.assignment
        if slot.residency.is_on_demand and slot.gate.num_held and slot.supervisor.last_good is None:
            # These requests wait for the slot's first revision, and would be refused if this one failed in its place.
            await slot.supervisor.settle(before)
        if failure := await slot.supervisor.settle(self._numbered(assignment)):
            await slot.supervisor.settle(self._numbered(before), loads=False)
        return failure

    async def _load(self, assignment: Assignment) -> Failure | None:
        host, own, slot = self._host, self._own_slot, self._host.policy.slot_for(assignment)
        async with self.slot_locks[slot]:
            change = self.switch if slot is host.default else self._succeed_default
            if failure := await change(slot, assignment):
                return failure
            self.chosen, host.default = assignment, slot
        if slot is not own:
            own.history.remember_vector_space(slot.history.vector_space)
            own.gate.hand_over(slot.gate)
            await own.supervisor.settle(None)
        return None

    async def _succeed_default(self, slot: Slot, assignment: Assignment) -> Failure | None:
        """A model in another slot is held to the same rules as a switch, even if a request has loaded it already."""
        old, loaded = self._host.default.supervisor.last_good, slot.supervisor.last_good
        source, offered = assignment.wanted.model.source, old.capabilities if old else ()
        vector_space = (old and old.vector_space) or self._own_slot.history.vector_space
        successor = assignment.model_copy(update={"vector_space": vector_space})
        if loaded is None or not can_share_engine(loaded.revision, assignment.wanted):
            return await self.switch(slot, successor.model_copy(update={"capabilities": offered}))
        try:
            slot.history.check_vector_space(loaded, source, successor)
        except ModelError as error:
            return Failure(reason=error.reason, message=str(error))
        failure, engine = await self.switch(slot, successor), slot.residency.engine
        if engine and not failure and (loss := describe_loss(offered, engine.prepared, source)):
            slot.history.warn(CAPABILITY_LOST, loss)
        return failure

    async def _unload(self) -> Failure | None:
        self.chosen, self._host.default = None, self._own_slot
        for slot in self._host.slots:
            if slot is not self._own_slot:
                slot.residency.unload("an admin asked for that")
                if slot.supervisor.state is State.RESTING:
                    slot.residency.empty()  # Its next load resolves the source anew.
        failure = await self._own_slot.supervisor.settle(None)
        await asyncio.gather(*(slot.residency.wait_for_drains() for slot in self._host.slots))
        return failure

    def _numbered(self, assignment: Assignment | None) -> Assignment | None:
        attempt = next(self._attempts)
        return assignment and assignment.model_copy(update={"attempt": attempt})
