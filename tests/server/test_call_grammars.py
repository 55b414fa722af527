"""The grammars of calls and schemas, on llguidance's own matcher. Markers are tried as tokens and as plain text."""

import functools
import json
import re
import uuid
from dataclasses import asdict
from decimal import Decimal
from typing import Literal

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import UUID4, BaseModel, Field, HttpUrl

from hotseat_engine.api.errors import RequestError
from hotseat_server.chat.answers import formats
from hotseat_server.chat.answers.formats import CALL_FORMATS, GEMMA4, HARMONY, HERMES, LLAMA3_JSON, QWEN3_CODER
from hotseat_server.generation.grammars.__main__ import compile_guide
from hotseat_server.generation.grammars.calls import Calls
from hotseat_server.generation.grammars.frame import frame
from hotseat_server.generation.grammars.rules import Vocabulary
from hotseat_server.generation.guides import schema_guide
from tests.support.models import EOS, byte_tokenizer


class Stop(BaseModel):
    name: str
    next: "Stop | None" = None


class Trip(BaseModel):
    city: str = Field(pattern="^[A-Z]", max_length=9)
    days: int = Field(ge=1, le=9)
    mode: Literal["rail", "railway", 3] = "rail"
    note: str | None = None
    open: bool = False
    stops: list[Stop] = Field([], max_length=2)
    tags: dict[str, tuple[float, str]] = {}


TOOLS = {"get": (Trip.model_json_schema(), True), "get_time": ({}, False)}
SHORT = {"city": "Oslo", "days": 3}
STOPS = [{"name": "a", "next": {"name": "b", "next": None}}, {"name": ""}]
LONG = SHORT | {"mode": "railway", "note": 'é "<b>"\n}', "open": True, "stops": STOPS, "tags": {"x": [1.5, "y"]}}
WRONG = [
    *(SHORT | change for change in ({"city": "oslo"}, {"city": "Longyearbyen"}, {"days": 10}, {"days": "many"})),
    *(SHORT | change for change in ({"mode": "air"}, {"zone": 1}, {"stops": STOPS * 2}, {"tags": {"x": [1]}})),
    *(SHORT | {"stops": [stop]} for stop in ({}, {"name": "a", "zone": 1}, {"name": 1})),
    {"city": "Oslo"},
    {"properties": SHORT},
]
THOUGHTS = {
    HARMONY.name: formats.HARMONY_ANALYSIS,
    GEMMA4.name: formats.GEMMA4_THOUGHT,
    "mistral": formats.MISTRAL_THINK,
}


@functools.cache
def tokenizers_with(markers):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<other>", *markers])
    return tokenizer, LLTokenizer(tokenizer.to_str(), None, [EOS])


def acceptor(grammar, markers=()):
    tokenizer, vocabulary = tokenizers_with(markers)
    start = LLMatcher(vocabulary, grammar, log_level=0)
    assert not start.is_error(), start.get_error()

    def accepts(text):
        matcher, tokens = start.deep_copy(), tokenizer.encode(text).ids
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in [*tokens, EOS])

    return accepts


def answers(layout, has_tokens=True, *, tools=TOOLS, mode="calls_or_text", schema=None, **options):
    thought = THOUGHTS.get(layout.name, formats.THINK)
    markers = tuple(dict.fromkeys(layout.markers + thought.markers)) if has_tokens else ()
    vocabulary = Vocabulary({marker: EOS + 2 + at for at, marker in enumerate(markers)}, str(EOS + 1))
    calls = Calls(
        layout=layout,
        vocabulary=vocabulary,
        tools=tools,
        mode=mode,
        is_parallel=options.get("is_parallel", True),
        before_text=thought.before_text,
    )
    grammar = frame(
        vocabulary,
        answer=schema and compile_schema(schema),
        calls=compile_guide("calls", json.dumps(asdict(calls))),
        thought=thought,
        is_open=options.get("is_open", False),
        before_text=thought.before_text,
        stop_tokens=[],
    )
    return acceptor(grammar, markers)


def compile_schema(schema, strict=True):
    return compile_guide("json_schema", schema_guide(schema, "response_format", strict=strict).text)


