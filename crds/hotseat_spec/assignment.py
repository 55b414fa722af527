"""What a server is asked to serve. Flags, a manifest and the operator all ask with an Assignment."""

import hashlib
import json
from pathlib import PurePosixPath
from typing import Literal, Self

from hotseat_spec.base import Record
from hotseat_spec.settings import EngineSettings, ModelServerSpec, ModelSettings, RolloutSettings, ServerSettings

CLAIMS_FOLDER = PurePosixPath("/mnt/claims")
"""In a pod, the claim of pvc://CLAIM/FOLDER is mounted at CLAIMS_FOLDER/CLAIM."""


def split_claim(source: str) -> tuple[str, str] | None:
    """The claim and the folder of a pvc:// source, or None for any other source."""
    if not source.startswith("pvc://"):
        return None
    claim, _, folder = source.removeprefix("pvc://").partition("/")
    return claim, folder.strip("/")


class Revision(Record):
    """One model with one set of engine settings."""

    id: str
    """A hash of the fields that the user set, so a new default in a later release reloads nothing."""
    model: ModelSettings
    engine: EngineSettings = EngineSettings()
    nonce: str | None = None
    commit: str | None = None
    """The hub commit or the S3 folder's fingerprint to load, once some server has resolved the source. It is no
    part of the hash."""

    @classmethod
    def of(cls, spec: ModelServerSpec) -> Self:
        nonce = {"nonce": spec.rollout.nonce} if spec.rollout.nonce else {}
        sections = {"model": spec.model.as_set(), "engine": spec.engine.as_set(), **nonce}
        text = json.dumps({name: fields for name, fields in sections.items() if fields}, sort_keys=True)
        return cls(id=hashlib.sha256(text.encode()).hexdigest()[:12], model=spec.model, engine=spec.engine, **nonce)


class Assignment(Record):
    """Everything that a server needs to know, so that it can restart with nobody to ask."""

    name: str | None = None
    """The ModelServer's name, which always works as a model name."""
    wanted: Revision
    fallback: Revision | None = None
    """The last good revision: served, with no checks, if the wanted one fails and nothing else serves."""
    previous: ModelSettings | None = None
    """The source and aliases of the last good revision's predecessor, whose names a new pod answers to as well."""
    attempt: int = 0
    """A server tries a failed revision again when this changes, and repeats it in its status."""
    rollout: RolloutSettings = RolloutSettings()
    server: ServerSettings = ServerSettings()
    cache_size: int | None = None
    """In bytes."""
    mode: Literal["hold", "leave"] = "hold"
    """What to do when the model must stop serving for a while. hold: stay ready, and hold requests. leave: go unready,
    serve until traffic stops, and hold only stragglers."""

    def to_json(self) -> str:
        """Leaves out what nobody set, so that a server of an older version can read it."""
        return self.model_dump_json(exclude_unset=True)
