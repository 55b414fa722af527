"""Splits the reasoning at the start of an answer from the content. How the text is cut up makes no difference."""

from typing import Literal

from hotseat_server.chat.formats import split_before

THINK_OPENER, THINK_CLOSER = "<think>", "</think>"


class ReasoningParser:
    def __init__(self, prompt_end: str) -> None:
        """`prompt_end` is the last of the prompt's text, since some templates write the opener themselves."""
        is_open = prompt_end.rstrip().endswith(THINK_OPENER)
        # "opened" and "closed" skip the white space that follows a marker.
        self._state: Literal["start", "opened", "reasoning", "closed", "content"] = "opened" if is_open else "start"
        self._text = ""

    def feed(self, text: str) -> tuple[str, str]:
        """The reasoning and the content that are now certain."""
        self._text += text
        reasoning = ""
        if self._state == "start":
            rest = self._text.lstrip()
            if rest.startswith(THINK_OPENER):
                self._state, self._text = "opened", rest.removeprefix(THINK_OPENER)
            elif not THINK_OPENER.startswith(rest):
                self._state = "content"
        if self._state == "opened" and self._text.strip():
            self._state, self._text = "reasoning", self._text.lstrip()
        if self._state == "reasoning":
            reasoning, self._text = split_before(self._text, THINK_CLOSER)
            if self._text.lstrip().startswith(THINK_CLOSER):
                self._state, self._text = "closed", self._text.lstrip().removeprefix(THINK_CLOSER)
        if self._state == "closed" and self._text.strip():
            self._state, self._text = "content", self._text.lstrip()
        if self._state != "content":
            return reasoning, ""
        content, self._text = self._text, ""
        return reasoning, content

    def finish(self) -> tuple[str, str]:
        """The reasoning and the content that were still held back."""
        return self._text if self._state == "reasoning" else "", self._text if self._state == "start" else ""
