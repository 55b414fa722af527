"""What a format says about how a model writes its calls and thoughts. Parsers, templates and grammars all read it."""

import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

GEMMA_QUOTE = '<|"|>'
# This many of a prompt's last tokens hold any thought's marker, even if each is one byte.
PROMPT_END_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class ParameterTags:
    """An argument is `before_key`, its key, `before_value`, its value and `after_value`.

    A string is bare text and any other value is JSON, so only the tool's schema tells 1 from "1".
    """

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """An answer's calls are `start`, the calls with `separator` between them, and `end`.

    A call is `before_name`, its name, `before_arguments`, its arguments and `after_arguments`.
    """

    name: str
    openers: tuple[str, ...]
    """The texts that begin calls in the midst of an answer. `start + before_name` begins with the first of them,
    unless the format `is_bare`."""
    is_bare: bool = False
    """The calls are the whole answer, and have no opener."""
    start: str = ""
    before_name: str = ""
    before_arguments: str = ""
    """In this, $index stands for a number and $id for `id_length` letters and digits."""
    arguments: Literal["json", "gemma", "python"] | ParameterTags = "json"
    """gemma is JSON with bare keys, no spaces and GEMMA_QUOTE around raw strings. python is `key=literal, ...`."""
    after_arguments: str = ""
    separator: str = ""
    end: str = ""
    markers: tuple[str, ...] = ()
    """The parts of the layout that a tokenizer may hold as single tokens, and even as special ones."""
    stop_markers: tuple[str, ...] = ()
    """The tokens with which the model hands over to the tools. They end the answer."""
    one_call_per_message: bool = False
    """The template refuses a message with several calls, or shows only the first."""
    id_length: int | None = None
    """The template accepts only call ids of this length."""
    id_layout: str = ""
    """The template knows a call by this, with $name and $index, and not by its id."""
    hint: str = ""
    """Text that gives the format away, in the prompt of a template that does not write calls."""

    def head(self, name: str, index: int = 0, call_id: str = "") -> str:
        """A call up to its arguments."""
        after_name = self.before_arguments.replace("$index", str(index)).replace("$id", self.fit_id(call_id, name))
        return self.before_name + name + after_name

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """Calls, each a name and its arguments, as the model would write them."""
        written = (
            self.head(name, index) + self._write_arguments(arguments) + self.after_arguments
            for index, (name, arguments) in enumerate(calls)
        )
        return self.start + self.separator.join(written) + self.end

    def new_id(self) -> str:
        return secrets.token_hex(12)[: self.id_length] if self.id_length else f"call_{secrets.token_hex(12)}"

    def fit_id(self, call_id: str, name: str, index: int = 0) -> str:
        """What the template must be given as the id of its message's call number `index`, and with its result."""
        if self.id_layout:
            return self.id_layout.replace("$index", str(index)).replace("$name", name)
        if self.id_length is None:
            return call_id
        kept = "".join(char for char in call_id if char.isascii() and char.isalnum())
        return kept[-self.id_length :].rjust(self.id_length, "0")

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if isinstance(tags := self.arguments, ParameterTags):
            texts = {key: value if isinstance(value, str) else _json(value) for key, value in arguments.items()}
            return "".join(tags.before_key + key + tags.before_value + texts[key] + tags.after_value for key in texts)
        if self.arguments == "python":
            return ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        return _gemma(arguments) if self.arguments == "gemma" else _json(arguments)


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """An answer may begin with a thought: `opener`, any text and `closer`."""

    name: str
    opener: str
    closer: str
    before_text: str = ""
    """What the model writes before the text of its answer, whether or not it has thought. Calls do not have it."""
    markers: tuple[str, ...]
    """The parts of the layout that a tokenizer may hold as single tokens, and even as special ones."""

    def state_after(self, prompt_end: str) -> Literal["open", "closed", "undecided"]:
        """Whether a prompt that ends so has begun the thought, has ruled one out, or leaves that to the model."""
        ending = prompt_end.rstrip()
        if ending.endswith(self.opener):
            return "open"
        # Where every message has a header, a thought may be followed by another.
        return "closed" if ending.endswith(self.closer) and not self.before_text else "undecided"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _gemma(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in value.items()) + "}"
    return "[" + ",".join(map(_gemma, value)) + "]" if isinstance(value, list) else _json(value)
