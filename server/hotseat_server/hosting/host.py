"""Finds the model that a request names."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from hotseat_server.hosting.gate import Gate
from hotseat_server.hosting.loaded_model import LoadedModel


@dataclass(frozen=True)
class Listing:
    context: int | None
    """The most tokens in a request, if that is known."""
    parent: str | None = None
    """The model that an adapter is for."""


def list_adapters(served: LoadedModel, parent: str) -> dict[str, Listing]:
    context = served.engine.prepared.plan.max_model_len
    return {name: Listing(context - each.info.soft_tokens, parent) for name, each in served.adapters.items()}


class Host:
    """The one model that serves, under each of its names and with each of its adapters."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate

    @property
    def num_held(self) -> int:
        return self.gate.num_held

    @property
    def serving(self) -> LoadedModel | None:
        """The model that answers a request which names none. None while such requests are held or refused."""
        return self.gate.served

    @property
    def accepting(self) -> bool:
        """Whether a request that names no model is answered, now or after a wait."""
        return self.gate.accepting

    def latest(self) -> LoadedModel:
        """The model that serves or is being replaced, for questions that need no engine. Raises a 503 if none is."""
        return self.gate.latest()

    @asynccontextmanager
    async def acquire(self, name: str | None) -> AsyncIterator[tuple[LoadedModel, str]]:
        """The revision to answer with, and the name to answer under."""
        async with self.gate.bind() as served:
            yield served, served.name_for(name)

    def listings(self) -> dict[str, Listing]:
        """By name."""
        if self.gate.is_empty:
            return {}
        served = self.gate.latest()
        own = dict.fromkeys(served.names, Listing(served.engine.prepared.plan.max_model_len))
        return own | list_adapters(served, served.names[0])
