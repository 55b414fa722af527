"""What one server says of itself at GET /status."""

from enum import StrEnum
from typing import Literal

from hotseat_spec.base import Record

Strategy = Literal["Overlap", "Replace"]
MAX_EVENTS = 10
"""How many events a server keeps."""
CAPABILITY_LOST = "CapabilityLost"
"""The reason of an event that concerns the revision, so that every replica reports the same."""


class ServerPhase(StrEnum):
    """The phases that this release reports. A later release may report others."""

    IDLE = "Idle"
    STARTING = "Starting"
    PREPARING = "Preparing"
    LEAVING = "Leaving"
    DRAINING = "Draining"
    LOADING = "Loading"
    CHECKING = "Checking"
    SERVING = "Serving"
    FAILED = "Failed"
    STOPPING = "Stopping"


class RevisionStatus(Record):
    id: str
    source: str
    commit: str | None = None
    """The hub commit that the source resolved to."""
    adapter_commits: dict[str, str] | None = None
    """The commit of each adapter that was downloaded, by the adapter's name."""


class Progress(Record):
    step: str
    """Downloading or Loading, or other words for a step that moves no bytes."""
    done_bytes: int
    total_bytes: int


class Failure(Record):
    """Why a revision does not serve."""

    revision: str | None = None
    """None if the request to switch could not even be read."""
    attempt: int = 0
    reason: str
    """One CamelCase word, such as ModelNotFound, BadWeights or CheckFailed."""
    message: str
    """The cause, in a sentence for the user."""
    transient: bool = False
    """The fault may go away, as when the hub is unreachable, so the server keeps trying by itself."""


class ServerEvent(Record):
    """Something that the model's owner should hear of. The operator passes each on as a Warning Event."""

    time: str
    """When it happened, in RFC 3339. A server's events have increasing times."""
    reason: str
    """One CamelCase word, such as EngineDied."""
    message: str


class ServerStatus(Record):
    phase: str
    """A ServerPhase, or a word from a later release. After a failed switch it is Serving again, and Failed means that
    no model serves."""
    ready: bool
    """What /ready says."""
    restarting: bool = False
    """The serving engine has died, and requests are held for the next one."""
    others_serve: bool | None = None
    """What the assignment that the server last read says. None from a server that is too old to know the field."""
    attempt: int = 0
    """The attempt number of the assignment that the server last read."""
    wanted: RevisionStatus | None = None
    serving: RevisionStatus | None = None
    """The revision that answers new requests. None while they are held or refused."""
    strategy: str | None = None
    """How the current or the latest switch went: a Strategy, or a word from a later release."""
    progress: Progress | None = None
    device: str | None = None
    backend: str | None = None
    """The kernel back end in use."""
    adapters: tuple[str, ...] = ()
    """The names of the adapters that answer."""
    vector_space: str | None = None
    """Set while an embedding model serves. Two models that give the same vectors have the same value."""
    capabilities: tuple[str, ...] = ()
    """What the serving model offers: chat, completions or embeddings, or a word from a later release."""
    error: Failure | None = None
    """Stays until the wanted revision serves, or another attempt is asked for."""
    events: tuple[ServerEvent, ...] = ()
    """The latest events since the server started, oldest first."""
