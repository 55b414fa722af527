"""What a choice of an answer consists of, in any dialect.

Events come in lists. In a stream, a list holds what one token added, and a whole answer is one list for each choice.
They are msgspec structs, which are cheap enough to make for every token.
"""

from typing import Literal

from msgspec import Struct

from hotseat_engine.api.request import Sample


class PromptScores(Struct):
    """The prompt's tokens with their logprobs. If they were asked for, this is a choice's first event."""

    samples: list[Sample]


class SampledTokens(Struct):
    """Generated tokens, with their logprobs if those were asked for. Their text may be held back until later."""

    samples: list[Sample]


class TextDelta(Struct):
    text: str


class ReasoningDelta(Struct):
    text: str


class ToolCallDelta(Struct):
    """A part of the choice's call number `index`. Today's parsers give each call as one part."""

    index: int
    id: str
    name: str
    arguments: str
    """JSON text."""


class Finish(Struct):
    """A choice's last event. The request's token counts are in `RunningGeneration.usage`."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    """The stop string or the stop token that ended the choice."""


Event = PromptScores | SampledTokens | TextDelta | ReasoningDelta | ToolCallDelta | Finish
