"""The host's policy for inline loading: each model of a catalog has a slot, and a request for it loads it.

Manifests that differ only in names and adapters have one slot, so that the weights are loaded once. A request for
another of them switches that slot, which changes only the adapters.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace

from hotseat_server.hosting.gate import NOT_LOADED, unavailable
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.loaded_model import LoadedModel, names_of
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.hosting.policy import HostPolicy, Listing, list_assignment, list_model
from hotseat_server.hosting.slot import Slot
from hotseat_server.hosting.states import State
from hotseat_server.hosting.strategy import engine_key
from hotseat_server.http.errors import unknown_model
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import ModelState, ServerStatus

# A manifest whose adapters failed is not tried again for this long.
_COOLDOWN_SECONDS = 30.0


class InlineLoading(HostPolicy):
    def __init__(self, host: Host, manager: ModelManager, catalog: Mapping[str, Assignment]) -> None:
        """Adds an empty slot for each model. The host's first slot is left for any other model that the owner loads."""
        super().__init__(host)
        host.engines.loader.shares_device = bool(catalog)
        self._manager, self._catalog, self._own_slot = manager, catalog, host.default
        self._slots: dict[str, Slot] = {}
        self._slot_by_id: dict[str, Slot] = {}
        for each in catalog.values():
            if (key := engine_key(each.wanted)) not in self._slots:
                self._slots[key] = host.add_slot(each.name or names_of(each.wanted.model, each)[0])
                self._slots[key].supervisor.assign(_by_request(each))
            self._slot_by_id[each.wanted.id] = self._slots[key]
        self._indexed_for, self._by_name = manager.chosen, self._index()
        # Both are keyed by revision id. A cooldown is the time at which it ends, and the refusal to give until then.
        self._switches: dict[str, asyncio.Task[None]] = {}
        self._cooldowns: dict[str, tuple[float, str]] = {}
        self._queued: Counter[Slot] = Counter()

    def slot_for(self, assignment: Assignment) -> Slot:
        slot = self._slot_by_id.get(assignment.wanted.id)
        return slot or self._slots.get(engine_key(assignment.wanted), self._own_slot)

    def find(self, name: str) -> Slot | None:
        found = self._lookup(name)
        return found[2] if found else None

    @asynccontextmanager
    async def acquire(
        self, name: str | None, client: str, held_since: float | None
    ) -> AsyncIterator[tuple[LoadedModel, str]]:
        if not name:
            async with super().acquire(name, client, held_since) as bound:
                yield bound
            return
        began = asyncio.get_running_loop().time()
        while found := self._lookup(name):
            base_name, assignment, slot = found
            if _revision_in(slot) == assignment.wanted.id:
                async with slot.gate.bind(client, held_since) as model:
                    if model.revision.id == assignment.wanted.id:
                        self._host.default = slot
                        yield _as_named(model, base_name, assignment), name
                        return
            await self._wait_for_switch(name, assignment, slot, began)
        raise unknown_model(name, self.listings())

    def peek(self, name: str) -> LoadedModel | None:
        if (found := self._lookup(name)) is None:
            return None
        base_name, assignment, slot = found
        model = slot.gate.latest
        return _as_named(model, base_name, assignment) if model and model.revision.id == assignment.wanted.id else None

    def listings(self) -> dict[str, Listing]:
        first: dict[str, Listing] = {}
        listings: dict[str, Listing] = {}
        for name, assignment in self._known().items():
            slot = self.slot_for(assignment)
            is_there, good = _revision_in(slot) == assignment.wanted.id, slot.supervisor.last_good
            state = slot.state if is_there else ModelState.UNLOADED
            own = list_model(good, (name,), state) if good and is_there else list_assignment(assignment, (name,), state)
            listings |= {each: listing for each, listing in own.items() if each == name or each not in listings}
            if good and is_there and slot is self._host.default:
                first |= {each: listing for each, listing in own.items() if listings[each] is listing}
        # Clients take the first entry for the current model.
        return dict(sorted(listings.items(), key=lambda item: (item[0] not in first, item[1].parent is not None)))

    def status(self) -> ServerStatus:
        default = self._host.default
        status, fields = default.status(), dict[str, object]()
        # To a reader that knows one model, a load in another slot is a switch from what serves to what is wanted.
        if default.steps.current is None and (busy := next((s for s in self._host.slots if s.steps.current), None)):
            incoming = busy.status()
            fields = {name: getattr(incoming, name) for name in ("phase", "progress", "attempt", "wanted")}
        # An empty host is ready if it takes a request to load a model.
        if self._catalog and default.supervisor.state is State.IDLE and not default.residency.drains:
            fields["ready"] = True
        if default.supervisor.last_good is None and default.supervisor.state is not State.IDLE:
            fields["ready"] = False
        return status.model_copy(update=fields)

    def num_queued(self, slot: Slot) -> int:
        return self._queued[slot]

    def _known(self) -> dict[str, Assignment]:
        """The catalog's models and the owner's, by name."""
        chosen = self._manager.chosen
        return {**self._catalog, **(dict.fromkeys(names_of(chosen.wanted.model, chosen), chosen) if chosen else {})}

    def _index(self) -> dict[str, tuple[str, Assignment, Slot]]:
        models = {name: (name, each, self.slot_for(each)) for name, each in self._known().items()}
        index = dict(models)
        for name, found in models.items():
            for adapter in found[1].wanted.adapters:
                index.setdefault(adapter.name, found)
                index.setdefault(f"{name}:{adapter.name}", found)
        return index

    def _lookup(self, name: str) -> tuple[str, Assignment, Slot] | None:
        """The model that has this name or an adapter of this name, with the model's own name and its slot."""
        if self._indexed_for is not self._manager.chosen:
            self._indexed_for, self._by_name = self._manager.chosen, self._index()
        return self._by_name.get(name)

    async def _wait_for_switch(self, name: str, assignment: Assignment, slot: Slot, began: float) -> None:
        now, revision, limits = asyncio.get_running_loop().time, assignment.wanted.id, assignment.rollout
        if (cooldown := self._cooldowns.get(revision)) and now() < cooldown[0]:
            raise unavailable(cooldown[1])
        waits = f"{slot.gate.subject} {NOT_LOADED}"
        if self._queued[slot] >= max(limits.max_held_requests, 1):
            raise unavailable(f"{waits}, and {self._queued[slot]} requests are waiting already.")
        if revision not in self._switches:
            self._switches[revision] = asyncio.create_task(self._switch(name, assignment, slot))
        self._queued[slot] += 1
        try:
            done, _ = await asyncio.wait([self._switches[revision]], timeout=began + limits.hold_timeout - now())
        finally:
            self._queued[slot] -= 1
        if not done:
            raise unavailable(f"{waits}, and was not ready within {limits.hold_timeout:g} s.")

    async def _switch(self, name: str, assignment: Assignment, slot: Slot) -> None:
        wanted = assignment.wanted
        try:
            async with self._manager.slot_locks[slot]:
                # The owner may have chosen another model meanwhile.
                if (found := self._lookup(name)) is None or found[1].wanted.id != wanted.id:
                    return
                failure = await self._manager.switch(slot, _by_request(assignment))
        finally:
            del self._switches[wanted.id]
        if failure:
            why = f"{wanted.model.source} cannot be loaded. {failure.message}"
            self._cooldowns[wanted.id] = asyncio.get_running_loop().time() + _COOLDOWN_SECONDS, why


def _revision_in(slot: Slot) -> str | None:
    """The id of the revision that the slot's gate gives a request, unless the slot is being switched."""
    good, assignment = slot.supervisor.last_good, slot.supervisor.assignment
    if good is not None:
        return good.revision.id
    return assignment.wanted.id if assignment else None


def _by_request(assignment: Assignment) -> Assignment:
    # Each client gets the embedding model that it names, so no index is in danger.
    rollout = assignment.rollout.model_copy(update={"allow_embedding_change": True})
    return assignment.model_copy(update={"rollout": rollout, "chosen_by_request": True})


def _as_named(model: LoadedModel, name: str, assignment: Assignment) -> LoadedModel:
    """Two manifests may have one revision, and each its own names and settings."""
    return replace(model, names=(name,), settings=assignment.server)
