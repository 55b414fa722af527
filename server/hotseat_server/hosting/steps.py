"""The steps of a slot's switches: prepare, drain, load and check. The supervisor decides their order."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum

from hotseat_engine.api.errors import ModelError
from hotseat_engine.process.adapters import AdapterFile
from hotseat_engine.process.messages import FetchOptions
from hotseat_engine.spec.prepared import OnProgress, Prepared
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.chat.template_formats import formats_for_tools
from hotseat_server.hosting.capabilities import describe_loss, template_fault
from hotseat_server.hosting.checks import Checker, check_kinds
from hotseat_server.hosting.claims import Claim, NoRoom
from hotseat_server.hosting.interfaces import EngineHandle
from hotseat_server.hosting.loaded_model import LastGood, LoadedModel, adapter_bytes
from hotseat_server.hosting.requirements import Requirements
from hotseat_server.hosting.residency import Residency
from hotseat_server.hosting.strategy import can_share_engine
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.server_status import Progress, ServerPhase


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
    def __init__(self, residency: Residency, checker: Checker) -> None:
        self.residency, self.checker = residency, checker
        self.arbiter, self.engines, self.history = residency.arbiter, residency.arbiter.engines, residency.history
        self.took_memory = False
        """Whether the latest try got as far as a load."""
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
        self.current, self.took_memory = SwitchStep.PREPARE, False
        self._model_download = (revision, end := asyncio.get_running_loop().create_future())
        # Other slots tell the weight cache what to keep meanwhile, so it must hear of these files too.
        self.engines.keep_files(self, [revision])
        try:
            async with self._fetching() as on_progress:
                fetch = FetchOptions(requirements.assignment.cache_size, must_resolve)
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

    def finish(self) -> None:
        self.current, self.took_memory = None, False
        self.engines.keep_files(self, ())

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
        if self.residency.drains:
            self.current = SwitchStep.DRAIN
            await self.residency.wait_for_drains()

    async def load(
        self,
        revision: Revision,
        artifacts: Artifacts,
        requirements: Requirements,
        *,
        spares_own: bool = False,
        on_start: Callable[[], None] = lambda: None,
    ) -> LoadedModel:
        """A model that has loaded and passed its trials and checks in time. If this raises, nothing stays loaded.

        It first waits for memory, and `Arbiter.grant` says what that raises.
        """
        claim = Claim(self.residency, artifacts.prepared.plan, spares_own=spares_own)
        if self.residency.model is None:
            self.residency.plan = claim.plan
        self.current, self.took_memory = SwitchStep.LOAD, False
        async with self.arbiter.loading(claim):
            self.took_memory = True
            on_start()
            return await self._load(revision, artifacts, requirements, claim)

    async def adapt(self, model: LoadedModel, requirements: Requirements) -> LoadedModel | None:
        """The wanted revision on the engine of `model`, which goes on serving meanwhile. Only adapters are loaded.

        Returns None if that engine has no room for them.
        """
        assignment = requirements.assignment
        engine, wanted, fetch = model.engine, assignment.wanted, FetchOptions(assignment.cache_size)
        self.engines.keep_files(self, [wanted])
        adapters = await self._prepare_adapters(wanted, engine.prepared, fetch, reusing=model)
        fresh = {name: adapter for name, adapter in adapters.items() if adapter is not model.adapters.get(name)}
        adapted = replace(
            model,
            revision=Artifacts(engine.prepared, adapters).pin(wanted),
            adapters=adapters,
            passed_checks=tuple(check for check in model.passed_checks if check.adapter not in fresh),
        )
        needs_engine = fresh or adapters.keys() != model.adapters.keys()
        if not needs_engine and all(check in adapted.passed_checks for check in requirements.checks):
            return adapted
        async with self.residency.awake():
            if not await self._make_room_for_adapters(engine, adapter_bytes(model.adapters, adapters)):
                self.history.log.info("The engine has no room for the adapters. Planning one with a smaller cache.")
                return None
            self.current = SwitchStep.LOAD if fresh else None
            async with requirements.load_timeout():
                await _load_adapters(engine, fresh)
                return await self._verify(adapted, requirements, untried=fresh)

    async def reload(self, revision: Revision, earlier: LastGood | None, assignment: Assignment) -> LoadedModel:
        """Loads a revision that has served before. It is tried and checked again only if `earlier`'s files changed."""
        artifacts, unchecked = None, Requirements.for_reload(assignment)
        if earlier is None:
            return await self.load(revision, await self.prepare(revision, unchecked), unchecked)
        if earlier.model is None:
            artifacts = await self.prepare(revision, unchecked)
            is_intact = artifacts.prepared.file_stamps == earlier.file_stamps
        elif is_intact := await asyncio.to_thread(earlier.model.engine.prepared.files_intact):
            artifacts = Artifacts(earlier.model.engine.asked, earlier.model.adapters)
        if artifacts and is_intact:
            return replace(await self.load(revision, artifacts, unchecked), passed_checks=earlier.passed_checks)
        self.history.log.warning("The files of %s have changed since it was loaded.", revision.model.source)
        requirements = Requirements.for_reload(assignment, changed=earlier)
        return await self.load(revision, artifacts or await self.prepare(revision, requirements), requirements)

    def report_losses(self, model: LoadedModel, in_use: Collection[str]) -> None:
        """Warns of what clients cannot ask of a model that has just begun to serve."""
        prepared, source = model.engine.prepared, model.revision.model.source
        fault, formats = template_fault(prepared), formats_for_tools(prepared.tokenizer, model.settings)
        unread = formats.warning() if formats else None
        for reason, message in (
            ("CapabilityLost", describe_loss(in_use, prepared, source)),
            ("BadChatTemplate", fault and f"{source} serves, but does not offer chat. {fault}"),
            ("NoToolParser", unread and f"{source} serves, but its tool calls may be missed. {unread}"),
            ("DefaultsIgnored", prepared.ignored_defaults(model.settings)),
        ):
            if message:
                self.history.warn(reason, message)

    async def _load(
        self, revision: Revision, artifacts: Artifacts, requirements: Requirements, claim: Claim
    ) -> LoadedModel:
        tokenizer = asyncio.create_task(asyncio.to_thread(_warm_tokenizer, artifacts.prepared))
        try:
            async with requirements.load_timeout():
                with self._reporting_progress() as on_progress:
                    claim.engine = engine = await self.engines.start(artifacts.prepared, on_progress, claim)
                await _load_adapters(engine, artifacts.adapters)
                model = LoadedModel(
                    revision=artifacts.pin(revision),
                    engine=engine,
                    tokenizer=await tokenizer,
                    adapters=artifacts.adapters,
                    labels=self.history.labels,
                )
                self.current = SwitchStep.CHECK
                model = await self._verify(model, requirements, untried=(None, *model.adapters))
            if requirements.is_amended:
                self.history.check_vector_space(artifacts.prepared, revision.model.source, requirements.assignment)
            return model
        except BaseException:
            tokenizer.cancel()
            if claim.engine is not None:
                await self.engines.stop(claim.engine, "The model failed to start.")
            raise

    async def _make_room_for_adapters(self, engine: EngineHandle, num_bytes: int) -> bool:
        """If there is room, the ledger counts the adapters from now on."""
        ledger = self.engines.ledger
        if not ledger.fits_adapters(engine, num_bytes):
            await self.wait_for_drains()
        plan = ledger.plans[engine].with_adapters(num_bytes)
        if len(ledger.plans) > 1 and not self.arbiter.has_free_room(self.residency, plan):
            with suppress(NoRoom, ModelError):
                await self.arbiter.grant(Claim(self.residency, plan, engine, evicts_only_idle=True))
        if has_room := ledger.fits_adapters(engine, num_bytes):
            ledger.reserve(engine, plan)
        return has_room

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
                source = model.revision.model.source
                self.history.warn("TrialFailed", f"{source} serves, as the last good revision. {error}")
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
            async with self._fetching() as on_progress:
                adapters[name] = await self.engines.loader.prepare_adapter(name, revision, prepared, own, on_progress)
        return adapters

    @asynccontextmanager
    async def _fetching(self) -> AsyncIterator[OnProgress]:
        async with self.arbiter.preparing(self.residency):
            with self._reporting_progress() as on_progress:
                yield on_progress

    @contextmanager
    def _reporting_progress(self) -> Iterator[OnProgress]:
        def report(progress: Progress | None) -> None:
            self.progress = progress
            self.engines.events.on_progress(progress, self.history.name or "")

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
