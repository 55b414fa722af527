"""Finds the model that a request names."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hotseat_server.switching.gate import Gate
from hotseat_server.switching.served import Served


class Models:
    """The one model that serves, under each of its names."""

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

    def contexts(self) -> dict[str, int | None]:
        """The names to list, each with its model's most tokens if that is known."""
        if self.gate.is_empty:
            return {}
        served = self.gate.latest()
        return dict.fromkeys(served.names, served.engine.prepared.plan.max_model_len)
