"""Splits one answer into its reasoning, its text and its calls."""

import functools
from collections.abc import Callable, Sequence

from hotseat_server.chat.answers.calls import CallReader
from hotseat_server.chat.answers.formats import HARMONY, HARMONY_ANALYSIS
from hotseat_server.chat.answers.harmony import read_body, read_header
from hotseat_server.chat.answers.layout import CallFormat, ReasoningFormat
from hotseat_server.chat.answers.output import Output, Part
from hotseat_server.chat.answers.stream import Reading, Sink, Stream
from hotseat_server.chat.messages import ToolDefinition

# Harmony announces calls in its headers, so within a message only a bare call is left to find.
_UNMARKED = CallFormat(name="unmarked", openers=())


class AnswerParser:
    """How the text is cut up makes no difference to what the parts add up to."""

    def __init__(
        self,
        call_format: CallFormat,
        reasoning_format: ReasoningFormat | None,
        tools: Sequence[ToolDefinition],
        prompt_end: str = "",
        *,
        is_guided: bool = False,
        has_grammar: bool = False,
    ) -> None:
        """With no tools, no calls are looked for. `prompt_end` tells whether the template has opened a thought.

        An answer that `is_guided` is either calls or structured output, which is left whole whatever it looks like.
        One that `has_grammar` makes no slips, so what looks like one is the text of a value.
        """
        self._is_guided, self._has_grammar = is_guided, has_grammar
        self._format = _UNMARKED if call_format is HARMONY else call_format
        self._thought, self._tools = reasoning_format, {tool.name: tool for tool in tools}
        self._openers = self._format.openers if tools else ()
        self._is_thought_open = bool(reasoning_format and reasoning_format.state_after(prompt_end) == "open")
        self.is_reasoning = self._is_thought_open
        """Whether the text so far ends within a thought."""
        self._output = Output(expects_calls=bool(tools))
        is_harmony = call_format is HARMONY or reasoning_format is HARMONY_ANALYSIS
        self._stream = Stream(self._read_messages if is_harmony else self._read_answer)

    @property
    def has_unfinished_call(self) -> bool:
        return self._output.has_unfinished_call

    def feed(self, text: str) -> list[Part]:
        """The parts that are now certain."""
        self._stream.feed(text)
        return self._take()

    def finish(self, *, is_cut: bool = False) -> list[Part]:
        """The parts that were held back. `is_cut` says that the model had not finished."""
        self._output.is_cut = is_cut
        self._stream.end()
        self._output.end()
        return self._take()

    def _take(self) -> list[Part]:
        parts, self._output.parts = self._output.parts, []
        return parts

    def _call_reader(self, stream: Stream, output: Output) -> CallReader:
        return CallReader(stream, output, self._format, self._tools, self._has_grammar)

    def _read_answer(self, stream: Stream) -> Reading[None]:
        if self._thought:
            space = yield from stream.span()
            if (yield from stream.accept(self._thought.opener)) or self._is_thought_open:
                read = functools.partial(stream.until, (self._thought.closer,))
                stream.skip((yield from self._read_thought(stream, read)))
                yield from stream.span()
            else:
                self._output.text(space)
        yield from self._read_leading_calls(stream)
        while (yield from stream.until(() if self._is_guided else self._openers, self._output.text)):
            yield from self._call_reader(stream, self._output).read()

    def _read_messages(self, stream: Stream) -> Reading[None]:
        read = functools.partial(read_body, stream)
        read_analysis = functools.partial(stream.until, (HARMONY_ANALYSIS.closer,)) if self._has_grammar else read
        if self._is_thought_open:
            yield from self._read_thought(stream, read_analysis)
        calls, has_thought, has_text = self._call_reader(stream, self._output), False, False
        while (yield from stream.peek()):
            header = yield from read_header(stream)
            name = header.recipient.removeprefix("functions.")
            if self._tools and name and (name != header.recipient or name in self._tools):
                start = stream.tell()
                yield from stream.span()
                if (yield from calls.read_arguments(name)):
                    yield from read(self._output.text)
                    continue
                self._output.text(stream.since(start))
            if not (yield from stream.peek()):
                self._output.text("" if self._output.is_cut else header.stray_text)
            elif header.is_analysis and self._thought:
                self._output.reasoning("\n\n" * has_thought)
                yield from self._read_thought(stream, read_analysis)
                has_thought = True
            else:
                self._output.text("\n\n" * has_text)
                yield from self._read_leading_calls(stream)
                is_structured = self._is_guided and not header.is_analysis
                yield from stream.until((), self._output.text) if is_structured else read(self._output.text)
                has_text = True

    def _read_leading_calls(self, stream: Stream) -> Reading[None]:
        if self._tools and (not self._is_guided or self._format.is_bare or (yield from stream.sees(self._openers))):
            yield from self._call_reader(stream, self._output).read()

    def _read_thought(self, stream: Stream, read: Callable[[Sink], Reading[str]]) -> Reading[str]:
        """`read` reads up to the thought's closer. This returns the closer, still unread."""
        self.is_reasoning = True
        yield from stream.span()
        # The thought is a stream of its own, so that a call that is drafted in it cannot hide its closer.
        thought = Stream(self._read_drafts)
        closer = yield from read(thought.feed if self._openers else self._output.reasoning)
        self.is_reasoning = not closer
        thought.end()
        self._output.end_thought()
        return closer

    def _read_drafts(self, thought: Stream) -> Reading[None]:
        """Calls in a thought are only drafts, unless the model ends its answer with them and forgets the closer."""
        while (yield from thought.until(self._openers, self._output.reasoning)):
            start, drafts = thought.tell(), Output(expects_calls=True)
            has_called = yield from self._call_reader(thought, drafts).read()
            if has_called and not (yield from thought.peek()) and self.is_reasoning and not self._output.is_cut:
                self._output.parts += drafts.parts
            else:
                self._output.reasoning(thought.since(start))
