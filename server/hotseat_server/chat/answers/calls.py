"""Reads tool calls by their format's layout.

A call is given out as soon as its name is known and its arguments begin. Up to there, what turns out to be no call is
given out as text. From there on, slips are mended.
"""

import functools
import re
from collections.abc import Mapping

from hotseat_server.chat.answers.layout import CallFormat, ParameterTags
from hotseat_server.chat.answers.output import Output
from hotseat_server.chat.answers.stream import SHORT_SPACE, Reading, Stream, discard
from hotseat_server.chat.answers.tags import TagReader
from hotseat_server.chat.answers.values import (
    BETWEEN_MEMBERS,
    QUOTES,
    copy_members,
    copy_value,
    mend_object,
    read_key,
    read_string,
)
from hotseat_server.chat.messages import ToolDefinition

_FENCE = "```"
_NAME = re.compile(r"[\w./-]{0,256}")
_QUOTED_NAME = re.compile(r"""[^"'<\n]{0,256}""")
# Between a name and its JSON, formats put an index, an id or a code fence.
_HEADER_TEXT = re.compile(r"[\w\s:`]*")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


class CallReader:
    def __init__(
        self,
        stream: Stream,
        output: Output,
        call_format: CallFormat,
        tools: Mapping[str, ToolDefinition],
        is_exact: bool,
    ) -> None:
        self._is_exact = is_exact
        self._stream, self._output, self._format, self._tools = stream, output, call_format, tools
        self._names_in_json = '"name"' in call_format.before_name
        self._lead = () if self._names_in_json else _pieces(call_format, call_format.before_name)
        self._closers = _closers(call_format)
        self._is_fenced = self._is_listed = False

    def read(self) -> Reading[bool]:
        """Reads the calls that come next, and says whether there were any. An opener is always read."""
        self._is_fenced = self._is_listed = has_called = is_marked = False
        start = self._stream.tell()
        while True:
            is_marked = (yield from self._read_opening()) or is_marked
            if (yield from self._read_call(is_marked)):
                has_called = True
            # SmolLM2 writes an empty list when it needs no tool.
            elif not (is_marked and self._stream.since(start).endswith("[") and (yield from self._stream.accept("]"))):
                self._output.text(self._stream.since(start))
                return has_called
            start, closer = yield from self._read_closers()
            is_marked = is_marked and closer in (",", ";")

    def read_arguments(self, name: str) -> Reading[bool]:
        """Gives out a call whose JSON comes next, if it does."""
        if (yield from self._stream.peek()) == "{":
            self._output.name(name)
            yield from copy_value(self._stream, self._output.arguments)
            return True
        return self._give(name, (yield from self._whole_arguments()))

    def _read_opening(self) -> Reading[bool]:
        """Says whether a marker has announced a call. Without one, only a declared tool's call is taken for one."""
        stream = self._stream
        yield from self._read_fence()
        inner_openers = [piece for piece in self._lead[:1] if piece.startswith("<")]
        if opener := (yield from stream.accept(*self._format.openers, *inner_openers)):
            for piece in self._lead:
                yield from stream.span()
                yield from stream.accept(piece)
            yield from self._read_fence()
        if not (yield from stream.sees(self._format.openers)) and (yield from stream.accept("[")):
            self._is_listed = True
            yield from stream.span()
        return bool(opener)

    def _read_fence(self) -> Reading[None]:
        yield from self._stream.span()
        if (yield from self._stream.accept(_FENCE)):
            self._is_fenced = True
            self._stream.skip((yield from self._stream.look(_NAME))[0])
            yield from self._stream.span()

    def _read_closers(self) -> Reading[tuple[int, str]]:
        """Reads what may end a call. Returns where the last such piece ends, and the piece."""
        stream, last = self._stream, ""
        while True:
            end = stream.tell()
            yield from stream.span()
            closers = (*self._closers, _FENCE) if self._is_fenced else self._closers
            closer = yield from stream.accept(*closers)
            if not closer and stream.has_ended:
                rest = yield from stream.peek(max(map(len, closers)))
                closer = rest if any(each.startswith(rest) for each in closers) else ""
                stream.skip(closer)
            if not closer:
                return end, last
            last, self._is_fenced = closer, self._is_fenced and closer != _FENCE

    def _read_call(self, is_marked: bool) -> Reading[bool]:
        stream, syntax = self._stream, self._format.arguments
        if (yield from stream.accept("{")):
            return (yield from self._read_object(is_marked))
        if not (is_marked or (syntax == "python" and self._is_listed)):
            return False
        odd_names = sorted((name for name in self._tools if name and not _NAME.fullmatch(name)), key=len, reverse=True)
        name = (yield from stream.sees(odd_names)) or (yield from stream.look(_NAME))[0]
        # A word that a space sets apart from the marker is prose about the marker.
        follows_marker = is_marked and stream.since(stream.tell() - 1) != " "
        if not name or (name not in self._tools and (self._names_in_json or not follows_marker)):
            return False
        stream.skip(name)
        if isinstance(syntax, ParameterTags):
            return (yield from self._read_tagged(name, syntax))
        return (yield from self._read_python(name) if syntax == "python" else self._read_json(name))

    def _read_json(self, name: str) -> Reading[bool]:
        stream, has_marker = self._stream, False
        markers = [each for each in self._format.markers if each not in (*self._format.openers, *self._closers)]
        yield from stream.span(_HEADER_TEXT)
        while (yield from stream.accept(*markers)):
            has_marker = True
            yield from stream.span(_HEADER_TEXT)
        if (yield from stream.sees(self._closers)).startswith("<") or (has_marker and not (yield from stream.peek())):
            return self._give(name, "{}")
        return (yield from self.read_arguments(name))

    def _read_tagged(self, name: str, tags: ParameterTags) -> Reading[bool]:
        stream = self._stream
        yield from stream.accept(*self._format.before_arguments.split())
        yield from stream.span()
        if not (yield from stream.sees((tags.before_key, *self._format.after_arguments.split()))):
            return (yield from self.read_arguments(name))
        self._output.name(name)
        schema = self._tools[name].parameters if name in self._tools else {}
        yield from TagReader(stream, self._format, tags, schema, self._is_exact).copy(self._output.arguments)
        return True

    def _read_python(self, name: str) -> Reading[bool]:
        stream = self._stream
        if not (yield from stream.accept("(")):
            return False
        yield from stream.span()
        key, _ = yield from stream.look(_NAME)
        # Arguments without names could not be given as an object.
        if (yield from stream.look(SHORT_SPACE, len(key)))[1] != ("=" if key else ")"):
            return False
        self._output.name(name)
        yield from copy_members(stream, self._output.arguments, ")", is_object=True)
        return True

    def _read_object(self, is_marked: bool) -> Reading[bool]:
        """Reads a call whose name is in its JSON, before or after the arguments."""
        stream, name, arguments = self._stream, "", None
        while (key := (yield from self._read_key())) is not None:
            if key == "function" and (yield from stream.accept("{")):
                continue
            if key in ("name", "function"):
                name = yield from self._read_name()
                if not name or not (is_marked or name in self._tools):
                    return False
            elif key in _ARGUMENT_KEYS and name:
                if not (yield from self.read_arguments(name)):
                    return False
                break
            elif key in _ARGUMENT_KEYS:
                if (arguments := (yield from self._whole_arguments())) is None:
                    return False
            elif is_marked or key in ("type", "id"):
                yield from copy_value(stream, discard)
            else:
                return False
            if name and arguments:
                if not self._give(name, arguments):
                    return False
                break
        else:
            return bool(name) and is_marked and (yield from stream.peek()) == "}" and self._give(name, "{}")
        # Mistral puts an id after the arguments.
        while (yield from stream.look(SHORT_SPACE))[1] == "," and (yield from self._read_key()) is not None:
            yield from copy_value(stream, discard)
        return True

    def _read_key(self) -> Reading[str | None]:
        stream = self._stream
        yield from stream.span(BETWEEN_MEMBERS)
        key = yield from read_key(stream)
        yield from stream.span()
        if key is None or not (yield from stream.accept(":")):
            return None
        yield from stream.span()
        return key

    def _read_name(self) -> Reading[str]:
        if not (quote := (yield from self._stream.accept('"', "'"))):
            return ""
        name, following = yield from self._stream.look(_QUOTED_NAME)
        if following != quote:
            return ""
        self._stream.skip(name + quote)
        return name

    def _whole_arguments(self) -> Reading[str | None]:
        """Arguments that cannot be given out as they come, such as those that are quoted as in OpenAI's API."""
        pieces: list[str] = []
        if (yield from self._stream.peek()) == "{":
            yield from copy_value(self._stream, pieces.append)
            return "".join(pieces)
        if quote := (yield from self._stream.accept(*QUOTES)):
            yield from read_string(self._stream, quote, pieces.append)
            return mend_object("".join(pieces))
        return "{}" if (yield from self._stream.accept("null", "None", "[]")) else None

    def _give(self, name: str, arguments: str | None) -> bool:
        if arguments is None or self._output.is_cut:
            return False
        self._output.name(name)
        self._output.arguments(arguments)
        return True


@functools.cache
def _pieces(call_format: CallFormat, layout: str) -> tuple[str, ...]:
    """Splits at white space and around markers, since a model may add the one and leave out any of the other."""
    for marker in call_format.markers:
        layout = layout.replace(marker, f" {marker} ")
    return tuple(layout.split())


@functools.cache
def _closers(call_format: CallFormat) -> tuple[str, ...]:
    written = _pieces(call_format, f"{call_format.after_arguments} {call_format.end}")
    end_tags = [marker for marker in call_format.markers if marker.startswith("</") or marker.endswith("_end|>")]
    return tuple(dict.fromkeys((*written, *end_tags, *call_format.stop_markers, "}", "]", ",", ";")))
