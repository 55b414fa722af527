"""The steps of a slot's switches: prepare, drain, load and check. The supervisor decides their order."""

import asyncio
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum

from hotseat_engine.api.errors import ModelError
from hotseat_engine.process.adapters import AdapterFile
from hotseat_engine.process.messages import FetchOptions
from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.hosting.capabilities import describe_loss, template_fault
from hotseat_server.hosting.checks import Checker, check_kinds
from hotseat_server.hosting.engines import EnginePool
from hotseat_server.hosting.history import SlotHistory
from hotseat_server.hosting.interfaces import EngineHandle
from hotseat_server.hosting.loaded_model import InFlightRequests, LoadedModel, adapter_bytes
from hotseat_server.hosting.requirements import Requirements
from hotseat_server.hosting.strategy import can_share_engine
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.server_status import Progress, ServerPhase

logger = logging.getLogger(__name__)


class SwitchStep(Enum):
    """Each value is the phase that /status shows during the step."""

    PREPARE = ServerPhase.PREPARING
    DRAIN = ServerPhase.DRAINING
    LOAD = ServerPhase.LOADING
    CHECK = ServerPhase.CHECKING


@dataclass(frozen=True)
class Artifacts:
    """The fetched and checked files of a revision, which only remain to be loaded."""

    prepared: Prepared
    adapters: Mapping[str, AdapterFile]

    def pin(self, revision: Revision) -> Revision:
        """The revision with the commits that its sources were resolved to."""
        commits = {name: each.info.commit for name, each in self.adapters.items() if each.info.commit}
        return revision.pinned(self.prepared.commit, commits)


