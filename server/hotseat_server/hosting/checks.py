"""What a new model must answer before it gets traffic: a request to each of its routes, and the owner's checks."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeVar

import numpy

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.embedding import pairs, vectors
from hotseat_engine.process.client import EngineGone
from hotseat_engine.spec.prepared import Prepared
from hotseat_server.hosting.capabilities import why_no_chat
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_spec.assignment import Assignment
from hotseat_spec.checks import Check, ExpectedCall

T = TypeVar("T")

# This keeps a model's trials and checks well within what its routes admit at once.
_MAX_CONCURRENT = 64
_NOT_A_NUMBER = "The model failed a check: its output is not a number."


@dataclass(frozen=True, kw_only=True)
class ChatAnswer:
    content: str
    calls: Sequence[tuple[str, str]]
    """The name of each tool that was called, and the arguments as JSON."""
    is_cut_short: bool


class Routes(Protocol):
    """The API, for a model that has no traffic yet. It lies above hosting: `TrialRoutes` is the real one.

    Both methods raise EngineGone.
    """

    async def try_each(self, model: LoadedModel, adapter: str | None = None) -> None:
        """Raises ModelError unless each route that the model offers answers a small request."""

    async def chat(self, model: LoadedModel, check: Check) -> ChatAnswer:
        """The greedy answer to a check's messages. Raises ApiError."""


def checks_of(assignment: Assignment) -> tuple[Check, ...]:
    """The last good revision is served with no checks, so that a bad check cannot take the last model down."""
    return () if assignment.wants_last_good else assignment.rollout.checks


def check_kinds(prepared: Prepared, checks: Sequence[Check]) -> None:
    """Raises ModelError for a check that is meant for another kind of model. That needs no engine."""
    pooling = prepared.config.pooling
    for check in checks:
        if check.messages and (why := why_no_chat(prepared)):
            raise ModelError(
                "CheckFailed", f"The check of {_name(check)} has messages, but this model has no chat. {why}"
            )
        if (pooling is None) != (check.near is None):
            job = "reranks" if pooling and pooling.reranks else "embeds"
            fault = f"{job}, so it needs near and far" if pooling else "generates text, so it needs expect"
            raise ModelError("CheckFailed", f"The check of {_name(check)} cannot be run: this model {fault}.")


class Checker:
    def __init__(self, routes: Routes | None) -> None:
        """A host with no API has no routes to try, and cannot run a check that has messages."""
        self._routes = routes

    async def try_routes(self, model: LoadedModel, names: Collection[str | None]) -> None:
        """Raises ModelError unless the routes answer for these adapters. None stands for the model itself."""
        if self._routes is not None:
            with _as_model_errors():
                await _gather([partial(self._routes.try_each, model, name) for name in names])

    async def run(self, model: LoadedModel, checks: Sequence[Check]) -> LoadedModel:
        """The same model, marked as having passed the checks. Raises ModelError for the first check that fails."""
        if faults := await self.find_faults(model, [check for check in checks if check not in model.passed_checks]):
            raise ModelError("CheckFailed", faults[0])
        return replace(model, passed_checks=tuple(checks))

    async def find_faults(self, model: LoadedModel, checks: Sequence[Check]) -> list[str]:
        """What is wrong with the answers. Raises ModelError for a check that gets none."""
        prepared = model.engine.prepared
        faults: list[str | None] = []
        check_kinds(prepared, checks)
        with _as_model_errors():
            if plain := [check for check in checks if not check.messages]:
                pooling = prepared.config.pooling
                run = _check_completions if pooling is None else _check_scores if pooling.reranks else _check_vectors
                faults += await run(model, plain)
            faults += await _gather([partial(self._check_chat, model, check) for check in checks if check.messages])
        return list(filter(None, faults))

    async def _check_chat(self, model: LoadedModel, check: Check) -> str | None:
        assert self._routes is not None
        try:
            answer = await self._routes.chat(model, check)
        except ApiError as error:
            raise ModelError(
                "CheckFailed", f"The check of {_name(check)} cannot be run on this model. {error}"
            ) from None
        said = " and ".join(f"a call of {name} with {_quote(arguments)}" for name, arguments in answer.calls)
        if (call := check.expect_call) and not any(_is_call(call, *each) for each in answer.calls):
            arguments = f" with {_quote(json.dumps(call.arguments, ensure_ascii=False))}" if call.arguments else ""
            fault = f"{said or _quote(answer.content)}, and not with a call of {call.name}{arguments}."
        elif not re.search(check.expect or "", answer.content):
            fault = f"{_quote(answer.content)}{said and f' and {said}'}, which does not match {_quote(check.expect)}."
        else:
            return None
        cut = f" The answer was cut off at maxTokens, {check.max_tokens}, which counts any reasoning too."
        return (
            f"{_who(check)} failed a check: it answered {_name(check)} with {fault}{cut if answer.is_cut_short else ''}"
        )


