"""A revision that is loaded: all that a request needs, from the model's name to its last token."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.sources.locate import model_name
from hotseat_engine.process.adapters import AdapterFile
from hotseat_engine.spec.stamps import Stamp
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.hosting.capabilities import capabilities_of
from hotseat_server.hosting.interfaces import EngineHandle, MetricLabels
from hotseat_server.http.errors import unknown_model
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.checks import Check
from hotseat_spec.settings import ModelSettings, ServerSettings


class InFlightRequests:
    """Counts the requests that are bound to an engine."""

    def __init__(self) -> None:
        self.count = 0
        self._none = asyncio.Event()
        self._none.set()

    def enter(self) -> None:
        self.count += 1
        self._none.clear()

    def leave(self) -> None:
        self.count -= 1
        if self.count == 0:
            self._none.set()

    async def wait_until_none(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._none.wait(), seconds)


@dataclass(frozen=True)
class LoadedModel:
    """Two revisions that differ only in their names and adapters share the engine and its count of requests."""

    revision: Revision
    """Pinned to the commits that were loaded."""
    engine: EngineHandle
    tokenizer: Tokenizer
    adapters: Mapping[str, AdapterFile] = field(default_factory=dict)
    """The adapters by name."""
    labels: MetricLabels = field(default_factory=MetricLabels)
    passed_checks: tuple[Check, ...] = ()
    in_flight: InFlightRequests = field(default_factory=InFlightRequests)
    names: tuple[str, ...] = ()
    former_names: tuple[str, ...] = ()
    """The previous revision's names, which keep answering so that a switch fails no client."""
    peer_names: tuple[str, ...] = ()
    """The names that other replicas may answer to. Clients cannot choose their replica, so these work here too."""
    settings: ServerSettings = field(default_factory=ServerSettings)
    """The server's settings from when this revision was last wanted. Their defaults and formats are for this model."""

    def named_for(self, assignment: Assignment, predecessor: "LastGood | None") -> Self:
        """The model with the names and settings under which it serves. `predecessor` is the model that served last."""
        names, former_names, settings = names_of(self.revision.model, assignment), self.former_names, assignment.server
        if predecessor is not None:
            is_unchanged = (predecessor.revision.id, predecessor.names) == (self.revision.id, names)
            former_names = predecessor.former_names if is_unchanged else predecessor.names
            if self.revision.id != assignment.wanted.id:
                settings = predecessor.settings
        peers = (assignment.fallback.model if assignment.fallback else None, assignment.previous)
        peer_names = tuple(name for model in peers if model for name in names_of(model, assignment))
        return replace(self, names=names, former_names=former_names, peer_names=peer_names, settings=settings)

    def sampling_defaults(self) -> dict[str, Any]:
        """The model's own defaults, overridden by the server's."""
        own = self.engine.prepared.sampling_defaults if self.settings.generation_config == "auto" else {}
        return {**own, **self.settings.sampling_defaults.as_params()}

    def answers_to(self, name: str) -> bool:
        return name in self.names + self.former_names + self.peer_names or self.adapter_for(name) is not None

    def name_for(self, requested: str | None) -> str:
        """The name to answer under. Raises a 404 for the name of another model."""
        if requested in self.names or self.adapter_for(requested):
            return str(requested)
        if not requested or self.answers_to(requested):
            return self.names[0]
        raise unknown_model(requested, [*self.names, *self.adapters])

    def adapter_for(self, requested: str | None) -> str | None:
        """The adapter that a request's `model` names, by itself or as BASE:ADAPTER. Either part may have colons too."""
        if not requested or requested in self.names:
            return None
        bases = self.names + self.former_names + self.peer_names
        suffixes = (requested.removeprefix(f"{base}:") for base in bases)
        return next((name for name in (requested, *suffixes) if name in self.adapters), None)


@dataclass(frozen=True, kw_only=True)
class LastGood:
    """What a slot keeps of the revision that served last, also after that has been unloaded."""

    model: LoadedModel | None
    """None once it has been unloaded to free memory. After a crash, or during Replace, its engine is gone."""
    revision: Revision
    names: tuple[str, ...]
    former_names: tuple[str, ...]
    settings: ServerSettings
    passed_checks: tuple[Check, ...]
    context: int
    soft_tokens: Mapping[str, int]
    """For each adapter, by name."""
    device: str
    backend: str
    vector_space: str | None
    capabilities: tuple[str, ...]
    file_stamps: Mapping[str, Stamp | None]

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        prepared = model.engine.prepared
        return cls(
            model=model,
            revision=model.revision,
            names=model.names,
            former_names=model.former_names,
            settings=model.settings,
            passed_checks=model.passed_checks,
            context=prepared.plan.max_model_len,
            soft_tokens={name: each.info.soft_tokens for name, each in model.adapters.items()},
            device=prepared.plan.device,
            backend=model.engine.backend,
            vector_space=prepared.vector_space,
            capabilities=capabilities_of(prepared),
            file_stamps=prepared.file_stamps,
        )


def adapter_bytes(*adapters: Mapping[str, AdapterFile]) -> int:
    """What these sets of adapters take together on one rank. An engine holds equal adapters once."""
    return sum({each.info.key: each.info.num_bytes for named in adapters for each in named.values()}.values())


def names_of(model: ModelSettings, assignment: Assignment) -> tuple[str, ...]:
    if assignment.is_entry:
        return tuple(dict.fromkeys(filter(None, [assignment.name, *model.aliases])))
    return tuple(dict.fromkeys(filter(None, [*model.aliases, assignment.name, model_name(model.source)])))


def check_names(assignment: Assignment) -> None:
    wanted = assignment.wanted
    if taken := {adapter.name for adapter in wanted.adapters}.intersection(names_of(wanted.model, assignment)):
        raise ModelError("BadAdapter", f"The adapter {min(taken)} has a name of the model itself. Give it another.")
