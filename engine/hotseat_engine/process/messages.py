"""The messages between the server's process and a worker. The first that a worker receives names its job."""

from msgspec import Struct

from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.api.errors import Reason
from hotseat_engine.api.request import Delta, Request, Stats
from hotseat_engine.spec.plan import Plan
from hotseat_engine.spec.prepared import Prepared


class WorkerMessage(Struct, tag=True, frozen=True, array_like=True):
    pass


class FetchOptions(Struct, frozen=True):
    cache_size: int | None = None
    """The weight cache's limit in bytes."""
    must_resolve: bool = False
    """An earlier download does not stand in for a source that cannot be reached."""


class PrepareModel(WorkerMessage, frozen=True):
    """A job. The worker answers ModelPrepared, and keeps the files in the weight cache until it is ended."""

    revision_json: str
    cache_folder: str | None
    fetch: FetchOptions
    require_gpu: bool
    memory_limit: int | None


class PrepareAdapter(WorkerMessage, frozen=True):
    """A job, sent with an open file. The worker writes the adapter's tensors there, and answers AdapterPrepared."""

    settings_json: str
    commit: str | None
    prepared: Prepared
    allow_pickle: bool
    cache_folder: str | None
    fetch: FetchOptions


class StartEngine(WorkerMessage, frozen=True):
    """A job. The worker loads the model, answers EngineStarted, and then takes the six messages below."""

    prepared: Prepared


class AddRequest(WorkerMessage, frozen=True):
    request: Request


class AbortRequest(WorkerMessage, frozen=True):
    request_id: int


class AddAdapter(WorkerMessage, frozen=True):
    """Sent with the file that PrepareAdapter filled. The answer is AddAdapterResult."""

    key: str


class RemoveAdapter(WorkerMessage, frozen=True):
    key: str


class Park(WorkerMessage, frozen=True):
    """For an engine that has no request. The answer is Moved."""

    keeps_cache: bool


class Wake(WorkerMessage, frozen=True):
    """For a parked engine. The answer is Moved."""


class LogLine(WorkerMessage, frozen=True):
    level: int
    text: str
    traceback: str | None = None


class JobProgress(WorkerMessage, frozen=True):
    step: str
    done: int
    total: int


class ModelPrepared(WorkerMessage, frozen=True):
    prepared: Prepared


class AdapterPrepared(WorkerMessage, frozen=True):
    info: AdapterInfo


class EngineStarted(WorkerMessage, frozen=True):
    backend: str
    plan: Plan
    """The plan with the cache size and the context length that the device turned out to have room for."""


class JobFailed(WorkerMessage, frozen=True):
    """A ModelError. Any job may end with this in place of its answer, and the worker then exits."""

    reason: Reason
    text: str
    retry_after: float = 0


class AddAdapterResult(WorkerMessage, frozen=True):
    key: str
    failure: JobFailed | None = None
    """Why the adapter could not be loaded. The engine goes on without it."""


class Moved(WorkerMessage, frozen=True):
    parked_bytes: int
    """The size of the copy that the engine now has on this host."""


class StepOutput(WorkerMessage, frozen=True):
    """What one step of the engine gave, for all its requests."""

    deltas: list[Delta]
    stats: Stats


_Job = PrepareModel | PrepareAdapter | StartEngine
_JobAnswer = ModelPrepared | AdapterPrepared | EngineStarted | JobFailed
ToWorker = _Job | AddRequest | AbortRequest | AddAdapter | RemoveAdapter | Park | Wake
FromWorker = _JobAnswer | LogLine | JobProgress | AddAdapterResult | Moved | StepOutput
