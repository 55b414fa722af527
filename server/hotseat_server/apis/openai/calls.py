"""Finds tool calls in a model's text as it comes. However the text is cut up, the outcome is the same."""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec

from hotseat_server.apis.openai.reasoning import split_before


@dataclass(frozen=True)
class CallFormat:
    opener: str
    closer: str = ""
    may_be_bare: bool = False
    """An answer that starts with a call's JSON needs no opener."""
    id_length: int | None = None
    """The template takes only ids of this length."""
    one_to_a_message: bool = False
    """The template takes no message with several calls."""

    def write(self, call: str) -> str:
        if self.may_be_bare:
            return call
        return f"{self.opener}\n{call}\n{self.closer}" if self.closer else f"{self.opener}[{call}]"

    def new_id(self) -> str:
        return secrets.token_hex(12)[: self.id_length] if self.id_length else f"call_{secrets.token_hex(12)}"


FORMATS: Mapping[str, CallFormat] = {
    "hermes": CallFormat("<tool_call>", "</tool_call>"),
    "llama3_json": CallFormat("<|python_tag|>", may_be_bare=True, one_to_a_message=True),
    "mistral": CallFormat("[TOOL_CALLS]", id_length=9),
}
# What only that format's templates hold.
_SIGNS = (("<tool_call>", "hermes"), ("[TOOL_CALLS]", "mistral"), ("<|start_header_id|>", "llama3_json"))
# Newer Mistral models write the name before the arguments, and not inside the JSON.
_NAME_FIRST = re.compile(r"\s*(?:([\w.-]+)(?:\[ARGS\])?\s*)?(?=[{\[])")
_NAME_SO_FAR = re.compile(r"\s*[\w.-]*\s*")
# Of those in JSON that are an error until they are whole, such as -Infinity.
_LONGEST_WORD = 10


def detect_format(template: str, setting: str) -> CallFormat:
    detected = next((name for sign, name in _SIGNS if sign in template), "hermes")
    return FORMATS[detected if setting == "auto" else setting]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str


class _Written(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


class CallReader:
    """A call is given when it is complete. What only looked like one comes out as text, so nothing is lost."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._text = ""
        self._has_called = False
        # Nothing but white space has come since the start or the latest call.
        self._at_start = True
        self._awaits_closer = False

    def feed(self, text: str) -> list[str | Call]:
        self._text += text
        found: list[str | Call] = []
        while self._skip_closer():
            rest, opener = self._text.lstrip(), self._form.opener
            is_bare = self._form.may_be_bare and self._at_start and rest.startswith("{")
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
        is_tidying = self._has_called and (self._awaits_closer or not self._text.strip())
        return "" if is_tidying else self._text

    def _skip_closer(self) -> bool:
        """Drops the closer of the latest call. False while it is not clear whether one comes."""
        if self._awaits_closer:
            rest, ending = self._text.lstrip(), self._form.closer or ";"
            if rest.startswith(ending):
                self._text = rest[len(ending) :]
            elif ending.startswith(rest):
                return False
            self._awaits_closer = False
        return True


def _parse(text: str, start: int) -> tuple[list[Call], int] | None:
    """The calls in the JSON value that comes next, and where it ends. None while it may yet become one."""
    not_a_call: tuple[list[Call], int] = [], max(start, 1)
    if (head := _NAME_FIRST.match(text, start)) is None:
        return None if _NAME_SO_FAR.fullmatch(text, start) else not_a_call
    try:
        _, end = json.JSONDecoder().raw_decode(text, head.end())
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated") or len(text) - error.pos <= _LONGEST_WORD
        return None if is_cut else not_a_call
    except (ValueError, RecursionError):
        return not_a_call
    value = text[head.end() : end]
    if head[1]:
        return [Call(head[1], value)] if value.startswith("{") else [], end
    try:
        written = msgspec.json.decode(value, type=list[_Written] if value.startswith("[") else _Written)
        return [_call(each) for each in (written if isinstance(written, list) else [written])], end
    except (msgspec.DecodeError, RecursionError):
        return [], end


def _call(written: _Written) -> Call:
    arguments = bytes(written.arguments or written.parameters).decode()
    if arguments == "null":
        return Call(written.name, "{}")
    # Some models quote the arguments, as the API does.
    return Call(written.name, msgspec.json.decode(arguments) if arguments.startswith('"') else arguments)
