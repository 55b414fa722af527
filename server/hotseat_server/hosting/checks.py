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
from hotseat_spec.settings import Check


def check_kinds(prepared: Prepared, checks: Sequence[Check]) -> None:
    """Raises ModelError for a check that is meant for the other kind of model. That needs no engine."""
    embeds = prepared.config.pooling is not None
    for check in checks:
        if embeds != (check.expect is None):
            fault = "embeds, so it needs near and far" if embeds else "generates text, so it needs expect"
            raise ModelError("CheckFailed", f"The check of {_short(check.prompt)} cannot be run: this model {fault}.")


async def run_checks(served: LoadedModel, checks: Sequence[Check]) -> LoadedModel:
    """The same revision, known to have passed them. Raises ModelError for the first that fails."""
    prepared, due = served.engine.prepared, [check for check in checks if check not in served.checks]
    check_kinds(prepared, due)
    try:
        if due:
            await (_check_vectors if prepared.config.pooling else _check_completions)(served, due)
    except RequestError as error:
        raise ModelError("CheckFailed", f"A check cannot be run on this model. {error}") from None
    except EngineGone as error:
        raise ModelError("EngineFailed", str(error)) from None
    return replace(served, checks=tuple(checks))


async def _check_completions(served: LoadedModel, checks: Sequence[Check]) -> None:
    prompts, answers = [], [""] * len(checks)
    for check in checks:
        adapter = served.adapters[check.adapter].info if check.adapter else None
        params = SamplingParams(temperature=0, max_tokens=check.max_tokens, adapter=adapter.key if adapter else None)
        prompts.append((served.tokenizer.encode(check.prompt), params))
        served.engine.prepared.check(*prompts[-1], adapter.soft_tokens if adapter else 0)
    async for index, delta in served.engine.generate(prompts):
        answers[index] += delta.text
    for check, answer in zip(checks, answers, strict=True):
        if not re.search(check.expect or "", answer):
            raise ModelError(
                "CheckFailed",
                f"The {f'adapter {check.adapter}' if check.adapter else 'model'} failed a check: it continued "
                f"{_short(check.prompt)} with {_short(answer)}, which does not match {_short(check.expect)}.",
            )


async def _check_vectors(served: LoadedModel, checks: Sequence[Check]) -> None:
    prepared = served.engine.prepared
    texts = [text or "" for check in checks for text in (check.prompt, check.near, check.far)]
    prompts = [(tokens, SamplingParams()) for tokens in vectors.tokenize_inputs(prepared, served.tokenizer, texts)]
    found = {index: delta.embedding async for index, delta in served.engine.generate(prompts)}
    if not all(found.values()):
        raise ModelError("CheckFailed", "The model failed a check: its output is not a number.")
    matrix = vectors.as_matrix(prepared, [found[index] or b"" for index in range(len(texts))])
    matrix /= numpy.maximum(numpy.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
    for check, (prompt, near, far) in zip(checks, matrix.reshape(len(checks), 3, -1), strict=True):
        if not prompt @ near > prompt @ far:
            raise ModelError(
                "CheckFailed",
                f"The model failed a check: {_short(check.prompt)} has a cosine of {prompt @ near:.3f} to "
                f"{_short(check.near)}, which is no more than its {prompt @ far:.3f} to {_short(check.far)}.",
            )


def _short(text: str | None) -> str:
    return repr(text if text is None or len(text) <= 200 else text[:200] + "...")