def each_format(test):
    names = [next(name for name, value in vars(formats).items() if value is row) for row in CALL_FORMATS]
    quick = {True: (QWEN3_CODER, formats.GLM47, GEMMA4, HARMONY, formats.KIMI_K2, LLAMA3_JSON), False: (HERMES,)}
    cases = [
        pytest.param(row, has_tokens, id=f"{name}-{has_tokens}", marks=() if row in rows else pytest.mark.slow)
        for name, row in zip(names, CALL_FORMATS, strict=True)
        for has_tokens, rows in quick.items()
    ]
    return pytest.mark.parametrize(("layout", "has_tokens"), cases)(test)


def calling(layout, name, arguments):
    """With an opener even where the format is bare, since a bare call of an unknown name is only text."""
    return (layout.openers[0] if layout.is_bare else "") + layout.write([(name, arguments)])


@each_format
def test_text_is_free_until_a_call_begins_and_then_the_schema_holds(layout, has_tokens):
    accepts, thought = answers(layout, has_tokens), THOUGHTS.get(layout.name, formats.THINK)
    thinking = f"{thought.opener}Hm, {{ <other>{thought.closer}"
    assert accepts(f"{thinking}{thought.before_text}Any <text> [at] {{all}}<other>, import functools é")
    assert accepts(thought.before_text + '{"name": "get", "age": 3}')
    assert not accepts(f"{thought.opener}Hm.")
    for name, arguments in (("get", SHORT), ("get", LONG), ("get_time", {})):
        assert accepts(layout.write([(name, arguments)]))
    assert accepts(thinking + ("" if thought.before_text else "Wait.\n") + calling(layout, "get", SHORT))
    assert layout.one_call_per_message or accepts(layout.write([("get_time", {}), ("get", SHORT)]))
    assert [arguments for arguments in WRONG if accepts(layout.write([("get", arguments)]))] == []
    assert not accepts(calling(layout, "put", {}))
    assert not accepts(thinking + calling(layout, "get_time", SHORT))


@each_format
def test_after_an_open_thought_comes_a_call_or_the_schema(layout, has_tokens):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    accepts = answers(layout, has_tokens, mode="calls", schema=schema, is_open=True, is_parallel=False)
    thought = THOUGHTS.get(layout.name, formats.THINK)
    closed = f"Hm.{thought.closer}" + ("" if thought.before_text else "\n\n")
    for name in ("get", "Ann"):
        assert accepts(f'{closed}{thought.before_text}{{"name": "{name}"}}')
    assert accepts(closed + layout.write([("get", SHORT)]))
    assert not accepts(closed + layout.write([("get", SHORT)] * 2))
    assert not accepts(f"{closed}{thought.before_text}Hello")
    assert not accepts('{"name": "Ann"}')


def test_forced_calls_are_bounded():
    accepts = answers(HERMES, mode="calls")
    assert [accepts(HERMES.write([("get_time", {})] * count)) for count in (1, 8, 9)] == [True, True, False]
    assert not accepts("")


@pytest.mark.parametrize("layout", [HERMES, QWEN3_CODER], ids=lambda layout: layout.name)
def test_a_call_with_no_opener_has_its_schema_too(layout):
    accepts = answers(layout)
    for written in ("CALL", "```json\n[CALL]\n```", layout.write([("get_time", {})]) + "\nCALL"):
        texts = [written.replace("CALL", LLAMA3_JSON.write([("get", arguments)])) for arguments in (SHORT, {})]
        assert list(map(accepts, texts)) == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("count", [64, 512])
def test_a_bare_call_is_followed_among_many_tools(count):
    accepts = answers(LLAMA3_JSON, tools={f"tool_{number}": (with_keys("a"), True) for number in range(count)})
    assert [accepts(LLAMA3_JSON.write([("tool_3", {key: 1})])) for key in "ab"] == [True, False]


