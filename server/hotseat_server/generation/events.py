"""The events that an answer consists of in any dialect, and how the engine's deltas become them.

They are msgspec structs, which are cheap enough to make for every token.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from hotseat_engine.api.request import Delta, Sample
from hotseat_server.chat.formats import FORCED_CALL_FORMAT, TOOL_CALL_FORMATS
from hotseat_server.chat.reasoning import ReasoningParser
from hotseat_server.chat.tool_calls import ToolCallParser
from hotseat_server.generation.prompts import Prompt
from hotseat_server.hosting.loaded_model import LoadedModel

# This many of the prompt's last tokens show whether the template has opened the reasoning.
_PROMPT_END_TOKENS = 16


class TextDelta(Struct):
    text: str


class ReasoningDelta(Struct):
    text: str


class ToolCallDelta(Struct):
    """A part of the choice's call number `index`. Each part has the id and the name, and calls do not interleave."""

    index: int
    id: str
    name: str
    arguments: str
    """The next piece of a JSON object, which is whole at the call's end unless the answer is cut short."""


class Finish(Struct):
    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    """The stop string or the stop token that ended the choice."""


Event = TextDelta | ReasoningDelta | ToolCallDelta


class ChoiceUpdate(Struct):
    """What one token adds to a choice in a stream. A whole answer is one update for each choice."""

    prompt_samples: list[Sample]
    """The prompt's tokens with their logprobs. If they were asked for, a choice's first update has them."""
    samples: list[Sample]
    """Generated tokens, with their logprobs if those were asked for. Their text may be held back until later."""
    events: list[Event]
    finish: Finish | None

    @property
    def text(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, TextDelta)])


class EventParser:
    """Reads one choice. A plain completion is all text, and a chat's answer may also hold reasoning and tool calls."""

    def __init__(self, prompt: Prompt, model: LoadedModel) -> None:
        self._chat = chat = prompt.chat
        self._reasoning: ReasoningParser | None = None
        self._calls: ToolCallParser | None = None
        self._num_calls = 0
        # A grammar applies from the first token, and so leaves no room for reasoning.
        if chat and model.settings.reasoning_parser != "none" and prompt.params.grammar is None:
            self._reasoning = ReasoningParser(model.tokenizer.decode(prompt.tokens[-_PROMPT_END_TOKENS:]))
        if chat and (call_format := chat.answer_format()):
            read_as = TOOL_CALL_FORMATS.get(call_format.name, TOOL_CALL_FORMATS["hermes"])
            read_as = FORCED_CALL_FORMAT if chat.conversation.forced_tools() else read_as
            self._calls = ToolCallParser(read_as, {tool.name for tool in chat.conversation.tools})

    def feed(self, deltas: Sequence[Delta]) -> ChoiceUpdate:
        """However the deltas are grouped, the updates add up to the same answer."""
        last, finish = deltas[-1], None
        events = self._parse_text("".join([delta.text for delta in deltas]), last.finish_reason is not None)
        if last.finish_reason == "stop":
            finish = Finish("tool_calls" if self._num_calls else "stop", last.stop_reason)
        elif last.finish_reason == "length":
            finish = Finish("length", last.stop_reason)
        samples = [delta.sample for delta in deltas if delta.sample is not None]
        return ChoiceUpdate(deltas[0].prompt_samples or [], samples, events, finish)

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
                call_id = self._chat.call_format.new_id()
                events.append(ToolCallDelta(self._num_calls, call_id, part.name, part.arguments))
                self._num_calls += 1
        return events
