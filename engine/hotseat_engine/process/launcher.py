"""Starts workers, by way of the standby process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from hotseat_engine.prepared import OnProgress, Prepared
from hotseat_engine.process import messages
from hotseat_engine.process.client import EngineClient
from hotseat_engine.process.link import Link
from hotseat_engine.sources.cache import WeightCache
from hotseat_engine.sources.locate import is_s3
from hotseat_spec.assignment import Revision

# Libraries that would start threads in the standby, or draw progress bars of their own.
_ENVIRONMENT = (
    ("OPENBLAS_NUM_THREADS", "1"),
    ("TOKENIZERS_PARALLELISM", "false"),
    ("HF_HUB_DISABLE_PROGRESS_BARS", "1"),
)


class Launcher:
    """Cancelling `prepare` or `load` kills its worker, wherever that has got to."""

    def __init__(
        self, require_gpu: bool = False, memory_limit: int | None = None, cache_folder: Path | None = None
    ) -> None:
        self._cache_folder = cache_folder
        self._cache = WeightCache(cache_folder)
        self._require_gpu = require_gpu
        self._memory_limit = memory_limit
        self._start_standby()

    async def prepare(
        self, revision: Revision, cache_size: int | None, must_resolve: bool, on_progress: OnProgress
    ) -> Prepared:
        """What it downloads is safe from eviction until a `keep_only` leaves it out."""
        link = await self._fork()
        try:
            folder = str(self._cache_folder) if self._cache_folder else None
            text = revision.model_dump_json(exclude_unset=True)
            link.send(messages.Prepare(text, folder, cache_size, must_resolve, self._require_gpu, self._memory_limit))
            answer = await _answer(link, on_progress)
            assert isinstance(answer, messages.IsPrepared)
            if self._is_cached(revision) and answer.prepared.commit:
                self._cache.hold(revision.model.source, answer.prepared.commit)
            return answer.prepared
        finally:
            await link.end()

    def keep_only(self, revisions: Iterable[Revision]) -> None:
        """Keeps these, and no others of ours, from being evicted by this server or any that shares its cache."""
        # If the cache cannot be written, the next download says so.
        with contextlib.suppress(OSError):
            self._cache.hold_only(
                [(each.model.source, each.commit) for each in revisions if each.commit and self._is_cached(each)]
            )

    async def load(self, prepared: Prepared, on_progress: OnProgress) -> EngineClient:
        link = await self._fork()
        try:
            link.send(messages.Load(prepared))
            answer = await _answer(link, on_progress)
            assert isinstance(answer, messages.IsLoaded)
            return EngineClient(link, prepared, answer.backend)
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

    def _is_cached(self, revision: Revision) -> bool:
        return self._cache.takes_hub_models or is_s3(revision.model.source)

    def _start_standby(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._standby = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotseat_engine.process.standby", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | dict(_ENVIRONMENT),
                # Out of reach of Ctrl-C, so that running requests can finish.
                start_new_session=True,
            )

    async def _fork(self) -> Link:
        if self._standby.poll() is not None:
            self._control.close()
            self._start_standby()
        (channel, their_channel), (lifeline, their_lifeline) = socket.socketpair(), socket.socketpair()
        # If the standby has only just died, the link reports a worker that did.
        with their_channel, their_lifeline, contextlib.suppress(ConnectionError):
            socket.send_fds(self._control, [b"w"], [their_channel.fileno(), their_lifeline.fileno()])
        return await Link.open(channel, lifeline)


async def _answer(link: Link, on_progress: OnProgress) -> messages.FromWorker:
    while isinstance(message := await link.receive(), messages.Progress):
        on_progress(message.step, message.done, message.total)
    return message
