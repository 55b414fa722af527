"""Sends requests down the real routes to a model that has no traffic yet."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import cast

import httpx

from hotseat_engine.api.errors import ModelError
from hotseat_engine.process.client import EngineGone
from hotseat_engine.tokenization.samples import sample_text
from hotseat_server.apis.app import make_app
from hotseat_server.apis.common.dialect import Trial
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.apis.openai.dialect import CHAT_PATH
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.capabilities import Capability, capabilities_of
from hotseat_server.hosting.checks import ChatAnswer
from hotseat_server.hosting.host import Host, HostPolicy
from hotseat_server.hosting.interfaces import Loader
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json
from hotseat_server.metrics.server import Metrics
from hotseat_spec.checks import Check

_model_on_trial: ContextVar[LoadedModel] = ContextVar("model_on_trial")


class TrialRoutes:
    """Every dialect's routes, over a host of their own, so that no log, metric or queue of the server sees a trial.

    This is `hosting.checks.Routes`.
    """

    def __init__(self) -> None:
        # The host's supervisor never runs, so it needs no loader.
        host = Host(cast(Loader, None))
        host.policy = _ModelOnTrial(host)
        pipeline = Pipeline(host, Metrics(host), lambda: _model_on_trial.get().settings)
        app = make_app([router for dialect in DIALECTS for router in dialect.make_routers(pipeline, False)])
        # Starlette answers an unexpected error and then raises it again. The answer has already logged it.
        self._transport = httpx.ASGITransport(app, raise_app_exceptions=False)

    async def try_each(self, model: LoadedModel, adapter: str | None = None) -> None:
        offered = capabilities_of(model.engine.prepared)
        trials = [trial for dialect in DIALECTS for trial in dialect.trials if trial.capability in offered]
        if adapter is not None:
            # An adapter changes only what the engine computes, so one route shows whether it works.
            trials = [trial for trial in trials if trial.capability is Capability.COMPLETIONS][:1]
        # Requests that are sent together share the engine's steps.
        refusals = await asyncio.gather(*(self._try(model, trial, adapter) for trial in trials), return_exceptions=True)
        for trial, refusal in zip(trials, refusals, strict=True):
            if isinstance(refusal, ApiError):
                who = f"The adapter {adapter}" if adapter else "The model"
                raise ModelError("CheckFailed", f"{who} failed a trial request to {trial.path}. {refusal}")
            if refusal is not None:
                raise refusal

    async def chat(self, model: LoadedModel, check: Check) -> ChatAnswer:
        body = check.model_dump(mode="json", include={"messages", "tools", "max_tokens"}, by_alias=False)
        (choice,) = (await self._post(model, CHAT_PATH, body | {"model": check.adapter, "temperature": 0}))["choices"]
        calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
        return ChatAnswer(
            content=choice["message"]["content"] or "",
            calls=[(call["name"], call["arguments"]) for call in calls],
            is_cut_short=choice["finish_reason"] == "length",
        )

    async def _try(self, model: LoadedModel, trial: Trial, adapter: str | None) -> None:
        """Raises the first body's error if none of the bodies is answered."""
        refusals = []
        for body in trial.make_bodies(sample_text(model.tokenizer)):
            try:
                await self._post(model, trial.path, body | {"model": adapter})
                return
            except ApiError as error:
                refusals.append(error)
        raise refusals[0]

    async def _post(self, model: LoadedModel, path: str, body: Json) -> Json:
        token = _model_on_trial.set(model)
        try:
            request = httpx.Request("POST", f"http://localhost{path}", json=body)
            response = await self._transport.handle_async_request(request)
            await response.aread()
        finally:
            _model_on_trial.reset(token)
        if model.engine.gone is not None:
            raise EngineGone(model.engine.gone)
        if not response.is_success:
            dialect = next(each for each in DIALECTS if any(trial.path == path for trial in each.trials))
            raise ApiError(response.status_code, dialect.read_error(response.json()))
        answer: Json = response.json()
        return answer


class _ModelOnTrial(HostPolicy):
    @asynccontextmanager
    async def acquire(
        self, name: str | None, client: str, held_since: float | None
    ) -> AsyncIterator[tuple[LoadedModel, str]]:
        """A request whose engine has died gets that same engine again, and so has no second run."""
        model = _model_on_trial.get()
        yield model, model.name_for(name)
