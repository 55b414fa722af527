"""Builds a grammar in llguidance's Lark, for a vocabulary in which a marker is either a special token or plain text.

The lexer is greedy and never goes back, so all the plain text between two special tokens is made one terminal.
"""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from hotseat_engine.grammars import Kind

GuideKind = Kind | Literal["calls"]


class Terminal(str):
    """A Lark expression of regexes and literals. A plain `str` beside it is a format's text, which may have markers."""

    __slots__ = ()


ANY_TEXT = Terminal("/(?s:.*)/")


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that llguidance counts as special. No regex or literal matches one of them."""

    markers: Mapping[str, int]
    """Those that the model's formats use, by their text."""
    others: str = ""
    """Those that free text may have, as ranges of ids such as 3-7,9."""


def literal(text: str) -> Terminal:
    return Terminal(json.dumps(text))


def either(choices: Iterable[str]) -> str:
    return "(" + " | ".join(choices) + ")"


class Rules:
    """Its methods return expressions for the bodies of rules."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        markers = sorted(vocabulary.markers, key=len, reverse=True)
        self._marker = re.compile("(" + ("|".join(map(re.escape, markers)) or "(?!)") + ")")
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join(["%llguidance {}", f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """A name to `define` later, for a rule that may refer to itself."""
        return f"rule_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or literal('')}")

    def rule(self, body: str) -> str:
        return self._add("rule_{}", body)

    def lazy(self, *parts: str) -> str:
        """Matches as little as it can, and then wins over any greedy terminal that would go on."""
        return self._add("rule_{}[lazy]", self._terminal(parts))

    def is_token(self, marker: str) -> bool:
        return marker in self._vocabulary.markers

    def split(self, text: str) -> list[str]:
        """The special tokens in the text, and the plain texts between them."""
        return [piece for piece in self._marker.split(text) if piece]

    def text(self, *parts: str) -> str:
        pieces = [piece for part in parts for piece in ([part] if isinstance(part, Terminal) else self.split(part))]
        runs = itertools.groupby(pieces, lambda piece: not isinstance(piece, Terminal) and self.is_token(piece))
        return " ".join(" ".join(map(self._token, run)) if is_token else self._terminal(run) for is_token, run in runs)

    def free_text(self) -> str:
        """Any text, or none."""
        others = [f"<[{self._vocabulary.others}]>"] if self._vocabulary.others else []
        return self.rule(either(["/(?s:.+)/", *others]) + "*")

    def reaching(self, text: str) -> str:
        """To follow `free_text`, and end it at the first `text`. Parsers read text, so a token may be spelled out."""
        first, *others = self.split(text)
        token = [self._token(first)] if self.is_token(first) else []
        return f"{either([*token, self.lazy(ANY_TEXT, first)])} {self.text(*others)}"

    def enclosed(self, content: str, closer: str) -> str:
        """Text that matches the `content` terminal and does not hold the closer, and then the closer."""
        content = Terminal(f"({content} & ~({ANY_TEXT} {literal(closer.strip())} {ANY_TEXT}))")
        is_plain = not any(map(self.is_token, self.split(closer)))
        return self.lazy(content, closer) if is_plain else self.text(content, closer)

    def _token(self, marker: str) -> str:
        return f"<[{self._vocabulary.markers[marker]}]>"

    def _terminal(self, parts: Iterable[str]) -> str:
        return self._add("TEXT_{}", " ".join(part if isinstance(part, Terminal) else literal(part) for part in parts))

    def _add(self, head: str, body: str) -> str:
        if (head, body) not in self._names:
            self.define(numbered := head.format(next(self._numbers)), body)
            self._names[head, body] = numbered.partition("[")[0]
        return self._names[head, body]
