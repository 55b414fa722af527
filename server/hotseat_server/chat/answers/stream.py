"""Lets a parser be written as if it had the whole text, and yet run as the text arrives.

A reader is a generator, which yields when it needs more text. Each step waits until more text could not change its
result, so how the text is cut makes no difference. No step looks far ahead or goes back, so the cost is linear.
"""

import functools
import io
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
SHORT_SPACE = re.compile(r"\s{0,64}")


class Stream:
    def __init__(self, read: Callable[["Stream"], Reading[None]]) -> None:
        self.has_ended = False
        self._history = io.StringIO(newline="")
        # The buffer begins at `_offset` of the history, and has been read up to `_position`.
        self._buffer, self._offset, self._position = "", 0, 0
        self._reading = read(self)

    def feed(self, text: str) -> None:
        self._history.write(text)
        self._offset += self._position
        self._buffer, self._position = self._buffer[self._position :] + text, 0
        next(self._reading, None)

    def end(self) -> None:
        self.has_ended = True
        next(self._reading, None)

    def tell(self) -> int:
        return self._offset + self._position

    def since(self, start: int) -> str:
        """What has been read since `tell` gave `start`."""
        self._history.seek(start)
        text = self._history.read(self.tell() - start)
        self._history.seek(0, io.SEEK_END)
        return text

    def skip(self, text: str) -> None:
        """Passes over text that `peek`, `look`, `sees` or `until` has returned."""
        self._position += len(text)

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, which are fewer only at the end."""
        while len(self._buffer) - self._position < count and not self.has_ended:
            yield
        return self._buffer[self._position : self._position + count]

    def look(self, run: re.Pattern[str], ahead: int = 0) -> Reading[tuple[str, str]]:
        """A run of characters, and the one after it. The pattern must bound the run's length, and allow none."""
        while True:
            match = run.match(self._buffer, self._position + ahead)
            assert match
            if match.end() < len(self._buffer) or self.has_ended:
                return match[0], self._buffer[match.end() : match.end() + 1]
            yield

    def sees(self, literals: Iterable[str], ahead: int = 0) -> Reading[str]:
        """The first of the literals that comes next, or ""."""
        for literal in literals:
            while not self._buffer.startswith(literal, start := self._position + ahead):
                if self.has_ended or not literal.startswith(self._buffer[start : start + len(literal)]):
                    break
                yield
            else:
                return literal
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        found = yield from self.sees(literals)
        self.skip(found)
        return found

    def span(self, run: re.Pattern[str] = _SPACE) -> Reading[str]:
        """Reads a run of characters of any length, by default of white space."""
        pieces = []
        while True:
            match = run.match(self._buffer, self._position)
            assert match
            pieces.append(match[0])
            self._position = match.end()
            if self._position < len(self._buffer) or self.has_ended:
                return "".join(pieces)
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Gives the sink all text before the next marker. Returns that marker, still unread, or "" at the end."""
        plain = _without_initials(markers)
        while True:
            match = plain.match(self._buffer, self._position)
            assert match
            if match[0]:
                self._position = match.end()
                sink(match[0])
            if self._position < len(self._buffer):
                if marker := (yield from self.sees(markers)):
                    return marker
                self._position += 1
                sink(self._buffer[self._position - 1])
            elif self.has_ended:
                return ""
            else:
                yield


def discard(text: str) -> None:
    """The sink for text that nobody needs."""


@functools.cache
def _without_initials(markers: tuple[str, ...]) -> re.Pattern[str]:
    initials = re.escape("".join(marker[0] for marker in markers))
    return re.compile(f"[^{initials}]*" if initials else "(?s).*")
