"""The steps of a switch: prepare, load and check, unload. The supervisor decides their order."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.process.adapters import AdapterFile
from hotseat_engine.process.client import EngineClient
from hotseat_engine.process.launcher import Launcher
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.hosting.checks import check_kinds, run_checks
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.hosting.vector_space import VectorSpace
from hotseat_server.metrics.server import Metrics
from hotseat_spec.assignment import Revision
from hotseat_spec.server_status import Phase, Progress
from hotseat_spec.settings import Check

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Artifacts:
    """Of a revision that only remains to be loaded."""

    prepared: Prepared
    adapters: Mapping[str, AdapterFile]

    def pin(self, revision: Revision) -> Revision:
        commits = {name: each.info.commit for name, each in self.adapters.items() if each.info.commit}
        return revision.pinned(self.prepared.commit, commits)


class Loader:
    def __init__(
        self, launcher: Launcher, metrics: Metrics, vector_space: VectorSpace, show: Callable[[Progress | None], None]
    ) -> None:
        self.vector_space = vector_space
        self.phase: Phase | None = None
        """The step that was last begun."""
        self.progress: Progress | None = None
        self._launcher = launcher
        self._metrics = metrics
        self._show = show
        self._cache_size: int | None = None
        self._engines: set[EngineClient] = set()
        self._retiring: set[asyncio.Task[None]] = set()

    def keep_files(self, revisions: Iterable[Revision | None], cache_size: int | None) -> None:
        """Says what the weight cache must keep, besides what is prepared from now on, and how large it may grow."""
        self._launcher.keep_only(filter(None, revisions))
        self._cache_size = cache_size

    async def prepare(self, revision: Revision, checks: Sequence[Check] = (), must_resolve: bool = False) -> Artifacts:
        """With `must_resolve`, an earlier download does not stand in for a source that cannot be reached."""
        self.phase = "Preparing"
        with self._showing_progress():
            prepared = await self._launcher.prepare(revision, self._cache_size, must_resolve, self._on_progress)
        self.vector_space.check(prepared, revision.model.source)
        check_kinds(prepared, checks)
        return Artifacts(prepared, await self._prepare_adapters(revision, prepared, must_resolve))

    async def load(
        self, revision: Revision, artifacts: Artifacts, checks: Sequence[Check], seconds: float
    ) -> LoadedModel:
        """A revision that has passed the checks within the time. Else nothing stays loaded, and this raises."""
        self.phase = "Loading"
        engine = None
        tokenizer = asyncio.create_task(asyncio.to_thread(_warm_tokenizer, artifacts.prepared))
        try:
            async with asyncio.timeout(seconds):
                with self._showing_progress():
                    engine = await self._launcher.load(artifacts.prepared, self._on_progress)
                self._engines.add(engine)
                self._metrics.watch(engine)
                await _load_adapters(engine, artifacts.adapters)
                served = LoadedModel(artifacts.pin(revision), engine, await tokenizer, artifacts.adapters)
                self.phase = "Checking"
                return await run_checks(served, checks)
        except BaseException as error:
            tokenizer.cancel()
            if engine is not None:
                await self._stop(engine, "The model failed to start.")
            if isinstance(error, TimeoutError):
                raise _too_slow(seconds) from None
            raise

    async def adapt(
        self, served: LoadedModel, revision: Revision, checks: Sequence[Check], seconds: float
    ) -> LoadedModel:
        """Another revision of the same model on the same engine, which goes on serving the first meanwhile."""
        engine, before = served.engine, served.adapters
        artifacts = Artifacts(engine.prepared, await self._prepare_adapters(revision, engine.prepared, False, served))
        fresh = {name: adapter for name, adapter in artifacts.adapters.items() if adapter is not before.get(name)}
        passed = tuple(check for check in served.checks if check.adapter not in fresh)
        adapted = replace(served, revision=artifacts.pin(revision), adapters=artifacts.adapters, checks=passed)
        self.phase = "Loading" if fresh else None
        try:
            async with asyncio.timeout(seconds):
                await _load_adapters(engine, fresh)
                return await run_checks(adapted, checks)
        except TimeoutError:
            raise _too_slow(seconds) from None

    async def reload(self, revision: Revision, before: LoadedModel | None, seconds: float) -> LoadedModel:
        """Loads a revision that was good. Its checks are not run again, unless its files have changed since."""
        if before is not None and before.engine.prepared.files_intact():
            artifacts = Artifacts(before.engine.asked, before.adapters)
            return replace(await self.load(revision, artifacts, (), seconds), checks=before.checks)
        if before is not None:
            logger.warning("The files of %s have changed since it was loaded.", revision.model.source)
        return await self.load(revision, await self.prepare(revision), before.checks if before else (), seconds)

    def retire(self, served: LoadedModel, drain_seconds: float) -> None:
        """In the background, lets running requests finish and then ends the engine."""

        async def drain() -> None:
            if served.engine.gone is None:
                await served.users.wait_until_gone(drain_seconds)
            late = f"the request did not finish within the {drain_seconds:g} s that it was given"
            await self._stop(served.engine, f"The model was switched, and {late}.")

        task = asyncio.create_task(drain())
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)

    @property
    def is_draining(self) -> bool:
        return bool(self._retiring)

    async def wait_for_drains(self) -> None:
        """If this is cancelled, they go on."""
        if self._retiring:
            self.phase = "Draining"
            await asyncio.wait(self._retiring)

    async def discard(self, served: LoadedModel) -> None:
        """Waits until the memory of an engine that has died is free."""
        await self._stop(served.engine, "The engine was restarted.")

    async def close(self, why: str) -> None:
        """Ends every process, and with them the requests that still run."""
        await asyncio.gather(*(self._stop(engine, why) for engine in list(self._engines)))
        self._launcher.close()

    async def _prepare_adapters(
        self, revision: Revision, prepared: Prepared, must_resolve: bool, before: LoadedModel | None = None
    ) -> dict[str, AdapterFile]:
        """Those that `before` has already are not read again."""
        adapters, earlier = {}, {each.name: each for each in before.revision.adapters} if before else {}
        for wanted in revision.adapters:
            name, had = wanted.name, earlier.get(wanted.name)
            if (
                before
                and had == wanted
                and revision.adapter_commits.get(name) in (None, before.adapters[name].info.commit)
            ):
                adapters[name] = before.adapters[name]
                continue
            self.phase, resolve = "Preparing", must_resolve or (had is not None and had.nonce != wanted.nonce)
            with self._showing_progress():
                adapters[name] = await self._launcher.prepare_adapter(
                    wanted, revision, prepared, self._cache_size, resolve, self._on_progress
                )
        return adapters

    async def _stop(self, engine: EngineClient, why: str) -> None:
        self._engines.discard(engine)
        self._metrics.forget(engine)
        await engine.stop(why)

    @contextmanager
    def _showing_progress(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._set_progress(None)

    def _on_progress(self, step: str, done: int, total: int) -> None:
        self._set_progress(Progress(step=step, done_bytes=done, total_bytes=total))

    def _set_progress(self, progress: Progress | None) -> None:
        self.progress = progress
        self._show(progress)


async def _load_adapters(engine: EngineClient, adapters: Mapping[str, AdapterFile]) -> None:
    for name, adapter in adapters.items():
        try:
            await engine.adapters.load(adapter)
        except ModelError as error:
            raise ModelError(error.reason, f"The adapter {name} cannot be loaded. {error}") from None


def _too_slow(seconds: float) -> ModelError:
    return ModelError("Timeout", f"The model was not loaded and checked within rollout.loadTimeout, {seconds:g} s.")


def _warm_tokenizer(prepared: Prepared) -> Tokenizer:
    tokenizer = Tokenizer(prepared.tokenizer, prepared.plan.max_model_len)
    tokenizer.warm_up()
    return tokenizer
