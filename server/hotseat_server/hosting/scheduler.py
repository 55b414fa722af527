"""The host's policy for inline loading: each model of a catalog has a slot, and the slots take turns.

Requests for a model that is not loaded wait together, and all get in when it is. Models get their turns in the order
in which they were first asked for, so none starves. A turn lasts twice as long as its load took, unless the model
falls idle, so that loading takes at most a third of a busy server's time.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import NoReturn

from hotseat_server.hosting.gate import SHUTTING_DOWN, Gate, unavailable
from hotseat_server.hosting.host import Host, HostPolicy, Listing, list_adapters
from hotseat_server.hosting.loaded_model import LoadedModel, names_of
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.hosting.slot import Slot
from hotseat_server.hosting.strategy import can_share_engine
from hotseat_server.http.errors import unknown_model
from hotseat_spec.assignment import Assignment, Revision

_TURN_PER_LOAD = 2
_MIN_TURN_SECONDS = 1.0
_TURN_POLL_SECONDS = 0.02
# A client that has had an answer gets this long to send its next request.
_IDLE_SECONDS = 0.25
# Each try may unload the serving model, so a model that failed is not tried again for a while.
_COOLDOWN_SECONDS = 30.0


@dataclass(frozen=True)
class _QueuedTurn:
    """A revision that waits to be loaded, and the gate that holds its requests meanwhile."""

    assignment: Assignment
    slot: Slot
    gate: Gate = field(default_factory=Gate)


class ModelScheduler(HostPolicy):
    def __init__(self, host: Host, manager: ModelManager, catalog: Mapping[str, Assignment]) -> None:
        """Adds an empty slot for each model. The host's first slot is left for any other model that the owner loads."""
        super().__init__(host)
        self.loads_on_demand = bool(catalog)
        self._manager, self._catalog = manager, catalog
        self._owners_slot = host.default
        self._slots: list[tuple[Revision, Slot]] = []
        for assignment in catalog.values():
            if self.slot_for(assignment) is self._owners_slot:
                self._slots.append((assignment.wanted, host.add_slot(host.default.history)))
        # Both are keyed by revision id. A cooldown is the time at which it ends, and the refusal to give until then.
        self._turns: dict[str, _QueuedTurn] = {}
        self._cooldowns: dict[str, tuple[float, str]] = {}
        self._queue: asyncio.Queue[_QueuedTurn] = asyncio.Queue()

    def slot_for(self, assignment: Assignment) -> Slot:
        """Revisions that differ only in names and adapters have one slot, so going between them loads no engine."""
        slots = (slot for revision, slot in self._slots if can_share_engine(revision, assignment.wanted))
        return next(slots, self._owners_slot)

    def num_queued(self, slot: Slot) -> int:
        return sum(turn.gate.num_held for turn in self._turns.values() if turn.slot is slot)

    def listings(self) -> dict[str, Listing]:
        model, known = self._host.serving, self._known()
        listings = {name: Listing(each.wanted.model.max_model_len) for name, each in known.items()}
        for name, each in known.items():
            for adapter in each.wanted.adapters:
                listings.setdefault(adapter.name, Listing(None, name))
        loaded = [name for name, each in known.items() if model and each.wanted.id == model.revision.id]
        if model is None or not loaded:
            return listings
        # Clients take the first entry for the current model.
        first = dict.fromkeys(loaded, Listing(model.engine.prepared.plan.max_model_len))
        adapters = list_adapters(model, loaded[0])
        first |= {name: each for name, each in adapters.items() if each.parent == listings[name].parent}
        return first | listings | first

    @asynccontextmanager
    async def acquire(
        self, name: str | None, client: str, held_since: float | None
    ) -> AsyncIterator[tuple[LoadedModel, str]]:
        if not name:
            async with super().acquire(name, client, held_since) as bound:
                yield bound
            return
        base_name, assignment = self._find(name)
        async with self._gate_for(assignment).bind(client, held_since) as model:
            # Two manifests may have one revision, and each its own names and settings.
            yield replace(model, names=(base_name,), settings=assignment.server), name

    async def run(self) -> NoReturn:
        now, turn_ends = asyncio.get_running_loop().time, 0.0
        try:
            while True:
                turn = await self._queue.get()
                await self._let_turn_finish(turn_ends)
                # A turn whose clients have all hung up is skipped.
                if turn.gate.num_held:
                    began = now()
                    await self._load(turn)
                    turn_ends = now() + max(_TURN_PER_LOAD * (now() - began), _MIN_TURN_SECONDS)
                # The turn's gate would keep its model in memory until the next turn, even after it is unloaded.
                del self._turns[turn.assignment.wanted.id], turn
        finally:
            for turn in self._turns.values():
                turn.gate.refuse(SHUTTING_DOWN)

    def _known(self) -> dict[str, Assignment]:
        """The catalog's models and the owner's, by name."""
        chosen = self._manager.chosen
        return {**self._catalog, **(dict.fromkeys(names_of(chosen.wanted.model, chosen), chosen) if chosen else {})}

    def _find(self, name: str) -> tuple[str, Assignment]:
        """The model that has this name or an adapter of this name, and the model's own name."""
        if name in (known := self._known()):
            return name, known[name]
        for base_name, each in known.items():
            if any(name in (adapter.name, f"{base_name}:{adapter.name}") for adapter in each.wanted.adapters):
                return base_name, each
        raise unknown_model(name, self.listings())

    def _gate_for(self, assignment: Assignment) -> Gate:
        revision, model = assignment.wanted.id, self._host.serving
        # The loaded model takes requests even while the next is being prepared. The switch does not wait for a pause.
        if model is not None and model.revision.id == revision:
            return self._host.default.gate
        if (cooldown := self._cooldowns.get(revision)) and asyncio.get_running_loop().time() < cooldown[0]:
            raise unavailable(cooldown[1])
        if revision not in self._turns:
            turn = self._turns[revision] = _QueuedTurn(assignment, self.slot_for(assignment))
            turn.gate.limits = assignment.rollout
            turn.gate.hold()
            self._queue.put_nowait(turn)
        return self._turns[revision].gate

    async def _let_turn_finish(self, ends: float) -> None:
        now = asyncio.get_running_loop().time
        while (model := self._host.serving) and now() < ends and model.in_flight.idle_seconds < _IDLE_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(_TURN_POLL_SECONDS)

    async def _load(self, turn: _QueuedTurn) -> None:
        wanted = turn.assignment.wanted
        # Each client gets the embedding model that it names, so no index is in danger.
        rollout = turn.assignment.rollout.model_copy(update={"allow_embedding_change": True})
        failure = await self._manager.switch(
            turn.assignment.model_copy(update={"rollout": rollout, "chosen_by_request": True})
        )
        if (model := self._host.serving) and model.revision.id == wanted.id:
            turn.gate.open(model)
            return
        why = f"{wanted.model.source} cannot be loaded. {failure.message if failure else ''}".strip()
        self._cooldowns[wanted.id] = asyncio.get_running_loop().time() + _COOLDOWN_SECONDS, why
        turn.gate.refuse(why)
