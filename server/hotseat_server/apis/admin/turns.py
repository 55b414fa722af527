"""Lets clients that want different models take turns.

Requests for a model that is not loaded wait together, and all get in when it is. Models get their turns in the order
in which they were first asked for, so none starves. A turn lasts twice as long as its load took, unless the model
falls idle, so that loading takes at most a third of a busy server's time.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NoReturn

from hotseat_server.apis.admin.manager import Manager
from hotseat_server.hosting.gate import Gate
from hotseat_server.hosting.host import Host, Listing, list_adapters
from hotseat_server.hosting.loaded_model import LoadedModel, names_of
from hotseat_server.http.errors import ApiError, unknown_model
from hotseat_spec.assignment import Assignment

_TURN_PER_LOAD = 2
_LEAST_TURN_SECONDS = 1.0
# A client that has had an answer gets this long to send its next request.
_IDLE_SECONDS = 0.25
# Each try may unload the serving model, so a model that failed is not tried again for a while.
_FAILURE_SECONDS = 30.0


class Turns(Host):
    def __init__(self, gate: Gate, manager: Manager, catalog: Mapping[str, Assignment]) -> None:
        super().__init__(gate)
        self._manager, self._catalog = manager, catalog
        # Both by revision.
        self._queues: dict[str, tuple[Assignment, Gate]] = {}
        self._failures: dict[str, tuple[float, str]] = {}
        self._asked = asyncio.Event()

    @property
    def num_held(self) -> int:
        return self.gate.num_held + sum(queue.num_held for _, queue in self._queues.values())

    def listings(self) -> dict[str, Listing]:
        served, known = self.gate.served, self._known()
        listings = {name: Listing(each.wanted.model.max_model_len) for name, each in known.items()}
        for name, each in known.items():
            for adapter in each.wanted.adapters:
                listings.setdefault(adapter.name, Listing(None, name))
        loaded = [name for name, each in known.items() if served and each.wanted.id == served.revision.id]
        if served is None or not loaded:
            return listings
        # Clients take the first for the current one.
        first = dict.fromkeys(loaded, Listing(served.engine.prepared.plan.max_model_len))
        first |= {
            name: each
            for name, each in list_adapters(served, loaded[0]).items()
            if each.parent == listings[name].parent
        }
        return first | listings | first

    @asynccontextmanager
    async def acquire(self, name: str | None) -> AsyncIterator[tuple[LoadedModel, str]]:
        if not name:
            async with super().acquire(name) as bound:
                yield bound
            return
        base, assignment = self._find(name)
        async with self._gate_for(assignment).bind() as served:
            # Two manifests may have one revision, and each its own names and settings.
            yield replace(served, names=(base,), settings=assignment.server), name

    async def run(self) -> NoReturn:
        turn_ends = 0.0
        try:
            while True:
                await self._asked.wait()
                await self._finish_turn(turn_ends)
                revision, (assignment, queue) = next(iter(self._queues.items()))
                began = time.monotonic()
                # Unless its clients have all hung up.
                if queue.num_held:
                    await self._load(assignment, queue)
                    took = time.monotonic() - began
                    turn_ends = time.monotonic() + max(_TURN_PER_LOAD * took, _LEAST_TURN_SECONDS)
                del self._queues[revision]
                if not self._queues:
                    self._asked.clear()
        finally:
            for _, queue in self._queues.values():
                queue.refuse("The server is shutting down.")

    def _known(self) -> dict[str, Assignment]:
        own = self._manager.own
        return {**self._catalog, **(dict.fromkeys(names_of(own.wanted.model, own), own) if own else {})}

    def _find(self, name: str) -> tuple[str, Assignment]:
        """The model that has this name or an adapter of this name, and its own name."""
        if name in (known := self._known()):
            return name, known[name]
        for base, each in known.items():
            if any(name in (adapter.name, f"{base}:{adapter.name}") for adapter in each.wanted.adapters):
                return base, each
        raise unknown_model(name, self.listings())

    def _gate_for(self, assignment: Assignment) -> Gate:
        revision, served = assignment.wanted.id, self.gate.served
        # Also while the next is being prepared. The switch does not wait for a pause.
        if served is not None and served.revision.id == revision:
            return self.gate
        failed_at, why = self._failures.get(revision, (-_FAILURE_SECONDS, ""))
        if time.monotonic() - failed_at < _FAILURE_SECONDS:
            raise ApiError(503, why, code="model_unavailable")
        if revision not in self._queues:
            queue = Gate()
            queue.limits = assignment.rollout
            queue.hold()
            self._queues[revision] = assignment, queue
            self._asked.set()
        return self._queues[revision][1]

    async def _finish_turn(self, ends: float) -> None:
        while (served := self.gate.served) and time.monotonic() < ends and served.users.idle_seconds < _IDLE_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _load(self, assignment: Assignment, queue: Gate) -> None:
        # Each client gets the embedding model that it names, so no index is in danger.
        rollout = assignment.rollout.model_copy(update={"allow_embedding_change": True})
        failure = await self._manager.switch(assignment.model_copy(update={"rollout": rollout}))
        served = self.gate.served
        if served is not None and served.revision.id == assignment.wanted.id:
            queue.open(served)
            return
        why = f"{assignment.wanted.model.source} cannot be loaded. {failure.message if failure else ''}".strip()
        self._failures[assignment.wanted.id] = time.monotonic(), why
        queue.refuse(why)
