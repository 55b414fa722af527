"""Finds tool calls in a model's text as it arrives. How the text is cut up makes no difference."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from hotseat_server.chat.formats import ToolCallFormat, split_before

# Newer Mistral models write the name before the arguments, and not inside the JSON.
_NAME_FIRST = re.compile(r"\s*(?:([\w.-]+)(?:\[ARGS\])?\s*)?(?=[{\[])")
_NAME_SO_FAR = re.compile(r"\s*[\w.-]*\s*")
# A JSON literal such as -Infinity is a syntax error until it is complete, so an error this near the end may go away.
_MAX_LITERAL_LENGTH = 10


@dataclass(frozen=True)
class ParsedCall:
    name: str
    arguments: str


class _CallJson(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


class ToolCallParser:
    """Returns a call once it is complete. Text that only looked like a call comes out as text, so nothing is lost."""

    def __init__(self, call_format: ToolCallFormat, names: Collection[str]) -> None:
        self._format, self._names = call_format, names
        self._text = ""
        self._has_called = False
        # This is true while only white space has come since the start or the latest call.
        self._at_start = True
        self._awaits_closer = False

    def feed(self, text: str) -> list[str | ParsedCall]:
        self._text += text
        found: list[str | ParsedCall] = []
        while self._skip_closer():
            rest, opener = self._text.lstrip(), self._format.opener
            is_bare = self._format.may_be_bare and self._at_start and rest.startswith("{")
            if is_bare or rest.startswith(opener):
                if (parsed := _parse(rest, 0 if is_bare else len(opener))) is None:
                    break
                calls, end = parsed
                if calls and (not is_bare or all(call.name in self._names for call in calls)):
                    found += calls
                    self._text, self._has_called, self._at_start = rest[end:], True, True
                    self._awaits_closer = True
                    continue
                cut = len(self._text) - len(rest) + end
                plain, self._text = self._text[:cut], self._text[cut:]
            else:
                plain, self._text = split_before(self._text, opener)
                if not plain:
                    break
            found.append(plain)
            self._at_start = False
        return found

    def finish(self) -> str:
        """The text that was still held back."""
        is_call_residue = self._has_called and (self._awaits_closer or not self._text.strip())
        return "" if is_call_residue else self._text

    def _skip_closer(self) -> bool:
        """Drops the closer of the latest call. Returns False while it is not yet clear whether a closer follows."""
        if self._awaits_closer:
            rest, ending = self._text.lstrip(), self._format.closer or ";"
            if rest.startswith(ending):
                self._text = rest[len(ending) :]
            elif ending.startswith(rest):
                return False
            self._awaits_closer = False
        return True


def _parse(text: str, start: int) -> tuple[list[ParsedCall], int] | None:
    """The calls in the JSON value at `start`, and where the value ends. None while more text could complete a call."""
    not_a_call: tuple[list[ParsedCall], int] = [], max(start, 1)
    if (head := _NAME_FIRST.match(text, start)) is None:
        return None if _NAME_SO_FAR.fullmatch(text, start) else not_a_call
    try:
        _, end = json.JSONDecoder().raw_decode(text, head.end())
    except json.JSONDecodeError as error:
        is_cut = len(text) - error.pos <= _MAX_LITERAL_LENGTH or _starts_string(text, error.pos)
        return None if is_cut else not_a_call
    except (ValueError, RecursionError):
        return not_a_call
    value = text[head.end() : end]
    if head[1]:
        return [ParsedCall(head[1], value)] if value.startswith("{") else [], end
    try:
        written = msgspec.json.decode(value, type=list[_CallJson] if value.startswith("[") else _CallJson)
        return [_from_json(each) for each in (written if isinstance(written, list) else [written])], end
    except (msgspec.DecodeError, RecursionError):
        return [], end


def _starts_string(text: str, position: int) -> bool:
    """The decoder reports a string that is not yet closed at its opening quote, where no other error can be."""
    return text[position] == '"' and text[:position].rstrip()[-1] in "{[,:"


def _from_json(written: _CallJson) -> ParsedCall:
    arguments = bytes(written.arguments or written.parameters).decode()
    if arguments == "null":
        return ParsedCall(written.name, "{}")
    # Some models quote the arguments, as OpenAI's API does.
    return ParsedCall(written.name, msgspec.json.decode(arguments) if arguments.startswith('"') else arguments)
