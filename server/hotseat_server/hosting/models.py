"""Finds the model that a request names."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from hotseat_server.hosting.gate import Gate
from hotseat_server.hosting.served import Served


@dataclass(frozen=True)
class Listing:
    context: int | None
    """The most tokens in a request, if that is known."""
    parent: str | None = None
    """The model that an adapter is for."""


def list_adapters(served: Served, parent: str) -> dict[str, Listing]:
    context = served.engine.prepared.plan.max_model_len
    return {name: Listing(context - each.info.soft_tokens, parent) for name, each in served.adapters.items()}


class Models:
    """The one model that serves, under each of its names and with each of its adapters."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate

    @property
    def num_held(self) -> int:
        return self.gate.num_held

    @asynccontextmanager
    async def bind(self, name: str | None) -> AsyncIterator[tuple[Served, str]]:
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
