"""The host's policy for spec.models: each entry has a slot, and any of them answers on demand."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from hotseat_server.hosting.loaded_model import LoadedModel, names_of
from hotseat_server.hosting.policy import HostPolicy, Listing, list_assignment, list_model
from hotseat_server.hosting.slot import Slot
from hotseat_server.hosting.states import Position, State
from hotseat_server.http.errors import unknown_model
from hotseat_spec.assignment import MODEL_LIST, Assignment, ModelAssignment
from hotseat_spec.server_status import ModelState, ServerPhase, ServerStatus

if TYPE_CHECKING:
    from hotseat_server.hosting.host import Host

# A model's size is known only after its download. Once this many turned out not to fit, no more are fetched to fill
# free memory, or every replica would download the whole list.
_MAX_MISFITS = 2


class ModelList(HostPolicy):
    def __init__(self, host: "Host") -> None:
        """Takes the place of the host's first slot, which must never have had a model."""
        super().__init__(host)
        host.engines.loader.shares_device, host.arbiter.refill = True, self._refill
        host.slots.pop().supervisor.stop()
        self._assignment = Assignment(wanted=MODEL_LIST)
        self._slots: dict[str, Slot] = {}
        self._ranks: dict[Slot, dict[str, int]] = {}
        self._by_name: dict[str, Slot] | None = None
        self._is_ready = False

    def assign(self, assignment: Assignment) -> None:
        before, self._assignment, old = self._assignment, assignment, self._slots
        shared = ("rollout", "server", "sharing", "cache_size")
        is_same = all(getattr(before, name) == getattr(assignment, name) for name in shared)
        unchanged = {entry.name: entry for entry in before.models} if is_same else {}
        self._slots = {entry.name: old.get(entry.name) or self._add(entry.name) for entry in assignment.models}
        for name, slot in old.items():
            if name not in self._slots:
                self._host.remove_slot(slot, f"The model {name} has been removed.")
                del self._ranks[slot]
        for entry in assignment.models:
            if unchanged.get(entry.name) != entry:
                self._assign_entry(entry)
        self._host.default = next(iter(self._slots.values()))
        self._by_name = None
        self._share_blame()
        self._host.arbiter.stir()

    def find(self, name: str) -> Slot | None:
        if self._by_name is None:
            self._by_name = self._index()
        return self._by_name.get(name)

    @asynccontextmanager
    async def acquire(
        self, name: str | None, client: str, held_since: float | None
    ) -> AsyncIterator[tuple[LoadedModel, str]]:
        if (slot := self.find(name) if name else self._host.default) is None:
            raise unknown_model(str(name), self.listings())
        async with slot.gate.bind(client, held_since) as bound:
            model = self._as_asked(bound, name)
            yield model, model.name_for(name)

    def peek(self, name: str) -> LoadedModel | None:
        slot = self.find(name)
        return self._as_asked(slot.gate.latest, name) if slot and slot.gate.latest else None

    def listings(self) -> dict[str, Listing]:
        listings: dict[str, Listing] = {}
        for slot in self._slots.values():
            assignment, good = slot.supervisor.assignment, slot.supervisor.last_good
            assert assignment is not None
            if good and (good.model or good.revision.id == assignment.wanted.id or slot.supervisor.error):
                listings |= list_model(good, good.names, slot.state)
            else:
                listings |= list_assignment(assignment, names_of(assignment.wanted.model, assignment), slot.state)
        return listings

    def described(self) -> list[Slot]:
        return list(self._slots.values())

    def status(self) -> ServerStatus:
        slots, whole = self._slots.values(), MODEL_LIST.status()
        good = next(filter(None, (slot.supervisor.last_good for slot in slots)), None)
        is_ready = self._check_ready()
        working = None if is_ready else next((slot for slot in slots if slot.steps.current), None)
        if self._host.is_stopped:
            phase = ServerPhase.STOPPING
        elif is_ready or working:
            phase = working.phase() if working else ServerPhase.SERVING
        else:
            phase = ServerPhase.FAILED if all(s.state is ModelState.FAILED for s in slots) else ServerPhase.STARTING
        return ServerStatus(
            phase=phase.value,
            ready=is_ready and not self._host.is_stopped,
            others_serve=self._assignment.others_serve,
            attempt=self._assignment.attempt,
            wanted=whole,
            serving=whole if is_ready else None,
            progress=working and working.steps.progress,
            device=good and good.device,
            backend=good and good.backend,
        )

    def _check_ready(self) -> bool:
        """A server stays ready, since no one model's trouble may take the others out of the Service."""
        if not self._is_ready:
            pinned = (slot.supervisor for slot in self._slots.values() if slot.residency.is_pinned)
            self._is_ready = self._has_loaded() and all(each.last_good or each.error for each in pinned)
        return self._is_ready

    def _has_loaded(self) -> bool:
        return self._is_ready or any(slot.supervisor.last_good for slot in self._slots.values())

    def _add(self, name: str) -> Slot:
        slot = self._host.add_slot(name)
        slot.residency.on_revision = lambda: self._rank_names(slot)
        return slot

    def _assign_entry(self, entry: ModelAssignment) -> None:
        slot = self._slots[entry.name]
        slot.residency.is_pinned, slot.residency.preloads = entry.pinned, entry.preload or entry.pinned
        slot.supervisor.assign(self._assignment.for_entry(entry))
        slot.residency.update()
        self._rank_names(slot)

    def _share_blame(self) -> None:
        """A kill during several loads convicts none of them. Tried one at a time, the culprit shows itself."""
        suspects = [
            slot.history
            for slot in self._slots.values()
            if (load := slot.history.interrupted_load) and not load.is_repeat
        ]
        if len(suspects) > 1:
            self._host.arbiter.load_one_at_a_time()
            for history in suspects:
                history.shares_blame = True

    def _as_asked(self, model: LoadedModel, name: str | None) -> LoadedModel:
        """The first model answers to the ModelServer's name too."""
        is_servers = name and self._assignment.name and name.partition(":")[0] == self._assignment.name
        return replace(model, peer_names=(*model.peer_names, str(self._assignment.name))) if is_servers else model

    def _rank_names(self, slot: Slot) -> None:
        """An edit may move an alias or an adapter to another entry. The name goes over once that entry serves it."""
        assignment, good = slot.supervisor.assignment, slot.residency.last_good
        assert assignment is not None
        adapters = {adapter.name for adapter in assignment.wanted.adapters}
        wanted = {*names_of(assignment.wanted.model, assignment), *adapters}
        served = {*good.names, *good.former_names, *good.soft_tokens} if good and good.model else wanted
        adapters |= set(good.soft_tokens if good else ())
        ranks = {name: 2 * (name in served) + (name in wanted) for name in slot.names()} | {str(assignment.name): 4}
        ranks = {f"{base}:{adapter}": 0 for base in ranks.keys() - adapters for adapter in adapters} | ranks
        if ranks != self._ranks.get(slot):
            self._ranks[slot], self._by_name = ranks, None

    def _index(self) -> dict[str, Slot]:
        claims = [(rank, name, slot) for slot, ranks in self._ranks.items() for name, rank in ranks.items()]
        index = {name: slot for _, name, slot in sorted(claims, key=lambda claim: claim[0])}
        if not (own := self._assignment.name):
            return index
        first = self._host.default
        qualified = (name.partition(":")[2] for name in self._ranks[first] if ":" in name)
        return dict.fromkeys([own, *(f"{own}:{adapter}" for adapter in qualified)], first) | index

    def _refill(self) -> None:
        """Brings in one more model that fits in the free memory, the most recently used first."""
        arbiter, now = self._host.arbiter, asyncio.get_running_loop().time()
        # A server is not ready before some model has loaded, however long it has been idle.
        timeout = arbiter.settings.idle_timeout if self._has_loaded() else None
        unknown, num_misfits = None, 0
        for slot in sorted(self._slots.values(), key=lambda slot: -slot.gate.last_used):
            residency, supervisor = slot.residency, slot.supervisor
            is_unloaded = supervisor.state is State.RESTING and supervisor.error is None
            if not (is_unloaded or residency.position is Position.PARKED):
                continue
            if timeout is not None and now - residency.active_at >= timeout:
                continue
            if (plan := residency.plan if is_unloaded else residency.plan_when_awake()) is None:
                unknown = unknown or residency
            elif arbiter.has_free_room(residency, plan) or not self._host.engines.ledger.plans:
                residency.refill()
                return
            else:
                num_misfits += supervisor.last_good is None
        if unknown and num_misfits < _MAX_MISFITS:
            unknown.refill()
