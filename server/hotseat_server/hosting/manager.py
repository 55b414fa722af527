"""Changes the model of a server that follows no manifest: one change at a time, and each undone if it fails."""

import asyncio
import itertools
from collections.abc import Callable

from hotseat_server.hosting.host import Host
from hotseat_server.hosting.slot import Slot
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import Failure


class ModelManager:
    def __init__(self, host: Host, first: Assignment | None) -> None:
        self.chosen = first
        """The model that the owner chose last, on the command line or through the admin routes."""
        self._host = host
        self._lock = asyncio.Lock()
        self._attempts = itertools.count()

    async def start(self) -> None:
        """Returns only if the first model fails. That ends the server, since its owner is still watching."""
        async with self._lock:
            self._host.default = self._slot_for(self.chosen)
            failure = await self._settle(self._host.default, self.chosen)
        if failure is None:
            await asyncio.Future()
        # Running the command again asks for the model anew, even if it once got the server killed.
        self._host.default.history.clear_crash_marker()

    async def choose(self, assignment: Assignment | None) -> Failure | None:
        """Loads the owner's model. None unloads."""
        return await self.amend(lambda chosen: assignment)

    async def amend(self, change: Callable[[Assignment | None], Assignment | None]) -> Failure | None:
        """`change` gets the owner's model as earlier changes left it, so changes that arrive together all count."""

        async def apply() -> Failure | None:
            async with self._lock:
                assignment = change(self.chosen)
                if (failure := await self._switch(assignment)) is None:
                    self.chosen = assignment
                return failure

        # A change that was abandoned halfway would leave two slots loaded.
        return await asyncio.shield(apply())

    async def switch(self, assignment: Assignment) -> Failure | None:
        """Loads a model that a client asked for, which does not become the owner's."""
        async with self._lock:
            return await self._switch(assignment)

    async def _switch(self, assignment: Assignment | None) -> Failure | None:
        """After a failure all is as it was, so that no retry switches the model later, when nobody expects it."""
        host, outgoing, incoming = self._host, self._host.default, self._slot_for(assignment)
        before = outgoing.supervisor.assignment
        host.incoming = None if incoming is outgoing else incoming
        if failure := await self._settle(incoming, assignment):
            await self._settle(outgoing, before)
        if host.incoming is not None:
            host.incoming = None
            host.default, vacated = (outgoing, incoming) if failure else (incoming, outgoing)
            vacated.gate.hand_over(host.default.gate)
            await vacated.supervisor.settle(None)
        if assignment is None:
            await host.engines.wait_for_drains()
        return failure

    def _slot_for(self, assignment: Assignment | None) -> Slot:
        return self._host.policy.slot_for(assignment) if assignment else self._host.default

    async def _settle(self, slot: Slot, assignment: Assignment | None) -> Failure | None:
        attempt = next(self._attempts)
        numbered = assignment and assignment.model_copy(update={"attempt": attempt})
        return await slot.supervisor.settle(numbered, outgoing=self._host.default.supervisor)
