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
        zeros = numpy.zeros(self.prepared.config.hidden_size, "<f4").tobytes()
        for index in range(len(prompts)):
            yield index, Delta(index, sample=None, text="", finish_reason="stop", cached_tokens=0, embedding=zeros)


def dry_run(prepared: Prepared, spec: ModelServerSpec, checks: Sequence[Check]) -> None:
    """Raises the ModelError that a server would, whatever the model's weights made of the requests."""
    check_template(prepared)
    asyncio.run(_send(prepared, spec, checks))


async def _send(prepared: Prepared, spec: ModelServerSpec, checks: Sequence[Check]) -> None:
    assignment, tokenizer = assignment_of(spec), Tokenizer(prepared.tokenizer, prepared.plan.max_model_len)
    model = LoadedModel(assignment.wanted, cast(EngineHandle, _NoWeights(prepared)), tokenizer)
    model = model.named_for(assignment, predecessor=None)
    await _checker().try_routes(model, [None])
    # The answers mean nothing, so their faults are ignored. No adapter is loaded.
    await _checker().find_faults(model, [check.model_copy(update={"adapter": None}) for check in checks])


@functools.cache
def _checker() -> Checker:
    return Checker(TrialRoutes())
