"""What a server is asked to serve. Flags, a manifest and the operator all ask with an Assignment."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Literal, Self

from pydantic import Field

from hotseat_spec import settings
from hotseat_spec.base import Record
from hotseat_spec.checks import Check
from hotseat_spec.server_status import Failure, RevisionStatus

PVC_MOUNT_FOLDER = PurePosixPath("/mnt/claims")
"""In a pod, the PVC of pvc://CLAIM/FOLDER is mounted at PVC_MOUNT_FOLDER/CLAIM."""


def split_pvc_source(source: str) -> tuple[str, str] | None:
    """The PersistentVolumeClaim and the folder of a pvc:// source, or None for any other source."""
    if not source.startswith("pvc://"):
        return None
    pvc, _, folder = source.removeprefix("pvc://").partition("/")
    return pvc, folder.strip("/")


class Revision(Record):
    """One model with its adapters and one set of engine settings."""

    id: str
    """A hash of the fields that the user set, so a new default in a later release reloads nothing."""
    model: settings.ModelSettings
    adapters: tuple[settings.AdapterSettings, ...] = ()
    engine: settings.EngineSettings = settings.EngineSettings()
    nonce: str | None = None
    commit: str | None = None
    """The hub commit or the S3 folder's fingerprint to load, once some server has resolved the source. It is
    not part of the id."""
    adapter_commits: dict[str, str] = Field(default_factory=dict)
    """The commit or fingerprint of each downloaded adapter, by name."""

    @classmethod
    def of(cls, spec: settings.ModelServerSpec) -> Self:
        """For a spec with one model."""
        revision = cls(id="", model=spec.only_model, engine=spec.engine, nonce=spec.rollout.nonce)
        return revision.with_adapters(spec.adapters)

    def with_adapters(self, adapters: Iterable[settings.AdapterSettings]) -> Self:
        """The unpinned revision that has these adapters in place of its own, with the id that follows from that."""
        ordered = tuple(sorted(adapters, key=lambda adapter: adapter.name))
        sections: dict[str, object] = {"model": self.model.as_set(), "engine": self.engine.as_set()}
        sections |= {"adapters": [adapter.as_set() for adapter in ordered], "nonce": self.nonce}
        text = json.dumps({name: fields for name, fields in sections.items() if fields}, sort_keys=True)
        optional = {name: value for name, value in (("adapters", ordered), ("nonce", self.nonce)) if value}
        id = hashlib.sha256(text.encode()).hexdigest()[:12]
        return type(self)(id=id, model=self.model, engine=self.engine, **optional)

    def pinned(self, commit: str | None, adapter_commits: dict[str, str]) -> Self:
        """A copy with the commits that the sources were resolved to."""
        pins = {"commit": commit, "adapter_commits": adapter_commits}
        return self.model_copy(update={name: pin for name, pin in pins.items() if pin or getattr(self, name)})

    def status(self) -> RevisionStatus:
        commits = self.adapter_commits or None
        return RevisionStatus(id=self.id, source=self.model.source, commit=self.commit, adapter_commits=commits)


def same_revision(one: Revision | RevisionStatus, other: Revision | RevisionStatus) -> bool:
    """Whether the ids agree, and so do the commits wherever both sides have resolved one."""
    ours, theirs = one.adapter_commits or {}, other.adapter_commits or {}
    commits = [(one.commit, other.commit), *((commit, theirs.get(name)) for name, commit in ours.items())]
    return one.id == other.id and all(None in pair or pair[0] == pair[1] for pair in commits)


MODEL_LIST = Revision(id="models", model=settings.ModelSettings(source="spec://models"))
"""What a server with a list of models wants and serves as a whole. It never changes, since each entry has a revision of
its own. A server that is too old for lists refuses this source."""


class ModelAssignment(Record):
    """One entry of spec.models. The fields that `Assignment` has too mean the same here."""

    name: str
    wanted: Revision
    is_last_good: bool = False
    """The wanted revision is also the fallback. This flag saves the annotation a second copy of it."""
    fallback: Revision | None = None
    previous: settings.ModelSettings | None = None
    vector_space: str | None = None
    capabilities: tuple[str, ...] = ()
    attempt: int = 0
    checks: tuple[Check, ...] = ()
    allow_embedding_change: bool = False
    pinned: bool = False
    preload: bool = False
    """Load and check the wanted revision with no request, even if others must be parked for it. Without this, a model
    that is neither loaded nor parked waits for a request or for free memory."""
    failure: Failure | None = None
    """The entry has no last good revision, and the operator has given it up. The server loads nothing for it, and
    reports this error to its requests and in its status."""


class Assignment(Record):
    """Everything that a server needs to know, so that it can restart with nobody to ask."""

    name: str | None = None
    """The ModelServer's name, which always works as a model name. With a list, it stands for the first model."""
    wanted: Revision
    models: tuple[ModelAssignment, ...] = ()
    """The entries of spec.models, in their order. `wanted` is then MODEL_LIST."""
    is_entry: bool = False
    """Set by `for_entry`. The model answers to `name` and its aliases, and not to its source."""
    failure: Failure | None = None
    """Set by `for_entry`."""
    fallback: Revision | None = None
    """The last good revision: served, with no checks, if the wanted one fails and nothing else serves."""
    previous: settings.ModelSettings | None = None
    """The source and aliases of the last good revision's predecessor, whose names a new pod answers to as well."""
    vector_space: str | None = None
    """The last good embedding model's vector space, so that a server that never ran that model can guard it too."""
    capabilities: tuple[str, ...] = ()
    """What the last good revision offers, so that a server that never ran it can say what a switch loses."""
    chosen_by_request: bool = False
    """A client named this model under inline loading, so it takes no other model's place in any client's eyes."""
    attempt: int = 0
    """A server tries a failed revision again when this changes, and echoes the number in its status."""
    rollout: settings.RolloutSettings = settings.RolloutSettings()
    server: settings.ServerSettings = settings.ServerSettings()
    sharing: settings.SharingSettings = settings.SharingSettings()
    cache_size: int | None = None
    """In bytes."""
    mode: Literal["hold", "leave"] = "hold"
    """What to do when the model must stop serving for a while. hold: stay ready, and hold requests. leave: go unready,
    serve until traffic stops, and hold only stragglers."""
    others_serve: bool = False
    """Another replica answers requests, so this one goes unready if its engine dies, and need not wait to be told."""

    @property
    def wants_last_good(self) -> bool:
        """True in a rollback, and for a pod that starts when no rollout is under way."""
        return self.fallback is not None and self.fallback.id == self.wanted.id

    def for_entry(self, entry: ModelAssignment) -> "Assignment":
        """What the slot of one of the models is asked to serve."""
        rollout = {"checks": entry.checks, "allow_embedding_change": entry.allow_embedding_change}
        return Assignment(
            name=entry.name,
            is_entry=True,
            failure=entry.failure,
            wanted=entry.wanted,
            fallback=entry.wanted if entry.is_last_good else entry.fallback,
            previous=entry.previous,
            vector_space=entry.vector_space,
            capabilities=entry.capabilities,
            attempt=entry.attempt,
            rollout=self.rollout.model_copy(update=rollout),
            server=self.server,
            sharing=self.sharing,
            cache_size=self.cache_size,
        )

    def to_json(self) -> str:
        """Leaves out what nobody set, so that a server of an older version can read it."""
        return self.model_dump_json(exclude_unset=True)
