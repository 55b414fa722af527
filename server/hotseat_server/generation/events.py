"""The events that an answer consists of in any dialect, and how the engine's deltas become them.

Events come in lists. In a stream, a list holds what one token added, and a whole answer is one list for each choice.
They are msgspec structs, which are cheap enough to make for every token.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from hotseat_engine.api.request import Delta, Sample
from hotseat_server.chat.formats import REASONING_FORMATS
from hotseat_server.chat.reasoning import ReasoningParser
from hotseat_server.chat.tool_calls import ToolCallParser
from hotseat_server.generation.prompts import Prompt
from hotseat_server.hosting.loaded_model import LoadedModel

# This many of the prompt's last tokens show whether the template has opened the reasoning.
_PROMPT_END_TOKENS = 16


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


class EventParser:
    """Reads one choice. A plain completion is all text, and a chat's answer may also hold reasoning and tool calls."""

    def __init__(self, prompt: Prompt, model: LoadedModel) -> None:
        self._chat = chat = prompt.chat
        self._reasoning: ReasoningParser | None = None
        self._calls: ToolCallParser | None = None
        self._num_calls = 0
        reasoning_format = REASONING_FORMATS.get(model.settings.reasoning_parser)
        # A grammar applies from the first token, and so leaves no room for reasoning.
        if chat and reasoning_format and prompt.params.grammar is None:
            prompt_end = model.tokenizer.decode(prompt.tokens[-_PROMPT_END_TOKENS:])
            self._reasoning = ReasoningParser(reasoning_format, prompt_end)
        if chat and (call_format := chat.answer_format()):
            self._calls = ToolCallParser(call_format, {tool.name for tool in chat.conversation.tools})

    def feed(self, deltas: Sequence[Delta]) -> list[Event]:
        """The events of the next deltas. However the deltas are grouped, the events add up to the same answer."""
        last, scores = deltas[-1], deltas[0].prompt_samples
        events: list[Event] = [PromptScores(scores)] if scores else []
        if samples := [delta.sample for delta in deltas if delta.sample is not None]:
            events.append(SampledTokens(samples))
        events += self._parse_text("".join([delta.text for delta in deltas]), last.finish_reason is not None)
        if last.finish_reason == "stop":
            events.append(Finish("tool_calls" if self._num_calls else "stop", last.stop_reason))
        elif last.finish_reason == "length":
            events.append(Finish("length", last.stop_reason))
        return events

    def _parse_text(self, text: str, is_last: bool) -> list[Event]:
        reasoning = ""
        if self._reasoning is not None:
            reasoning, text = self._reasoning.feed(text)
            if is_last:
                held_reasoning, held_text = self._reasoning.finish()
                reasoning, text = reasoning + held_reasoning, text + held_text
        events: list[Event] = [ReasoningDelta(reasoning)] if reasoning else []
        parts = [text] if self._calls is None else [*self._calls.feed(text), self._calls.finish() if is_last else ""]
        for part in parts:
            if isinstance(part, str):
                if part:
                    events.append(TextDelta(part))
            elif self._chat and (self._chat.conversation.parallel_tool_calls or not self._num_calls):
                call_id = self._chat.template_format.new_id()
                events.append(ToolCallDelta(self._num_calls, call_id, part.name, part.arguments))
                self._num_calls += 1
        return events
