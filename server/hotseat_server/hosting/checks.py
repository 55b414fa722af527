"""The prompts that a new model must answer before it gets traffic."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.embedding import vectors
from hotseat_engine.process.client import EngineGone
from hotseat_engine.spec.prepared import Prepared
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_spec.assignment import Assignment
from hotseat_spec.settings import Check


def checks_of(assignment: Assignment) -> tuple[Check, ...]:
    """The last good revision is served with no checks, so that a bad check cannot take the last model down."""
    is_last_good = assignment.fallback is not None and assignment.fallback.id == assignment.wanted.id
    return () if is_last_good else assignment.rollout.checks


def check_kinds(prepared: Prepared, checks: Sequence[Check]) -> None:
    """Raises ModelError for a check that is meant for the other kind of model. That needs no engine."""
    embeds = prepared.config.pooling is not None
    for check in checks:
        if embeds != (check.expect is None):
            fault = "embeds, so it needs near and far" if embeds else "generates text, so it needs expect"
            raise ModelError("CheckFailed", f"The check of {_quote(check.prompt)} cannot be run: this model {fault}.")


async def run_checks(model: LoadedModel, checks: Sequence[Check]) -> LoadedModel:
    """The same model, marked as having passed the checks. Raises ModelError for the first check that fails."""
    prepared, due = model.engine.prepared, [check for check in checks if check not in model.passed_checks]
    check_kinds(prepared, due)
    try:
        if due:
            await (_check_vectors if prepared.config.pooling else _check_completions)(model, due)
    except RequestError as error:
        raise ModelError("CheckFailed", f"A check cannot be run on this model. {error}") from None
    except EngineGone as error:
        raise ModelError("EngineFailed", str(error)) from None
    return replace(model, passed_checks=tuple(checks))


async def _check_completions(model: LoadedModel, checks: Sequence[Check]) -> None:
    prompts, answers = [], [""] * len(checks)
    for check in checks:
        adapter = model.adapters[check.adapter].info if check.adapter else None
        params = SamplingParams(temperature=0, max_tokens=check.max_tokens, adapter=adapter.key if adapter else None)
        prompts.append((model.tokenizer.encode(check.prompt), params))
        model.engine.prepared.check(*prompts[-1], adapter.soft_tokens if adapter else 0)
    async for index, delta in model.engine.generate(prompts):
        answers[index] += delta.text
    for check, answer in zip(checks, answers, strict=True):
        if not re.search(check.expect or "", answer):
            raise ModelError(
                "CheckFailed",
                f"The {f'adapter {check.adapter}' if check.adapter else 'model'} failed a check: it continued "
                f"{_quote(check.prompt)} with {_quote(answer)}, which does not match {_quote(check.expect)}.",
            )


async def _check_vectors(model: LoadedModel, checks: Sequence[Check]) -> None:
    prepared = model.engine.prepared
    texts = [text or "" for check in checks for text in (check.prompt, check.near, check.far)]
    prompts = [(tokens, SamplingParams()) for tokens in vectors.tokenize_inputs(prepared, model.tokenizer, texts)]
    found = {index: delta.embedding async for index, delta in model.engine.generate(prompts)}
    if not all(found.values()):
        raise ModelError("CheckFailed", "The model failed a check: its output is not a number.")
    matrix = vectors.as_matrix(prepared, [found[index] or b"" for index in range(len(texts))])
    matrix /= numpy.maximum(numpy.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    for check, (prompt, near, far) in zip(checks, matrix.reshape(len(checks), 3, -1), strict=True):
        if not prompt @ near > prompt @ far:
            raise ModelError(
                "CheckFailed",
                f"The model failed a check: {_quote(check.prompt)} has a cosine of {prompt @ near:.3f} to "
                f"{_quote(check.near)}, which is no more than its {prompt @ far:.3f} to {_quote(check.far)}.",
            )


def _quote(text: str | None) -> str:
    return repr(text if text is None or len(text) <= 200 else text[:200] + "...")
