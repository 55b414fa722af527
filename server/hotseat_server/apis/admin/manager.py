"""Asks the supervisor for one model after another, and waits for each outcome."""

import asyncio
from collections.abc import Callable

from hotseat_server.hosting.supervisor import Supervisor
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import Failure


class Manager:
    def __init__(self, supervisor: Supervisor, first: Assignment | None) -> None:
        self.own = first
        """The model that the owner chose last, on the command line or through the admin routes."""
        self._supervisor = supervisor
        self._turn = asyncio.Lock()
        self._attempt = 0

    async def start(self) -> None:
        """Returns only if the first model fails. That ends the server, since its owner is still watching."""
        async with self._turn:
            failure = await self._ask(self.own)
        if failure is None:
            await asyncio.Future()

    async def choose(self, assignment: Assignment | None) -> Failure | None:
        """None unloads."""
        return await self.amend(lambda own: assignment)

    async def amend(self, change: Callable[[Assignment | None], Assignment | None]) -> Failure | None:
        """`change` sees the owner's model as it is when its turn comes, so changes that come together all count."""
        async with self._turn:
            assignment = change(self.own)
            if (failure := await self._try(assignment)) is None:
                self.own = assignment
            return failure

    async def switch(self, assignment: Assignment | None) -> Failure | None:
        async with self._turn:
            return await self._try(assignment)

    async def _try(self, assignment: Assignment | None) -> Failure | None:
        """After a failure all is as it was, so that no retry switches the model later, when nobody expects it."""
        before = self._supervisor.assignment
        if failure := await self._ask(assignment):
            await self._ask(before)
        return failure

    async def _ask(self, assignment: Assignment | None) -> Failure | None:
        numbered = assignment and assignment.model_copy(update={"attempt": self._attempt})
        self._attempt += 1
        return await self._supervisor.settle(numbered)
