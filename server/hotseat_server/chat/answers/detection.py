"""Finds a model's formats from what its chat template writes."""

from hotseat_server.chat.answers.formats import CALL_FORMATS, REASONING_FORMATS, THINK
from hotseat_server.chat.answers.layout import CallFormat, ReasoningFormat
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


def detect_call_format(prompt: str, answered: str) -> CallFormat | None:
    """The format that reads SAMPLE_CALL back, if any does.

    `prompt` is a rendered question with SAMPLE_TOOL and the generation prompt. `answered` is the same question and an
    assistant's message that has SAMPLE_CALL and no text.
    """
    call = [(SAMPLE_CALL.name, SAMPLE_CALL.arguments)]
    return next((row for row in CALL_FORMATS if row.write(call) in answered and row.write(call) not in prompt), None)


def hinted_call_format(template: str) -> CallFormat | None:
    """The format of a model whose template does not write calls, if the template gives it away."""
    return next((row for row in CALL_FORMATS if row.hint and row.hint in template), None)


def detect_reasoning_format(template: str) -> ReasoningFormat:
    """Goes by the template's source, since many templates leave the thoughts out of the messages that they write."""
    return next((row for row in REASONING_FORMATS if row.opener in template), THINK)
