"""Cuts a file into the text of each request, and holds no more than one of them at a time.

The file is JSON Lines, or else a run of JSON values that may span lines: one array, or objects as `jq .` prints them.
"""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hotseat_server.batch.errors import BatchError
from hotseat_server.http.body import MAX_BODY_BYTES

# This leaves room for the largest body, even if it is written with escapes.
MAX_CHARACTERS = 4 * MAX_BODY_BYTES

_START_CHARACTERS = 1 << 16
# Joining files leaves byte-order marks between lines, and DOS tools end a file with Ctrl-Z.
_SPACE = " \t\n\ufeff\x1a"
# A file that starts with `[` is an array, unless it starts like a log line (`[INFO] ...`) or its first line is complete
# and an object follows. Those two are JSON Lines with a bad first line.
_ARRAY = re.compile(r"\s*\[(?!\w[^\n\]{\"]*\][^\n]*\n)(?![^\n]*[^\s,:\[{][ \t]*\n\s*\{)")
_INDENTED = re.compile(r'\s*\{[ \t]*\n\s*"')
_VALUE = re.compile(f"[^{_SPACE},]")
_TOKEN = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"|["\[\]{},]')

# No text decodes to a lone surrogate, so a surrogate can mark bad bytes, and only their request fails.
_MARK = "hotseat.mark"
codecs.register_error(_MARK, lambda error: ("\udcff", error.end))


@dataclass(frozen=True)
class Piece:
    text: str
    line: int
    """The line on which the text starts, counting from 1."""
    item: int | None = None
    """The request's number if the file is an array, whose items may all be on one line."""


def split(chunks: Iterable[bytes]) -> Iterator[Piece]:
    """Raises BatchError if requests cannot be told apart. The encoding is detected from the first chunk's 4 bytes."""
    text = _Text(_decode(iter(chunks)))
    while len(text.held) < _START_CHARACTERS and text.read_more():
        pass
    if opening := _ARRAY.match(text.held):
        text.take(opening.end())
        return _values(text, is_array=True)
    return _values(text, is_array=False) if _INDENTED.match(text.held) else _lines(text)


def _decode(chunks: Iterator[bytes]) -> Iterator[str]:
    first = next(chunks, b"")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(json.detect_encoding(first))(_MARK), True)
    yield from map(decoder.decode, itertools.chain([first], chunks))
    yield decoder.decode(b"", final=True)


class _Text:
    """A window on the file. The text not yet taken is `held[at:]`, and starts on line number `line`."""

    def __init__(self, parts: Iterator[str]) -> None:
        self.held, self.at, self.line = "", 0, 1
        self._parts = parts

    @property
    def is_full(self) -> bool:
        return len(self.held) - self.at > MAX_CHARACTERS

    def take(self, end: int) -> str:
        taken, self.at = self.held[self.at : end], end
        self.line += taken.count("\n")
        return taken

    def read_more(self) -> bool:
        """Doubles the window, so that a long request is not searched many times. Returns False at the file's end."""
        parts, added = [self.held[self.at :]], 0
        while added <= len(parts[0]) and (part := next(self._parts, None)) is not None:
            parts.append(part)
            added += len(part)
        self.held, self.at = "".join(parts), 0
        return added > 0


def _lines(text: _Text) -> Iterator[Piece]:
    while text.at < len(text.held) or text.read_more():
        line, start = text.line, ""
        while (end := text.held.find("\n", text.at)) < 0:
            if text.is_full:
                # Only the line's start is kept, which is enough to show that the line is too long.
                passed = text.take(len(text.held))
                start = start or passed
            if not text.read_more():
                break
        rest = text.take(len(text.held) if end < 0 else end + 1)
        if content := start or rest.strip(_SPACE):
            yield Piece(content, line)


def _values(text: _Text, is_array: bool) -> Iterator[Piece]:
    for number in itertools.count(1):
        if not _skip_to_value(text):
            if is_array:
                raise BatchError(f"its array is not closed by line {text.line}. Was the file cut short?")
            return
        if is_array and text.held[text.at] == "]":
            text.take(text.at + 1)
            if _skip_to_value(text):
                raise BatchError(f"its array has ended, and there is more on line {text.line}.")
            return
        line = text.line
        while (end := _end_of_value(text.held, text.at)) is None:
            if text.is_full or not text.read_more():
                raise BatchError(f"the request that starts on line {line} never ends. Check its quotes and brackets.")
        yield Piece(text.take(end).strip(_SPACE), line, number if is_array else None)


def _skip_to_value(text: _Text) -> bool:
    while not (found := _VALUE.search(text.held, text.at)):
        text.take(len(text.held))
        if not text.read_more():
            return False
    text.take(found.start())
    return True


def _end_of_value(held: str, start: int) -> int | None:
    """Looks only at strings and brackets, so that any other syntax error spoils just the value that has it."""
    depth = 0
    for token in _TOKEN.finditer(held, start):
        mark = token[0]
        if mark == '"':
            return None
        if depth == 0 and mark in ("{", ",", "]", "}") and token.start() > start:
            return token.start()
        if mark in ("[", "{"):
            depth += 1
        elif mark in ("]", "}"):
            depth -= 1
            if depth <= 0:
                return token.end()
    return None
