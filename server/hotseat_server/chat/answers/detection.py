"""Finds a model's formats from what its chat template writes."""

import functools
import json
from os.path import commonprefix

from hotseat_engine.tokenization.traits import SAMPLE_ARGUMENTS, SAMPLE_CALL_NAME
from hotseat_server.chat.answers.formats import CALL_FORMATS, HARMONY, REASONING_FORMATS, THINK
from hotseat_server.chat.answers.layout import CallFormat, ReasoningFormat
from hotseat_server.chat.answers.parser import AnswerParser
from hotseat_server.chat.messages import ToolDefinition

_SAMPLE_TOOL = ToolDefinition(name=SAMPLE_CALL_NAME)


@functools.lru_cache(maxsize=32)
def detect_call_format(prompt: str, answered: str) -> CallFormat | None:
    """The format that reads the sample call back, if any does.

    `prompt` is a rendered question, and `answered` is the same question with the sample call as its answer.
    """
    start = len(commonprefix([prompt, answered]))  # noqa: RUF071
    # The two may part within a marker, as <think> and <tool_call> do.
    if (marker := answered.rfind("<", 0, start)) > answered.rfind(">", 0, start):
        start = marker
    answer = answered[start:]
    fitting = [row for row in CALL_FORMATS if _reads_back(row, answer)]
    # The readers are lenient, so several may fit. A grammar needs the one whose layout is the template's.
    call = [(SAMPLE_CALL_NAME, SAMPLE_ARGUMENTS)]
    exact = sorted((row for row in fitting if row.write(call) in answer), key=lambda row: -len(row.write(call)))
    marked = [row for row in fitting if row is HARMONY or any(opener in answer for opener in row.openers)]
    return next(iter(exact or marked or [row for row in fitting if row.is_bare]), None)


def _reads_back(call_format: CallFormat, answer: str) -> bool:
    if call_format is HARMONY and HARMONY.stop_markers[0] not in answer:
        return False
    parser = AnswerParser(call_format, THINK, [_SAMPLE_TOOL])
    parts = parser.feed(answer) + parser.finish()
    names = [text for kind, text in parts if kind == "name"]
    arguments = "".join(text for kind, text in parts if kind == "arguments")
    return names == [SAMPLE_CALL_NAME] and json.loads(arguments) == SAMPLE_ARGUMENTS


def hinted_call_format(prompt: str) -> CallFormat | None:
    """The format of a model whose template does not write calls, if its prompt with tools gives the format away."""
    return next((row for row in CALL_FORMATS if row.hint and row.hint in prompt), None)


def detect_reasoning_format(samples: str) -> ReasoningFormat:
    """A model may write <think> although its template never does."""
    return next((row for row in REASONING_FORMATS if row.opener in samples), THINK)
