"""The events that an answer consists of in any dialect, and how the engine's deltas become them.

They are msgspec structs, which are cheap enough to make for every token.
"""

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.request import Delta, Sample
from hotseat_server.chat.answers.layout import PROMPT_END_TOKENS
from hotseat_server.chat.answers.output import Part
from hotseat_server.chat.answers.parser import AnswerParser
from hotseat_server.generation.prompts import Prompt
from hotseat_server.hosting.loaded_model import LoadedModel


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
    """What one token adds to a choice in a stream. A whole answer is one update for each choice.

    Within an update, a run of text, of reasoning or of one call's pieces is one event.
    """

    prompt_samples: list[Sample]
    """The prompt's tokens with their logprobs. If they were asked for, a choice's first update has them."""
    samples: list[Sample]
    """Generated tokens, with their logprobs if those were asked for. Their text may be held back until later."""
    events: list[Event]
    finish: Finish | None
    reasoning_tokens: int = 0
    """How many of the samples are of a thought, with the tokens that complete its opener and its closer."""

    @property
    def text(self) -> str:
        return "".join([event.text for event in self.events if isinstance(event, TextDelta)])


class EventParser:
    """Reads one choice. A plain completion is all text, and a chat's answer may also hold reasoning and tool calls."""

    def __init__(self, prompt: Prompt, model: LoadedModel, is_guided: bool) -> None:
        self._chat = chat = prompt.chat
        self._parser: AnswerParser | None = None
        self._call: ToolCallDelta | None = None
        self._num_calls = 0
        if chat:
            prompt_end = model.tokenizer.decode(prompt.tokens[-PROMPT_END_TOKENS:])
            self._parser = AnswerParser(
                chat.call_format,
                chat.reasoning_format,
                chat.conversation.callable_tools(),
                prompt_end,
                is_guided=is_guided,
                has_grammar=prompt.params.grammar is not None,
            )

    def feed(self, deltas: Sequence[Delta]) -> ChoiceUpdate:
        """However the deltas are grouped, the updates add up to the same answer."""
        last, parser, reasoning_tokens = deltas[-1], self._parser, 0
        parts: list[Part] = []
        if parser is None:
            parts += [("text", delta.text) for delta in deltas if delta.text]
        else:
            for delta in deltas:
                was_reasoning = parser.is_reasoning
                parts += parser.feed(delta.text)
                reasoning_tokens += delta.sample is not None and (was_reasoning or parser.is_reasoning)
            if last.finish_reason is not None:
                # A stop string, unlike a stop token, ends the answer where the model did not mean to.
                parts += parser.finish(is_cut=last.finish_reason != "stop" or isinstance(last.stop_reason, str))
        events = self._events(parts)
        samples = [delta.sample for delta in deltas if delta.sample is not None]
        return ChoiceUpdate(deltas[0].prompt_samples or [], samples, events, self._finish(last), reasoning_tokens)

    def _events(self, parts: list[Part]) -> list[Event]:
        events: list[Event] = []
        for kind, run in itertools.groupby(parts, itemgetter(0)):
            text = "".join([piece for _, piece in run])
            if kind == "text":
                events.append(TextDelta(text))
            elif kind == "reasoning":
                events.append(ReasoningDelta(text))
            elif kind == "name":
                self._call = self._begin_call(text)
            # A call's first piece comes together with its name.
            elif self._call:
                events.append(replace(self._call, arguments=text))
        return events

    def _begin_call(self, name: str) -> ToolCallDelta | None:
        assert self._chat
        if self._num_calls and not self._chat.conversation.parallel_tool_calls:
            return None
        self._num_calls += 1
        return ToolCallDelta(self._num_calls - 1, self._chat.call_format.new_id(), name, "")

    def _finish(self, last: Delta) -> Finish | None:
        if last.finish_reason != "stop":
            return Finish("length", last.stop_reason) if last.finish_reason == "length" else None
        is_unfinished = self._call and self._parser and self._parser.has_unfinished_call
        return Finish("tool_calls" if self._num_calls and not is_unfinished else "stop", last.stop_reason)
