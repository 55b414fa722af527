"""Rewrites JSON, and what comes near it, as valid JSON while it streams.

One reader serves JSON with a model's slips, Python's literals and Gemma's notation. What it has written is never taken
back, so it mends by adding: a comma is written only when a member follows, and what is left open is closed.
"""

import json
import re

from hotseat_server.chat.answers.layout import GEMMA_QUOTE
from hotseat_server.chat.answers.stream import SHORT_SPACE, Reading, Sink, Stream

QUOTES = ('"""', "'''", '"', "'", GEMMA_QUOTE)
BETWEEN_MEMBERS = re.compile(r"[\s,]*")

# Decoders recurse, and so refuse what is nested much deeper than this.
_MAX_DEPTH = 128
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
# A key may have brackets, as filter[name] has, but does not begin with one.
_BARE_KEY = re.compile(r"""(?:(?![\[\]()])[^:=,{}<"'`\n]{0,256})?""")
_BARE_VALUE = re.compile(r"""[^,{}\[\])<"`\n]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", **{char: char for char in "\"'/\\"}}
_HEX_DIGITS = {"u": 4, "x": 2, "U": 8}
_HEX = re.compile("[0-9a-fA-F]+")
_LOW_SURROGATE = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def scalar(word: str) -> str | None:
    """The JSON of a number or a constant."""
    return word if _NUMBER.fullmatch(word) else _CONSTANTS.get(word)


def mend_object(text: str) -> str | None:
    """Valid JSON for a whole text that begins an object. A blank text is an empty object."""
    if not (text := text.strip() or "{}").startswith("{"):
        return None
    pieces: list[str] = []
    stream = Stream(lambda stream: copy_value(stream, pieces.append))
    stream.feed(text)
    stream.end()
    return "".join(pieces)


def copy_value(stream: Stream, write: Sink) -> Reading[None]:
    if opener := (yield from stream.accept(*_CLOSERS)):
        yield from copy_members(stream, write, _CLOSERS[opener], is_object=opener == "{")
    else:
        yield from _copy_scalar(stream, write)


def copy_members(stream: Stream, write: Sink, closer: str, *, is_object: bool) -> Reading[None]:
    """Copies an object or an array whose opener has been read."""
    write("{" if is_object else "[")
    stack, comma = [(closer, is_object)], ""
    while stack:
        closer, is_object = stack[-1]
        yield from stream.span(BETWEEN_MEMBERS)
        if (yield from stream.accept(closer)) or not (yield from _begin_member(stream, write, comma, is_object)):
            write("}" if is_object else "]")
            stack.pop()
            comma = ", "
        elif len(stack) < _MAX_DEPTH and (opener := (yield from stream.accept(*_CLOSERS))):
            write("{" if opener == "{" else "[")
            stack.append((_CLOSERS[opener], opener == "{"))
            comma = ""
        else:
            start = stream.tell()
            yield from _copy_scalar(stream, write)
            comma = ", "
            if stream.tell() == start:
                # Only an opener that is too deep can be in the way.
                yield from stream.accept(*_CLOSERS)


def read_key(stream: Stream) -> Reading[str | None]:
    """A key, quoted or bare. With None, nothing has been read."""
    if quote := (yield from stream.accept(*QUOTES)):
        pieces: list[str] = []
        yield from _read_to_quote(stream, quote, pieces.append)
        return "".join(pieces)
    key, following = yield from stream.look(_BARE_KEY)
    if not key or following not in (":", "="):
        return None
    stream.skip(key)
    return key.strip()


def read_string(stream: Stream, quote: str, sink: Sink) -> Reading[None]:
    """Decodes a value whose opening quote has been read. A quote that no value could end with is a part of it."""
    while (yield from _read_to_quote(stream, quote, sink)) and len(quote) == 1:
        space, following = yield from stream.look(SHORT_SPACE)
        if following in ",}])<`" or following.isspace() or "\n" in space or (space and following == quote):
            return
        sink(quote)


def _begin_member(stream: Stream, write: Sink, comma: str, is_object: bool) -> Reading[bool]:
    """Writes what leads up to a value. Returns False if what follows cannot be a member, such as a marker."""
    if not is_object:
        if (yield from stream.peek()) in "}])<`" and not (yield from stream.sees(QUOTES)):
            return False
        write(comma)
        return True
    if (key := (yield from read_key(stream))) is None:
        return False
    write(f"{comma}{quoted(key)}: ")
    yield from stream.span()
    yield from stream.accept(":", "=")
    yield from stream.span()
    return True


def _copy_scalar(stream: Stream, write: Sink) -> Reading[None]:
    if quote := (yield from stream.accept(*QUOTES)):
        write('"')
        yield from read_string(stream, quote, lambda text: write(quoted(text)[1:-1]))
        write('"')
    else:
        word = (yield from stream.span(_BARE_VALUE)).strip()
        write(scalar(word or "null") or quoted(word))


def _read_to_quote(stream: Stream, quote: str, sink: Sink) -> Reading[bool]:
    """Returns False if the text ends first."""
    while marker := (yield from stream.until((quote,) if quote == GEMMA_QUOTE else (quote, "\\"), sink)):
        stream.skip(marker)
        if marker == quote:
            return True
        sink((yield from _read_escape(stream)))
    return False


def _read_escape(stream: Stream) -> Reading[str]:
    """A backslash that begins no escape stands for itself, as it does in a regular expression or a Windows path."""
    letter = yield from stream.peek()
    if letter in _ESCAPES:
        stream.skip(letter)
        return _ESCAPES[letter]
    if (count := _HEX_DIGITS.get(letter)) is None:
        return "\\"
    digits = (yield from stream.peek(1 + count))[1:]
    if len(digits) < count or not _HEX.fullmatch(digits):
        return "\\"
    stream.skip(letter + digits)
    code = int(digits, 16)
    if 0xD800 <= code < 0xDC00 and _LOW_SURROGATE.fullmatch(low := (yield from stream.peek(6))):
        stream.skip(low)
        return chr(0x10000 + (code - 0xD800 << 10) + int(low[2:], 16) - 0xDC00)
    # Half of a surrogate pair could not be encoded.
    return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)
