"""Finds a model's formats from what its chat template writes."""

import functools
import json
from os.path import commonprefix

from hotseat_server.chat.answers.formats import CALL_FORMATS, HARMONY, REASONING_FORMATS, THINK
from hotseat_server.chat.answers.layout import CallFormat, ReasoningFormat
from hotseat_server.chat.answers.parser import AnswerParser
from hotseat_server.chat.messages import PastToolCall, ToolDefinition

SAMPLE_TOOL = ToolDefinition(
    name="get_forecast",
    description="Gives a city's weather.",
    parameters={
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "The city's name."},
            "days": {"type": "integer", "description": "How far to look ahead."},
        },
        "required": ["city", "days"],
    },
)
SAMPLE_CALL = PastToolCall(id="000000000", name=SAMPLE_TOOL.name, arguments={"city": "Tromso", "days": 3})


@functools.lru_cache(maxsize=32)
def detect_call_format(prompt: str, answered: str) -> CallFormat | None:
    """The format that reads SAMPLE_CALL back, if any does.

    `prompt` is a rendered question with SAMPLE_TOOL and the generation prompt. `answered` is the same question and an
    assistant's message that has SAMPLE_CALL and no text.
    """
    start = len(commonprefix([prompt, answered]))  # noqa: RUF071
    # The two may part within a marker, as <think> and <tool_call> do.
    if (marker := answered.rfind("<", 0, start)) > answered.rfind(">", 0, start):
        start = marker
    answer = answered[start:]
    fitting = [row for row in CALL_FORMATS if _reads_back(row, answer)]
    # The readers are lenient, so several may fit. A grammar needs the one whose layout is the template's.
    call = [(SAMPLE_CALL.name, SAMPLE_CALL.arguments)]
    exact = sorted((row for row in fitting if row.write(call) in answer), key=lambda row: -len(row.write(call)))
    marked = [row for row in fitting if row is HARMONY or any(opener in answer for opener in row.openers)]
    return next(iter(exact or marked or [row for row in fitting if row.is_bare]), None)


def _reads_back(call_format: CallFormat, answer: str) -> bool:
    if call_format is HARMONY and HARMONY.stop_markers[0] not in answer:
        return False
    parser = AnswerParser(call_format, THINK, [SAMPLE_TOOL])
    parts = parser.feed(answer) + parser.finish()
    names = [text for kind, text in parts if kind == "name"]
    arguments = "".join(text for kind, text in parts if kind == "arguments")
    return names == [SAMPLE_CALL.name] and json.loads(arguments) == SAMPLE_CALL.arguments


def hinted_call_format(template: str) -> CallFormat | None:
    """The format of a model whose template does not write calls, if the template gives it away."""
    return next((row for row in CALL_FORMATS if row.hint and row.hint in template), None)


def detect_reasoning_format(template: str) -> ReasoningFormat:
    """Goes by the template's source, since many templates leave the thoughts out of the messages that they write."""
    return next((row for row in REASONING_FORMATS if row.opener in template), THINK)
