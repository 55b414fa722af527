"""What one server says of itself at GET /status."""

from typing import Literal

from hotseat_spec.base import Record

Phase = Literal[
    "Idle", "Starting", "Preparing", "Leaving", "Draining", "Loading", "Checking", "Serving", "Failed", "Stopping"
]


class RevisionStatus(Record):
    id: str
    source: str
    commit: str | None = None
    """The hub commit that the source resolved to."""
    adapter_commits: dict[str, str] | None = None
    """The same for the adapters that were downloaded, by name."""


class Progress(Record):
    step: str
    """Downloading or Loading."""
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
    """The fault may pass, as an unreachable hub may, and the server keeps trying by itself."""


class ServerStatus(Record):
    phase: Phase
    """What the supervisor is doing. After a failed switch it is Serving again; Failed means that no model serves."""
    ready: bool
    """What /ready says."""
    attempt: int = 0
    """The attempt number of the assignment that the server last read."""
    wanted: RevisionStatus | None = None
    serving: RevisionStatus | None = None
    """The revision that answers new requests. None while they are held or refused."""
    strategy: Literal["Overlap", "Replace"] | None = None
    """How the current or the latest switch went."""
    progress: Progress | None = None
    device: str | None = None
    backend: str | None = None
    """The kernel back end in use."""
    adapters: tuple[str, ...] = ()
    """The names of those that answer."""
    vector_space: str | None = None
    """Set while an embedding model serves. Two that give the same vectors have the same."""
    error: Failure | None = None
    """Stays until the wanted revision serves, or another attempt is asked for."""
