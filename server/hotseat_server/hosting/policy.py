"""How a host uses its slots. The base policy has one slot, and `model_list` and `inline` have the others."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hotseat_server.hosting.loaded_model import LastGood, LoadedModel
from hotseat_server.hosting.slot import Slot
from hotseat_server.hosting.states import State
from hotseat_spec.assignment import Assignment
from hotseat_spec.server_status import ModelState, ServerStatus

if TYPE_CHECKING:
    from hotseat_server.hosting.host import Host


@dataclass(frozen=True)
class Listing:
    context: int | None
    """The most tokens in a request, if that is known."""
    parent: str | None = None
    """The model that an adapter is for."""
    state: ModelState = ModelState.LOADED
    is_soft_prompt: bool = False
    """False until the adapter has been read."""


def list_model(good: LastGood, names: tuple[str, ...], state: ModelState) -> dict[str, Listing]:
    """A model that has been loaded, and its adapters."""
    adapters = {
        name: Listing(good.context - size, names[0], state, size > 0) for name, size in good.soft_tokens.items()
    }
    return dict.fromkeys(names, Listing(good.context, state=state)) | adapters


def list_assignment(assignment: Assignment, names: tuple[str, ...], state: ModelState) -> dict[str, Listing]:
    """A model that has yet to be loaded, and its adapters."""
    adapters = {adapter.name: Listing(None, names[0], state) for adapter in assignment.wanted.adapters}
    return dict.fromkeys(names, Listing(assignment.wanted.model.max_model_len, state=state)) | adapters


class HostPolicy:
    """Under this policy, every request goes to the default slot. `Host` documents the methods that it passes on."""

    def __init__(self, host: "Host") -> None:
        self._host = host

    def slot_for(self, assignment: Assignment) -> Slot:
        """Where the admin routes load this."""
        return self._host.default

    def find(self, name: str) -> Slot | None:
        return self._host.default

    @asynccontextmanager
    async def acquire(
        self, name: str | None, client: str, held_since: float | None
    ) -> AsyncIterator[tuple[LoadedModel, str]]:
        async with self._host.default.gate.bind(client, held_since) as model:
            yield model, model.name_for(name)

    def peek(self, name: str) -> LoadedModel | None:
        model = self._host.default.gate.latest
        return model if model and model.answers_to(name) else None

    def listings(self) -> dict[str, Listing]:
        slot = self._host.default
        if slot.supervisor.state is State.IDLE:
            return {}
        if (good := slot.supervisor.last_good) is None or not slot.gate.accepting:
            raise slot.gate.refusal()
        return list_model(good, good.names, slot.state)

    def status(self) -> ServerStatus:
        """Without the fields that every policy has alike."""
        return self._host.default.status()

    def described(self) -> list[Slot]:
        """The slots in `models` of /status."""
        default = self._host.default
        return [slot for slot in dict.fromkeys([default, *self._host.slots]) if slot.supervisor.assignment]

    def num_queued(self, slot: Slot) -> int:
        """How many requests wait for the slot, apart from those that its gate holds."""
        return 0
