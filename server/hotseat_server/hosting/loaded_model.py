"""A revision that is loaded: all that a request needs, from its name to its last token."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.sources.locate import model_name
from hotseat_engine.process.adapters import AdapterFile
from hotseat_engine.process.client import EngineClient
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.http.errors import unknown_model
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.settings import Check, ModelSettings, ServerSettings


class Users:
    """Counts the requests that are bound to an engine."""

    def __init__(self) -> None:
        self._count = 0
        self._none = asyncio.Event()
        self._none.set()
        self._last_left = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._count else time.monotonic() - self._last_left

    def enter(self) -> None:
        self._count += 1
        self._none.clear()

    def leave(self) -> None:
        self._count -= 1
        self._last_left = time.monotonic()
        if self._count == 0:
            self._none.set()

    async def wait_until_gone(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._none.wait(), seconds)


@dataclass(frozen=True)
class LoadedModel:
    """Two revisions that differ only in their names and adapters share the engine and its users."""

    revision: Revision
    """With the commits that were loaded."""
    engine: EngineClient
    tokenizer: Tokenizer
    adapters: Mapping[str, AdapterFile] = field(default_factory=dict)
    """By name."""
    checks: tuple[Check, ...] = ()
    """Those that it has passed."""
    users: Users = field(default_factory=Users)
    names: tuple[str, ...] = ()
    former_names: tuple[str, ...] = ()
    """The previous revision's, which keep answering so that a switch fails no client."""
    shared_names: tuple[str, ...] = ()
    """Those that other replicas may answer to."""
    settings: ServerSettings = field(default_factory=ServerSettings)
    """As they were when it was last the wanted one. What they say of defaults and formats is about this model."""

    def sampling_defaults(self) -> dict[str, Any]:
        """The server's, over the model's own."""
        own = self.engine.prepared.sampling_defaults if self.settings.generation_config == "auto" else {}
        return {**own, **self.settings.sampling_defaults.as_params()}

    def name_for(self, requested: str | None) -> str:
        """The name to answer under. Raises a 404 for a model that is not this one."""
        if requested in self.names or self.adapter_for(requested):
            return str(requested)
        if not requested or requested in self.former_names + self.shared_names:
            return self.names[0]
        raise unknown_model(requested, [*self.names, *self.adapters])

    def adapter_for(self, requested: str | None) -> str | None:
        """The adapter that a request's `model` names, by itself or as BASE:ADAPTER. Either may have colons too."""
        if not requested or requested in self.names:
            return None
        bases = self.names + self.former_names + self.shared_names
        rests = (requested.removeprefix(f"{base}:") for base in bases)
        return next((name for name in (requested, *rests) if name in self.adapters), None)


def names_of(model: ModelSettings, assignment: Assignment) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, [*model.aliases, assignment.name, model_name(model.source)])))


def check_names(assignment: Assignment) -> None:
    wanted = assignment.wanted
    if taken := {adapter.name for adapter in wanted.adapters}.intersection(names_of(wanted.model, assignment)):
        raise ModelError("BadAdapter", f"The adapter {min(taken)} has a name of the model itself. Give it another.")
