"""Splits what a model thinks, between <think> and </think> at the start of its answer, from what it says."""

from typing import Literal

OPENER, CLOSER = "<think>", "</think>"


def split_before(text: str, mark: str) -> tuple[str, str]:
    """Cuts the text where the mark begins or may be beginning, and before any white space that leads up to that."""
    if (cut := text.find(mark)) < 0:
        starts = range(max(len(text) - len(mark) + 1, 0), len(text) + 1)
        cut = next(start for start in starts if mark.startswith(text[start:]))
    cut = len(text[:cut].rstrip())
    return text[:cut], text[cut:]


class ReasoningReader:
    def __init__(self, prompt_end: str) -> None:
        """Some templates open the thought themselves."""
        is_open = prompt_end.rstrip().endswith(OPENER)
        self._state: Literal["start", "opened", "thinking", "closed", "saying"] = "opened" if is_open else "start"
        self._text = ""

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        self._text += text
        thought = ""
        if self._state == "start":
            rest = self._text.lstrip()
            if rest.startswith(OPENER):
                self._state, self._text = "opened", rest.removeprefix(OPENER)
            elif not OPENER.startswith(rest):
                self._state = "saying"
        if self._state == "opened" and self._text.strip():
            self._state, self._text = "thinking", self._text.lstrip()
        if self._state == "thinking":
            thought, self._text = split_before(self._text, CLOSER)
            if self._text.lstrip().startswith(CLOSER):
                self._state, self._text = "closed", self._text.lstrip().removeprefix(CLOSER)
        if self._state == "closed" and self._text.strip():
            self._state, self._text = "saying", self._text.lstrip()
        if self._state != "saying":
            return thought, ""
        content, self._text = self._text, ""
        return thought, content

    def finish(self) -> tuple[str, str]:
        return self._text if self._state == "thinking" else "", self._text if self._state == "start" else ""
