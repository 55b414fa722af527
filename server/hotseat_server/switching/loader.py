"""The steps of a switch: prepare, load and check, unload. The supervisor decides their order."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from hotseat_engine.errors import ModelError
from hotseat_engine.prepared import Prepared
from hotseat_engine.process.client import EngineClient
from hotseat_engine.process.launcher import Launcher
from hotseat_engine.tokenizer import Tokenizer, TokenizerData
from hotseat_server.metrics import Metrics
from hotseat_server.switching.checks import run_checks
from hotseat_server.switching.served import Served
from hotseat_spec.assignment import Revision
from hotseat_spec.server_status import Phase, Progress
from hotseat_spec.settings import Check

logger = logging.getLogger(__name__)


class Loader:
    def __init__(self, launcher: Launcher, metrics: Metrics, show: Callable[[Progress | None], None]) -> None:
        self.phase: Phase | None = None
        """The step that was last begun."""
        self.progress: Progress | None = None
        self._launcher = launcher
        self._metrics = metrics
        self._show = show
        self._engines: set[EngineClient] = set()

    async def prepare(self, revision: Revision) -> Prepared:
        self.phase = "Preparing"
        model = revision.model.model_copy(update={"revision": revision.commit}) if revision.commit else revision.model
        try:
            return await self._launcher.prepare(model, revision.engine, self._on_progress)
        finally:
            self._set_progress(None)

    async def load(self, revision: Revision, prepared: Prepared, checks: Sequence[Check], seconds: float) -> Served:
        """A revision that has passed the checks within the time. Else nothing stays loaded, and this raises."""
        self.phase = "Loading"
        engine = None
        tokenizer = asyncio.create_task(asyncio.to_thread(_warm_tokenizer, prepared.tokenizer))
        try:
            async with asyncio.timeout(seconds):
                try:
                    engine = await self._launcher.load(prepared, self._on_progress)
                finally:
                    self._set_progress(None)
                self._engines.add(engine)
                self._metrics.watch(engine)
                served = Served(revision.model_copy(update={"commit": prepared.commit}), engine, await tokenizer)
                self.phase = "Checking"
                await run_checks(served, checks)
                return served
        except BaseException as error:
            tokenizer.cancel()
            if engine is not None:
                await self._stop(engine, "The model failed to start.")
            if isinstance(error, TimeoutError):
                message = f"The model was not loaded and checked within rollout.loadTimeout, {seconds:g} s."
                raise ModelError("Timeout", message) from None
            raise

    async def unload(self, served: Served, drain_seconds: float) -> None:
        """Lets running requests finish, and ends the engine. If this is cancelled, they run on."""
        self.phase = "Draining"
        if served.engine.gone is None:
            await served.users.wait_until_gone(drain_seconds)
        why = (
            f"The model was switched, and the request did not finish within the {drain_seconds:g} s that it was given."
        )
        await self._stop(served.engine, why)

    async def close(self, why: str) -> None:
        """Ends every process, and with them the requests that still run."""
        await asyncio.gather(*(self._stop(engine, why) for engine in list(self._engines)))
        self._launcher.close()

    async def _stop(self, engine: EngineClient, why: str) -> None:
        self._engines.discard(engine)
        self._metrics.forget(engine)
        await engine.stop(why)

    def _on_progress(self, step: str, done: int, total: int) -> None:
        self._set_progress(Progress(step=step, done_bytes=done, total_bytes=total))

    def _set_progress(self, progress: Progress | None) -> None:
        self.progress = progress
        self._show(progress)


def _warm_tokenizer(data: TokenizerData) -> Tokenizer:
    tokenizer = Tokenizer(data)
    tokenizer.warm_up()
    return tokenizer
