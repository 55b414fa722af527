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


class ModelState(StrEnum):
    """Where a model is in one server. A later release may report other states."""

    LOADED = "Loaded"
    """A request runs at once."""
    PARKED = "Parked"
    """The weights and the prefix cache are in host memory, and a request wakes the model."""
    UNLOADED = "Unloaded"
    """A request loads the model, after a download if need be."""
    LOADING = "Loading"
    """It is being fetched, loaded, checked or woken, or waits for memory, and no revision of it is loaded meanwhile."""
    FAILED = "Failed"
    """No revision of it can be loaded, and requests get the error."""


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
    model: str | None = None
    """The entry of spec.models that it concerns."""


class ModelStatus(Record):
    """One model of a server. The fields that `ServerStatus` has too mean the same here."""

    name: str
    state: str
    """A ModelState, or a word from a later release."""
    revision: str | None = None
    """The id of the revision that would answer a request."""
    bytes: int = 0
    """The memory that the model takes while it is loaded, on its GPU or else on the host. 0 until that is known."""
    parked_bytes: int = 0
    """The size of its copy in host memory, which counts against sharing.hostMemory."""
    error: Failure | None = None
    accepting: bool = True
    """Whether a request is answered, now or after a wait."""
    names: tuple[str, ...] = ()
    """All else that a request may give as `model`: aliases, adapters, and the names of the revision before."""
    pinned: bool = False
    running: int = 0
    """The requests that are bound to its engine."""
    waiting: int = 0
    """The requests that are held for it."""
    idle_seconds: float | None = None
    """The time since its last request ended. 0 while one runs or waits, and None if it has had none."""
    attempt: int = 0
    wanted: RevisionStatus | None = None
    serving: RevisionStatus | None = None
    """The revision that last loaded here and passed its checks. It stays while the model is parked or unloaded."""
    is_busy: bool = False
    """A revision is being fetched, loaded or checked, or waits for its turn. Another may be loaded meanwhile."""
    progress: Progress | None = None
    vector_space: str | None = None
    capabilities: tuple[str, ...] = ()


class ServerStatus(Record):
    """With a list of models, `wanted` is MODEL_LIST, as is `serving` once the server is ready, and `models` says the
    rest."""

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
    models: tuple[ModelStatus, ...] = ()
    """Every model that the server has or may load. The first answers requests that name none. Empty from a server that
    is too old to know the field."""
    hostname: str | None = None
    """In a pod, the first 63 characters of its name. It shows a router that an address has passed to another pod."""
    idle_seconds: float | None = None
    """The time since the last request for a model ended, or since the start. 0 while one runs or waits."""
