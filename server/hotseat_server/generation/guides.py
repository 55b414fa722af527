"""Structured output: the fields that ask for it, and the check of a grammar in a process that is cheap to lose."""

import asyncio
import contextlib
import json
import sys
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from hotseat_engine.grammars import Kind
from hotseat_server.http.body import Body, Fields, Items, parse_object
from hotseat_server.http.errors import ApiError

MAX_GRAMMAR_LENGTH = 256 << 10
_COMPILE_SECONDS = 10
_COMPILERS = 4
_REMEMBERED = 128

Schema = dict[str, Any]


@dataclass(frozen=True)
class Guide:
    kind: Kind
    text: str
    param: str = field(compare=False)
    """The field to name in an error."""


def with_layout(schema: Schema, whitespace: str = "", lenient: bool = False) -> Schema:
    """On one line, unless asked otherwise: a model that may add white space can go on adding it."""
    layout: Schema = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    if whitespace:
        layout = {"whitespace_pattern": whitespace}
    return {"x-guidance": layout | {"coerce_one_of": True, "lenient": lenient}} | schema


class JsonSchema(Fields):
    name: str = ""
    definition: Schema = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class StructuredOutputs(Fields):
    definition: Schema | str = Field("", alias="json")
    regex: str = ""
    choice: Items[str] = []
    grammar: str = ""
    json_object: bool = False


class GuideFields(Body):
    """At most one may be set. An empty one counts as absent."""

    response_format: ResponseFormat = ResponseFormat()
    guided_json: Schema | str = ""
    guided_regex: str = ""
    guided_choice: Items[str] = []
    guided_grammar: str = ""
    """GBNF or Lark."""
    guided_whitespace_pattern: str = Field("", max_length=256)
    structured_outputs: StructuredOutputs = StructuredOutputs()
    grammar: str = ""
    """GBNF, Lark or a JSON schema."""

    def guides(self) -> list[Guide]:
        wanted, nested, an_object = self.response_format, self.structured_outputs, {"type": "object"}
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise ApiError(400, "response_format.json_schema is required.", "response_format.json_schema")
        schema = wanted.json_schema.definition if wanted.json_schema and wanted.type == "json_schema" else None
        given: list[tuple[str, Kind, Any]] = [
            ("response_format", "json_schema", wanted.type != "text" and (schema or an_object)),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar.strip()),
            ("structured_outputs.json", "json_schema", nested.definition),
            ("structured_outputs.json_object", "json_schema", nested.json_object and an_object),
            ("structured_outputs.regex", "regex", nested.regex),
            ("structured_outputs.choice", "choice", nested.choice),
            ("structured_outputs.grammar", "grammar", nested.grammar.strip()),
            ("grammar", "json_schema" if self.grammar.lstrip().startswith("{") else "grammar", self.grammar.strip()),
        ]
        return [Guide(kind, self._text(name, kind, value), name) for name, kind, value in given if value]

    def _text(self, name: str, kind: Kind, value: Any) -> str:
        if isinstance(value, str):
            _check_length(value, name)
        if kind == "json_schema":
            try:
                schema = parse_object(value.encode()) if isinstance(value, str) else value
            except ApiError:
                raise ApiError(400, f"{name} must be a JSON schema, which is an object.", name) from None
            value = with_layout(schema, self.guided_whitespace_pattern)
        return value if isinstance(value, str) else json.dumps(value)


class Grammars:
    """Only a grammar that has compiled within bounds of time, memory and stack gets to an engine."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(_COMPILERS)
        self._known: OrderedDict[Guide, tuple[str | None, str | None]] = OrderedDict()

    async def translate(self, guide: Guide) -> str:
        _check_length(guide.text, guide.param)
        if guide not in self._known:
            async with self._slots:
                self._known[guide] = self._known.get(guide) or await _compile(guide)
        self._known.move_to_end(guide)
        grammar, problem = self._known[guide]
        if len(self._known) > _REMEMBERED:
            self._known.popitem(last=False)
        if grammar is None:
            raise ApiError(400, f"{guide.param} cannot be used: {problem}.", guide.param)
        return grammar


def _check_length(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise ApiError(400, f"{param} is longer than {MAX_GRAMMAR_LENGTH} characters.", param)


async def _compile(guide: Guide) -> tuple[str | None, str | None]:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "hotseat_engine.grammars"),
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        async with asyncio.timeout(_COMPILE_SECONDS):
            answer, _ = await process.communicate(json.dumps([guide.kind, guide.text]).encode())
    except TimeoutError:
        # Not remembered, since the machine may only have been busy.
        raise ApiError(400, f"{guide.param} did not compile within {_COMPILE_SECONDS} s.", guide.param) from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    if process.returncode != 0:
        return None, "it is too large or too deeply nested to compile"
    grammar, problem = json.loads(answer)
    return grammar, problem
