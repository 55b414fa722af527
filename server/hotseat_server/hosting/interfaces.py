"""What hosting needs of an engine and of whatever loads one, and what it tells those who observe it."""

from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Stats
from hotseat_engine.process.adapters import AdapterFile
from hotseat_engine.process.messages import FetchOptions
from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_spec.assignment import Revision
from hotseat_spec.server_status import Progress

if TYPE_CHECKING:
    from hotseat_server.hosting.loaded_model import LoadedModel


class AdapterManager(Protocol):
    """An adapter stays in its engine from `load` until it is neither kept nor in use."""

    async def load(self, adapter: AdapterFile) -> None: ...
    def keep_only(self, keys: Collection[str]) -> None: ...
    def using(self, keys: Collection[str]) -> AbstractContextManager[None]: ...


class EngineHandle(Protocol):
    """A model that is loaded and takes requests. `EngineClient` is the real one, and documents the members."""

    asked: Prepared
    prepared: Prepared
    backend: str
    gone: str | None
    has_hung: bool
    is_parked: bool
    parked_bytes: int
    on_death: Callable[[], None]
    on_step: Callable[[Stats], None]

    @property
    def stats(self) -> Stats: ...
    @property
    def stalled_seconds(self) -> float: ...
    @property
    def adapters(self) -> AdapterManager: ...
    def generate(
        self, prompts: Sequence[tuple[list[int], SamplingParams]], client: str = ""
    ) -> AsyncGenerator[tuple[int, Delta], None]: ...
    async def park(self, keeps_cache: bool = True) -> None: ...
    async def wake(self) -> None: ...
    async def stop(self, why: str) -> None: ...


class Loader(Protocol):
    """Fetches models and starts engines. `Launcher` is the real one. A cancelled call leaves nothing running."""

    step_timeout: float | None
    shares_device: bool

    async def prepare(self, revision: Revision, fetch: FetchOptions, on_progress: OnProgress) -> Prepared: ...
    async def prepare_adapter(
        self, name: str, revision: Revision, prepared: Prepared, fetch: FetchOptions, on_progress: OnProgress
    ) -> AdapterFile: ...
    async def load(self, prepared: Prepared, on_progress: OnProgress) -> EngineHandle: ...
    def keep_only(self, revisions: Iterable[Revision]) -> None: ...
    def close(self) -> None: ...


@dataclass(eq=False)
class MetricLabels:
    """The labels of a slot's metrics. Slots that share this object count into the same series."""

    model_name: str = ""
    """The name of the model's entry or of the ModelServer, or else the name of the model that served last."""


Move = Literal["park", "wake", "unload", "load"]


@dataclass
class HostEvents:
    """The callbacks through which the metrics and the terminal observe a host."""

    on_serve: Callable[["LoadedModel"], None] = lambda model: None
    on_engine_stop: Callable[[EngineHandle], None] = lambda engine: None
    on_release: Callable[[], None] = lambda: None
    """Called when the host may have let go of a model, or of what it had prepared for one."""
    on_engine_death: Callable[[MetricLabels], None] = lambda labels: None
    on_switch: Callable[[MetricLabels, float], None] = lambda labels, seconds: None
    on_failed_switch: Callable[[MetricLabels], None] = lambda labels: None
    on_move: Callable[[MetricLabels, Move, float], None] = lambda labels, move, seconds: None
    """Called when a model has been moved to share the device. A switch is no move."""
    on_progress: Callable[[Progress | None, str], None] = lambda progress, name: None
    """Gets None when the download or the load is over. The name is empty for a server's only model."""