@contextmanager
def _as_model_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ModelError("CheckFailed", f"A check cannot be run on this model. {error}") from None
    except EngineGone as error:
        raise ModelError("EngineFailed", str(error)) from None


async def _gather(jobs: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
    """Runs the jobs side by side, and raises the error of the first one in their order that failed."""
    room = asyncio.Semaphore(_MAX_CONCURRENT)

    async def run(job: Callable[[], Awaitable[T]]) -> T:
        async with room:
            return await job()

    tasks = [asyncio.create_task(run(job)) for job in jobs]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


def _is_call(expected: ExpectedCall, name: str, arguments: str) -> bool:
    try:
        given = json.loads(arguments)
    except ValueError:
        return False
    return name == expected.name and isinstance(given, dict) and expected.arguments.items() <= given.items()


async def _check_completions(model: LoadedModel, checks: Sequence[Check]) -> list[str]:
    prompts, answers = [], [""] * len(checks)
    for check in checks:
        adapter = model.adapters[check.adapter].info if check.adapter else None
        params = SamplingParams(temperature=0, max_tokens=check.max_tokens, adapter=adapter.key if adapter else None)
        prompts.append((model.tokenizer.encode(check.prompt or ""), params))
        model.engine.prepared.check(*prompts[-1], adapter.soft_tokens if adapter else 0)
    async for index, delta in model.engine.generate(prompts):
        answers[index] += delta.text
    return [
        f"{_who(check)} failed a check: it continued {_name(check)} with {_quote(answer)}, which does not match "
        f"{_quote(check.expect)}."
        for check, answer in zip(checks, answers, strict=True)
        if not re.search(check.expect or "", answer)
    ]


async def _check_vectors(model: LoadedModel, checks: Sequence[Check]) -> list[str]:
    prepared = model.engine.prepared
    texts = [text or "" for check in checks for text in (check.prompt, check.near, check.far)]
    if not all(found := await _pool(model, vectors.tokenize_inputs(prepared, model.tokenizer, texts))):
        return [_NOT_A_NUMBER]
    matrix = vectors.as_matrix(prepared, found)
    matrix /= numpy.maximum(numpy.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    return [
        f"The model failed a check: {_name(check)} has a cosine of {prompt @ near:.3f} to {_quote(check.near)}, which "
        f"is no more than its {prompt @ far:.3f} to {_quote(check.far)}."
        for check, (prompt, near, far) in zip(checks, matrix.reshape(len(checks), 3, -1), strict=True)
        if not prompt @ near > prompt @ far
    ]


async def _check_scores(model: LoadedModel, checks: Sequence[Check]) -> list[str]:
    texts = [(check.prompt or "", text or "") for check in checks for text in (check.near, check.far)]
    prompts = pairs.tokenize_pairs(model.engine.prepared, model.tokenizer, texts, pairs.PairLimits(truncate=False))
    if not all(found := await _pool(model, prompts)):
        return [_NOT_A_NUMBER]
    scores = list(map(pairs.as_score, found))
    return [
        f"The model failed a check: for {_name(check)} it gives {_quote(check.near)} a score of {near:.3g}, which is "
        f"no more than the {far:.3g} of {_quote(check.far)}."
        for check, near, far in zip(checks, scores[::2], scores[1::2], strict=True)
        if not near > far
    ]


async def _pool(model: LoadedModel, prompts: Sequence[vectors.Tokenized]) -> list[bytes]:
    """An output that is not a number is empty."""
    found = {index: delta.embedding async for index, delta in model.engine.generate(vectors.with_params(prompts))}
    return [found[index] or b"" for index in range(len(prompts))]


def _who(check: Check) -> str:
    return f"The adapter {check.adapter}" if check.adapter else "The model"


def _name(check: Check) -> str:
    return _quote(check.messages[-1].content if check.messages else check.prompt)


def _quote(text: str | None) -> str:
    return repr(text if text is None or len(text) <= 200 else text[:200] + "...")