def test_an_opener_that_is_spelled_out_begins_a_call_too():
    calls = Calls(
        layout=HERMES,
        vocabulary=Vocabulary({"<tool_call>": EOS + 1}),
        tools=TOOLS,
        mode="calls_or_text",
        is_parallel=True,
        before_text="",
    )
    accepts = acceptor(compile_guide("calls", json.dumps(asdict(calls))))
    assert [accepts(HERMES.write([("get", arguments)])) for arguments in (SHORT, {})] == [True, False]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2031-02-28T23:59:59.5+01:00", "2031-02-30T23:59:59Z"),
        ("duration", "P1DT2M", "PT"),
        ("email", "a.b@c.no", "a..b@c.no"),
        ("ipv4", "10.0.0.255", "10.0.0.256"),
        ("ipv6", "fe80::1:2", "1::2::3"),
        ("uri", "https://a.no/b?c=%20", "a b"),
        ("uuid4", str(uuid.UUID(int=5, version=4)), str(uuid.UUID(int=5, version=1))),
    ],
)
def test_a_bare_string_has_its_format(name, good, bad):
    accepts = answers(QWEN3_CODER, tools={"f": ({"properties": {"x": {"type": "string", "format": name}}}, True)})
    assert [accepts(QWEN3_CODER.write([("f", {"x": value})])) for value in (good, bad)] == [True, False]


class FromPydantic(BaseModel):
    labels: set[str]
    key: UUID4
    price: Decimal
    link: HttpUrl


def record(keys):
    return {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "integer"}}


def with_keys(*names, **keywords):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}} | keywords


PYDANTIC = {"labels": ["a"], "key": str(uuid.UUID(int=5, version=4)), "price": "1.5", "link": "https://a.no"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (FromPydantic.model_json_schema(), PYDANTIC, PYDANTIC | {"key": "a"}),
        (record({"type": "string"}), {"a": 1}, {"a": "b"}),
        (record({"enum": ["a"]}), {"a": 1}, {"b": 1}),
        (record({"pattern": "^a"}), {"ab": 1}, {"b": 1}),
        ({"type": "string", "pattern": r"^(?!\.)(?!.*(\.\.|[()]))\b[a-z.]+$"}, "a.b", "A"),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 2.5, -1),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "array", "items": {"anyOf": [with_keys("a"), with_keys("b")]}}, [{"b": 1}], [{"a": 1, "b": 1}]),
        ({"allOf": [{"$ref": "#/x/0"}, with_keys("b")], "x": [with_keys("a")]}, {"a": 1, "b": 1}, {"c": 1}),
        (with_keys("a", oneOf=[with_keys("b"), with_keys("c")]), {"a": 1, "c": 1}, {"d": 1}),
        (with_keys("a", required=["b"]), {"b": 1}, {"b": 1, "c": 1}),
        (with_keys("a", additionalProperties=True), {"b": 1}, {"a": "b"}),
        ({"properties": {"title": {"$ref": "#"}}, "type": "object"}, {"title": {"title": {}}}, {"title": {"a": 1}}),
        ({"$ref": "#k", "$defs": {"a": with_keys("a") | {"$anchor": "k"}}}, {"a": 1}, {"b": 1}),
    ],
)
def test_strict_schemas_hold_what_they_can_and_give_only_declared_keys(schema, good, bad):
    accepts = acceptor(compile_schema(schema))
    assert (accepts(json.dumps(good)), accepts(json.dumps(bad))) == (True, False)


@pytest.mark.parametrize(
    ("hard", "problem"),
    [
        ({"type": "string", "pattern": r"(a)\1"}, "backreferences"),
        ({"not": {"const": 1}}, "not"),
        ({"$ref": "#/missing"}, "#/missing"),
        ({"type": "text"}, "text"),
        ({"type": "string", "minLength": 2, "maxLength": 1}, "Unsatisfiable"),
    ],
)
def test_what_a_grammar_cannot_hold_is_passed_over_unless_the_schema_is_strict(hard, problem):
    schema = {"type": "object", "properties": {"a": hard, "b": {"type": "integer"}}, "required": ["a", "b"]}
    values = [{"a": "aa", "b": 1}, {"a": "aa", "b": "c"}]
    accepts = acceptor(compile_schema(schema, strict=False))
    assert [accepts(json.dumps(value)) for value in values] == [True, False]
    with pytest.raises(RequestError, match=re.escape(problem)):
        compile_schema(schema)
    accepts = answers(GEMMA4, tools={"f": (schema, False)})
    assert [accepts(GEMMA4.write([("f", value)])) for value in values] == [True, False]
    with pytest.raises(RequestError, match="strict schema of f"):
        answers(GEMMA4, tools={"f": (schema, True)})
