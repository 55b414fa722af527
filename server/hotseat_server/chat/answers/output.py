"""Collects what the readers find, and drops the white space that only sets the parts of an answer apart."""

from typing import Literal

Kind = Literal["reasoning", "text", "name", "arguments"]
Part = tuple[Kind, str]
"""A name begins a call. The other kinds come in pieces."""


class Output:
    def __init__(self, expects_calls: bool) -> None:
        self.parts: list[Part] = []
        self.is_cut = False
        """Set when the answer has been cut short. Arguments are then left unfinished, lest they seem to be whole."""
        self.has_unfinished_call = False
        self._expects_calls = expects_calls
        self._kind: Kind = "text"
        self._space: list[str] = []

    def reasoning(self, text: str) -> None:
        self._write_trimmed("reasoning", text)

    def text(self, text: str) -> None:
        if self._expects_calls:
            self._write_trimmed("text", text)
        elif text:
            self.parts.append(("text", text))

    def name(self, name: str) -> None:
        self._kind, self._space = "name", []
        self.parts.append(("name", name))

    def arguments(self, piece: str) -> None:
        if self.is_cut:
            self.has_unfinished_call = True
        else:
            self.parts.append(("arguments", piece))

    def end_thought(self) -> None:
        self._space = []

    def end(self) -> None:
        if self._space and self._kind == "text":
            self.parts.append(("text", "".join(self._space)))

    def _write_trimmed(self, kind: Kind, text: str) -> None:
        """Holds trailing white space back, until more text shows that it is not the end."""
        if kept := text.rstrip():
            self.parts.append((kind, "".join(self._space) + kept))
            self._kind, self._space = kind, []
        if len(kept) < len(text):
            self._space.append(text[len(kept) :])
