"""Starts workers, by way of the standby process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.locate import is_s3
from hotseat_engine.process import messages
from hotseat_engine.process.adapters import AdapterFile
from hotseat_engine.process.client import EngineClient
from hotseat_engine.process.environment import Environment
from hotseat_engine.process.link import Link
from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_spec.assignment import Revision
from hotseat_spec.settings import AdapterSettings


class Launcher:
    """Cancelling `prepare`, `prepare_adapter` or `load` kills its worker, wherever that has got to."""

    def __init__(
        self, require_gpu: bool = False, memory_limit: int | None = None, cache_folder: Path | None = None
    ) -> None:
        self._cache_folder = str(cache_folder) if cache_folder else None
        self._cache = WeightCache(cache_folder)
        self._environment = Environment(self._cache.kernels)
        self._require_gpu = require_gpu
        self._memory_limit = memory_limit
        self._start_standby()

    async def prepare(
        self, revision: Revision, cache_size: int | None, must_resolve: bool, on_progress: OnProgress
    ) -> Prepared:
        """What it downloads is safe from eviction until a `keep_only` leaves it out."""
        link = await self._fork()
        try:
            text, folder = revision.model_dump_json(exclude_unset=True), self._cache_folder
            link.send(messages.Prepare(text, folder, cache_size, must_resolve, self._require_gpu, self._memory_limit))
            answer = await _answer(link, on_progress)
            assert isinstance(answer, messages.IsPrepared)
            if self._is_cached(revision.model.source) and answer.prepared.commit:
                self._cache.hold(revision.model.source, answer.prepared.commit)
            return answer.prepared
        finally:
            await link.end()

    async def prepare_adapter(
        self,
        adapter: AdapterSettings,
        revision: Revision,
        prepared: Prepared,
        cache_size: int | None,
        must_resolve: bool,
        on_progress: OnProgress,
    ) -> AdapterFile:
        """Fetches, checks and converts one of the revision's adapters, while any engine goes on with its steps."""
        text, commit = adapter.model_dump_json(exclude_unset=True), revision.adapter_commits.get(adapter.name)
        job = messages.PrepareAdapter(
            text, commit, prepared, revision.model.allow_pickle, self._cache_folder, cache_size, must_resolve
        )
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(tempfile.TemporaryFile())
            link = await self._fork()
            try:
                link.send(job, file)
                answer = await _answer(link, on_progress)
            finally:
                await link.end()
            undo.pop_all()
        assert isinstance(answer, messages.AdapterIsPrepared)
        return AdapterFile(answer.info, file)

    def keep_only(self, revisions: Iterable[Revision]) -> None:
        """Keeps these, and no others of ours, from being evicted by this server or any that shares its cache."""
        commits = []
        for revision in revisions:
            commits.append((revision.model.source, revision.commit))
            commits += [(each.source, revision.adapter_commits.get(each.name)) for each in revision.adapters]
        # If the cache cannot be written, the next download says so.
        with contextlib.suppress(OSError):
            self._cache.hold_only(
                [(source, commit) for source, commit in commits if commit and self._is_cached(source)]
            )

    async def load(self, prepared: Prepared, on_progress: OnProgress) -> EngineClient:
        link = await self._fork()
        try:
            link.send(messages.Load(prepared))
            answer = await _answer(link, on_progress)
            assert isinstance(answer, messages.IsLoaded)
            return EngineClient(link, prepared, answer)
        except BaseException:
            await link.end()
            raise

    def close(self) -> None:
        """Kills the standby and every worker."""
        self._control.close()
        if self._standby.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._standby.pid, signal.SIGKILL)
            self._standby.wait()
        self._environment.close()

    def _is_cached(self, source: str) -> bool:
        return self._cache.takes_hub_models or is_s3(source)

    def _start_standby(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._standby = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotseat_engine.process.standby", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=self._environment.variables,
                # Out of reach of Ctrl-C, so that running requests can finish.
                start_new_session=True,
            )

    async def _fork(self) -> Link:
        if self._standby.poll() is not None:
            self._control.close()
            self._start_standby()
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        # If the standby has only just died, the link reports a worker that did.
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self._control, [b"w"], [each.fileno() for each in theirs])
        for each in theirs:
            each.close()
        return await Link.open(*ours)


async def _answer(link: Link, on_progress: OnProgress) -> messages.FromWorker:
    while isinstance(message := await link.receive(), messages.Progress):
        on_progress(message.step, message.done, message.total)
    return message
