"""Sends a model's trial requests and checks through the server's own code, as far as the engine."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import cast

import numpy

from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.apis.trials import TrialRoutes
from hotseat_server.hosting.capabilities import check_template
from hotseat_server.hosting.checks import Checker
from hotseat_server.hosting.follow import assignment_of
from hotseat_server.hosting.interfaces import EngineHandle
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_spec.checks import Check
from hotseat_spec.settings import ModelServerSpec


class _NoWeights:
    """What requests use of an engine and its adapters. It ends each sequence at once, with nothing said."""

    gone = None

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.adapters = prepared, self

    def using(self, keys: Collection[str]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    async def generate(
        self, prompts: Sequence[tuple[list[int], SamplingParams]], client: str = ""
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        config = self.prepared.config
        zeros = numpy.zeros(config.vector_size if config.pooling else 0, "<f4").tobytes()
        for index in range(len(prompts)):
            yield index, Delta(index, sample=None, text="", finish_reason="stop", cached_tokens=0, embedding=zeros)


class DryRun:
    """Making one sends the trial requests. That and `try_checks` raise the ModelError that a server would."""

    def __init__(self, prepared: Prepared, spec: ModelServerSpec) -> None:
        check_template(prepared)
        self._engine = cast(EngineHandle, _NoWeights(prepared))
        self._tokenizer = Tokenizer(prepared.tokenizer, prepared.plan.max_model_len)
        asyncio.run(self._try_routes(spec))

    def try_checks(self, spec: ModelServerSpec, checks: Sequence[Check]) -> None:
        """The answers mean nothing, so their faults are ignored. No adapter is loaded."""
        if checks:
            asyncio.run(self._try_checks(spec, [check.model_copy(update={"adapter": None}) for check in checks]))

    async def _try_routes(self, spec: ModelServerSpec) -> None:
        await _checker().try_routes(self._model(spec), [None])

    async def _try_checks(self, spec: ModelServerSpec, checks: Sequence[Check]) -> None:
        await _checker().find_faults(self._model(spec), checks)

    def _model(self, spec: ModelServerSpec) -> LoadedModel:
        assignment = assignment_of(spec)
        return LoadedModel(assignment.wanted, self._engine, self._tokenizer).named_for(assignment, predecessor=None)


@functools.cache
def _checker() -> Checker:
    return Checker(TrialRoutes())
