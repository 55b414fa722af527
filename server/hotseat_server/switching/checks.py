"""The prompts that a new model must answer before it gets traffic."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hotseat_engine.errors import ModelError, RequestError
from hotseat_engine.params import SamplingParams
from hotseat_engine.process.client import EngineGone
from hotseat_server.switching.served import Served
from hotseat_spec.settings import Check


async def run_checks(served: Served, checks: Sequence[Check]) -> Served:
    """The same revision, known to have passed them. Raises ModelError for the first that fails."""
    answers = [""] * len(checks)
    try:
        prompts = [
            (served.tokenizer.encode(check.prompt), SamplingParams(temperature=0, max_tokens=check.max_tokens))
            for check in checks
        ]
        for prompt, params in prompts:
            served.engine.prepared.check(prompt, params)
        async for index, delta in served.engine.generate(prompts):
            answers[index] += delta.text
    except RequestError as error:
        raise ModelError("CheckFailed", f"A check cannot be run on this model. {error}") from None
    except EngineGone as error:
        raise ModelError("EngineFailed", str(error)) from None
    for check, answer in zip(checks, answers, strict=True):
        if not re.search(check.expect, answer):
            raise ModelError(
                "CheckFailed",
                f"The model failed a check: it continued {_short(check.prompt)} with {_short(answer)}, "
                f"which does not match {_short(check.expect)}.",
            )
    return replace(served, checks=tuple(checks))


def _short(text: str) -> str:
    return repr(text if len(text) <= 200 else text[:200] + "...")
