"""Runs each job in a new worker process, which the standby forks."""

import asyncio
import contextlib
import functools
import signal
import socket
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.locate import is_s3
from hotseat_engine.process import messages
from hotseat_engine.process.adapters import AdapterFile
from hotseat_engine.process.client import EngineClient
from hotseat_engine.process.connection import WorkerConnection
from hotseat_engine.process.environment import Environment
from hotseat_engine.process.holds import CacheHolds
from hotseat_engine.process.messages import FetchOptions
from hotseat_engine.process.watchdog import Limits, load_limits, prepare_limits, step_limits
from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_engine.spec.shared_plan import for_shared_device
from hotseat_engine.spec.stamps import check_unchanged
from hotseat_spec.assignment import Revision

_STANDBY_EXIT_SECONDS = 10
# The standby's socket holds only so many requests, and one that does not fit is taken for the standby's death.
_MAX_PENDING_FORKS = 16


class Launcher:
    """Starts the standby at once, so make it early: the imports then overlap with the server's own start.

    `prepare`, `prepare_adapter` and `load` raise ModelError, also when their worker dies or makes no progress.
    Cancelling one kills its worker.
    """

    def __init__(
        self, require_gpu: bool = False, memory_limit: int | None = None, cache_folder: Path | None = None
    ) -> None:
        self.step_timeout: float | None = None
        """server.stepTimeout. A change applies at once, also to the workers that already run."""
        self.shares_device = False
        """Whether the models that are prepared from now on leave room for others, and do not take all memory."""
        self._workers: weakref.WeakSet[WorkerConnection] = weakref.WeakSet()
        self._cache_folder = str(cache_folder) if cache_folder else None
        self._cache = WeightCache(cache_folder)
        self._holds = CacheHolds(self._cache)
        # By revision id, the source and the commit of each model that `prepare` has fetched into the cache.
        self._resolved: dict[str, set[tuple[str, str]]] = {}
        self._pending_forks = asyncio.Semaphore(_MAX_PENDING_FORKS)
        self._environment = Environment(self._cache.kernels)
        self._require_gpu = require_gpu
        self._memory_limit = memory_limit
        self._start_standby()

    async def prepare(self, revision: Revision, fetch: FetchOptions, on_progress: OnProgress) -> Prepared:
        """Fetches and checks a model, and plans its memory. Its files stay cached until `keep_only` leaves it out."""
        job = messages.PrepareModel(
            revision_json=revision.model_dump_json(exclude_unset=True),
            cache_folder=self._cache_folder,
            fetch=fetch,
            require_gpu=self._require_gpu,
            memory_limit=self._memory_limit,
        )
        worker = await self._fork(prepare_limits)
        try:
            worker.send(job)
            answer = await _await_answer(worker, on_progress)
            assert isinstance(answer, messages.ModelPrepared)
            prepared = answer.prepared
            if self._is_cached(revision.model.source) and prepared.commit:
                self._resolved.setdefault(revision.id, set()).add((revision.model.source, prepared.commit))
                await self._holds.hold(revision.model.source, prepared.commit)
        finally:
            await worker.end()
        if self.shares_device:
            return replace(prepared, plan=for_shared_device(prepared.plan, revision.engine))
        return prepared

    async def prepare_adapter(
        self, name: str, revision: Revision, prepared: Prepared, fetch: FetchOptions, on_progress: OnProgress
    ) -> AdapterFile:
        """Fetches, checks and converts one of the revision's adapters, while any engine goes on with its steps."""
        adapter = next(each for each in revision.adapters if each.name == name)
        job = messages.PrepareAdapter(
            settings_json=adapter.model_dump_json(exclude_unset=True),
            commit=revision.adapter_commits.get(name),
            prepared=prepared,
            allow_pickle=revision.model.allow_pickle,
            cache_folder=self._cache_folder,
            fetch=fetch,
        )
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(await asyncio.to_thread(tempfile.TemporaryFile))
            worker = await self._fork(prepare_limits)
            try:
                worker.send(job, file)
                answer = await _await_answer(worker, on_progress)
            finally:
                await worker.end()
            undo.pop_all()
        assert isinstance(answer, messages.AdapterPrepared)
        return AdapterFile(answer.info, file)

    def keep_only(self, revisions: Iterable[Revision]) -> None:
        """Protects these revisions' files from eviction by any server that shares the cache, and releases the rest.

        For a revision with no commit, it keeps what `prepare` has fetched.
        """
        commits: list[tuple[str, str | None]] = []
        earlier, self._resolved = self._resolved, {}
        for revision in revisions:
            if revision.commit is None and revision.id in earlier:
                self._resolved[revision.id] = earlier[revision.id]
                commits += earlier[revision.id]
            commits.append((revision.model.source, revision.commit))
            commits += [(each.source, revision.adapter_commits.get(each.name)) for each in revision.adapters]
        self._holds.hold_only([(source, commit) for source, commit in commits if commit and self._is_cached(source)])

    async def load(self, prepared: Prepared, on_progress: OnProgress) -> EngineClient:
        """Starts an engine, and returns when it has loaded the model and warmed up."""
        worker = await self._fork(load_limits)
        try:
            worker.send(messages.StartEngine(prepared))
            answer = await _await_answer(worker, on_progress)
            assert isinstance(answer, messages.EngineStarted)
            worker.watchdog.limits = lambda: step_limits(prepared, self.step_timeout)
            return EngineClient(worker, prepared, answer)
        except BaseException as error:
            await worker.end()
            if isinstance(error, ModelError) and error.reason != "Timeout":
                # A rank that has mapped a file dies of SIGBUS when the file is truncated, and cannot say so itself.
                await asyncio.to_thread(check_unchanged, prepared.file_stamps)
            raise

    def close(self) -> None:
        """Kills the standby and every worker."""
        for worker in self._workers:
            worker.kill()
        self._control.close()
        self._standby.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._standby.wait(_STANDBY_EXIT_SECONDS)
        self._holds.close()
        self._environment.close()

    def _is_cached(self, source: str) -> bool:
        return self._cache.takes_hub_models or is_s3(source)

    def _start_standby(self) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        with theirs:
            self._standby = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotseat_engine.process.standby", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=self._environment.variables,
                # A session of its own keeps Ctrl-C from the engines, so that running requests can finish.
                start_new_session=True,
            )

    async def _fork(self, limits: Callable[[float | None], Limits]) -> WorkerConnection:
        """A standby that has died or hangs is replaced, once. The workers that it has forked go on without it."""
        for _ in range(2):
            async with self._pending_forks:
                standby = self._standby
                worker = await self._ask_standby(lambda: limits(self.step_timeout))
            if worker:
                self._workers.add(worker)
                return worker
            # Another fork may have replaced it already.
            if standby is self._standby:
                standby.kill()
                self._control.close()
                self._start_standby()
        raise ModelError("EngineFailed", "The process that starts engines died or hung. The server's log may say why.")

    async def _ask_standby(self, limits: Callable[[], Limits]) -> WorkerConnection | None:
        (channel, lifeline, files), theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        # If the standby cannot take the sockets, the lifeline closes with no answer.
        with contextlib.suppress(ConnectionError, BlockingIOError):
            socket.send_fds(self._control, [b"w"], [each.fileno() for each in theirs])
        for each in theirs:
            each.close()
        resume = functools.partial(self._standby.send_signal, signal.SIGCONT)
        return await WorkerConnection.open(channel, lifeline, files, limits, resume)


async def _await_answer(worker: WorkerConnection, on_progress: OnProgress) -> messages.FromWorker:
    while isinstance(message := await worker.receive(), messages.JobProgress):
        on_progress(message.step, message.done, message.total)
    return message