class Steps:
    def __init__(self, engines: EnginePool, history: SlotHistory, checker: Checker) -> None:
        self.engines, self.history, self.checker = engines, history, checker
        self.current: SwitchStep | None = None
        """The step that was begun last, or None while the supervisor has no work."""
        self.progress: Progress | None = None
        self._model_download: tuple[Revision, asyncio.Future[None]] | None = None

    def download_for(self, wanted: Revision) -> asyncio.Future[None] | None:
        """The end of the download that is under way, if it is of the model that this revision needs."""
        if self._model_download is None:
            return None
        revision, end = self._model_download
        return end if can_share_engine(revision, wanted) else None

    async def prepare(self, revision: Revision, requirements: Requirements, must_resolve: bool = False) -> Artifacts:
        self.current, fetch = SwitchStep.PREPARE, FetchOptions(requirements.assignment.cache_size, must_resolve)
        self._model_download = (revision, end := asyncio.get_running_loop().create_future())
        try:
            with self._reporting_progress() as on_progress:
                prepared = await self.engines.loader.prepare(revision, fetch, on_progress)
        finally:
            self._model_download = None
            end.set_result(None)
        # An edit that has waited for the download cancels the switch here, before its next step begins.
        await asyncio.sleep(0)
        self.history.check_vector_space(prepared, revision.model.source, requirements.assignment)
        check_kinds(prepared, requirements.checks)
        fetch = FetchOptions(requirements.assignment.cache_size, must_resolve)
        adapters = await self._prepare_adapters(revision, prepared, fetch)
        return Artifacts(prepared.with_room_for_adapters(adapter_bytes(adapters)), adapters)

    async def ensure_reloadable(self, model: LoadedModel, assignment: Assignment) -> None:
        """Raises ModelError if the serving model could not be loaded again for a rollback."""
        if await asyncio.to_thread(model.engine.prepared.files_intact):
            return
        try:
            await self.prepare(model.revision, Requirements.for_reload(assignment))
        except ModelError as error:
            problem = "The serving model is not unloaded, because it could not come back if the new one failed."
            raise ModelError(error.reason, f"{problem} Restore its files, or restart the server. {error}") from None

    async def wait_for_drains(self) -> None:
        if self.engines.is_draining:
            self.current = SwitchStep.DRAIN
            await self.engines.wait_for_drains()

    async def load(self, revision: Revision, artifacts: Artifacts, requirements: Requirements) -> LoadedModel:
        """A model that has loaded and passed its trials and checks in time. If this raises, nothing stays loaded."""
        self.current = SwitchStep.LOAD
        engine, labels = None, self.history.labels
        tokenizer = asyncio.create_task(asyncio.to_thread(_warm_tokenizer, artifacts.prepared))
        try:
            async with requirements.load_timeout():
                with self._reporting_progress() as on_progress:
                    engine = await self.engines.start(artifacts.prepared, on_progress)
                await _load_adapters(engine, artifacts.adapters)
                model = LoadedModel(
                    revision=artifacts.pin(revision),
                    engine=engine,
                    tokenizer=await tokenizer,
                    adapters=artifacts.adapters,
                    labels=labels,
                    in_flight=InFlightRequests(idle_since=asyncio.get_running_loop().time()),
                )
                self.current = SwitchStep.CHECK
                model = await self._verify(model, requirements, untried=(None, *model.adapters))
            if requirements.is_amended:
                self.history.check_vector_space(artifacts.prepared, revision.model.source, requirements.assignment)
            return model
        except BaseException:
            tokenizer.cancel()
            if engine is not None:
                await self.engines.stop(engine, "The model failed to start.")
            raise

    async def adapt(self, model: LoadedModel, requirements: Requirements) -> LoadedModel | None:
        """The wanted revision on the engine of `model`, which goes on serving meanwhile. Only adapters are loaded.

        Returns None if that engine has no room for them.
        """
        assignment = requirements.assignment
        engine, wanted, fetch = model.engine, assignment.wanted, FetchOptions(assignment.cache_size)
        adapters = await self._prepare_adapters(wanted, engine.prepared, fetch, reusing=model)
        num_bytes = adapter_bytes(model.adapters, adapters)
        if not self.engines.ledger.fits_adapters(engine, num_bytes):
            await self.wait_for_drains()
        if not self.engines.ledger.fits_adapters(engine, num_bytes):
            logger.info("The engine has no room for the adapters. Planning another, with a smaller KV cache.")
            return None
        fresh = {name: adapter for name, adapter in adapters.items() if adapter is not model.adapters.get(name)}
        adapted = replace(
            model,
            revision=Artifacts(engine.prepared, adapters).pin(wanted),
            adapters=adapters,
            passed_checks=tuple(check for check in model.passed_checks if check.adapter not in fresh),
        )
        self.current = SwitchStep.LOAD if fresh else None
        async with requirements.load_timeout():
            await _load_adapters(engine, fresh)
            return await self._verify(adapted, requirements, untried=fresh)

    async def reload(self, revision: Revision, earlier: LoadedModel | None, assignment: Assignment) -> LoadedModel:
        """Loads a revision that has served before. It is tried and checked again only if `earlier`'s files changed."""
        if earlier is not None:
            if await asyncio.to_thread(earlier.engine.prepared.files_intact):
                artifacts = Artifacts(earlier.engine.asked, earlier.adapters)
                loaded = await self.load(revision, artifacts, Requirements.for_reload(assignment))
                return replace(loaded, passed_checks=earlier.passed_checks)
            logger.warning("The files of %s have changed since it was loaded.", revision.model.source)
        requirements = Requirements.for_reload(assignment, changed=earlier)
        return await self.load(revision, await self.prepare(revision, requirements), requirements)

    def report_losses(self, model: LoadedModel, in_use: Collection[str]) -> None:
        """Warns of what clients cannot ask of a model that has just begun to serve."""
        prepared, source = model.engine.prepared, model.revision.model.source
        fault = template_fault(prepared)
        for reason, message in (
            ("CapabilityLost", describe_loss(in_use, prepared, source)),
            ("BadChatTemplate", fault and f"{source} serves, but does not offer chat. {fault}"),
            ("DefaultsIgnored", prepared.ignored_defaults(model.settings)),
        ):
            if message:
                self._warn(reason, message)

    def _warn(self, reason: str, message: str) -> None:
        logger.warning("%s", message)
        self.history.record_event(reason, message)

    async def _verify(
        self, model: LoadedModel, requirements: Requirements, untried: Collection[str | None]
    ) -> LoadedModel:
        """Runs the trials and the checks. If an edit changes the checks while they run, only the new checks decide."""
        if requirements.has_trials:
            try:
                await self.checker.try_routes(model.named_for(requirements.assignment, predecessor=None), untried)
            except ModelError as error:
                if requirements.trials_decide or model.engine.gone is not None:
                    raise
                self._warn("TrialFailed", f"{model.revision.model.source} serves, as the last good revision. {error}")
        while True:
            checks = requirements.checks
            try:
                checked = await self.checker.run(model.named_for(requirements.assignment, predecessor=None), checks)
                model = replace(model, passed_checks=checked.passed_checks)
            except ModelError:
                if checks == requirements.checks:
                    raise
            if checks == requirements.checks:
                return model

    async def _prepare_adapters(
        self, revision: Revision, prepared: Prepared, fetch: FetchOptions, reusing: LoadedModel | None = None
    ) -> dict[str, AdapterFile]:
        """An adapter that the model `reusing` has, with the same settings and commit, is not read again."""
        adapters, earlier = {}, {each.name: each for each in reusing.revision.adapters} if reusing else {}
        for wanted in revision.adapters:
            name, had, commit = wanted.name, earlier.get(wanted.name), revision.adapter_commits.get(wanted.name)
            if reusing and had == wanted and commit in (None, reusing.adapters[name].info.commit):
                adapters[name] = reusing.adapters[name]
                continue
            self.current = SwitchStep.PREPARE
            own = FetchOptions(fetch.cache_size, fetch.must_resolve or (had is not None and had.nonce != wanted.nonce))
            with self._reporting_progress() as on_progress:
                adapters[name] = await self.engines.loader.prepare_adapter(name, revision, prepared, own, on_progress)
        return adapters

    @contextmanager
    def _reporting_progress(self) -> Iterator[OnProgress]:
        def report(progress: Progress | None) -> None:
            self.progress = progress
            self.engines.events.on_progress(progress)

        try:
            yield lambda step, done, total: report(Progress(step=step, done_bytes=done, total_bytes=total))
        finally:
            report(None)


async def _load_adapters(engine: EngineHandle, adapters: Mapping[str, AdapterFile]) -> None:
    for name, adapter in adapters.items():
        try:
            await engine.adapters.load(adapter)
        except ModelError as error:
            raise ModelError(error.reason, f"The adapter {name} cannot be loaded. {error}") from None


def _warm_tokenizer(prepared: Prepared) -> Tokenizer:
    tokenizer = Tokenizer(prepared.tokenizer, prepared.plan.max_model_len)
    tokenizer.warm_up()
    return tokenizer
