"""Tool calls and reasoning, as models write them, in every way of cutting the text."""

# ruff: noqa: RUF001

import gc
import json
import random
import sys
from typing import get_args

import pytest

from hotseat_engine.tokenization.traits import SAMPLE_ARGUMENTS, SAMPLE_CALL_NAME
from hotseat_server.chat.answers import formats
from hotseat_server.chat.answers.detection import detect_call_format
from hotseat_server.chat.answers.formats import (
    CALL_FORMATS,
    DEEPSEEK_V31,
    GEMMA4,
    GLM47,
    HARMONY,
    HARMONY_ANALYSIS,
    HERMES,
    KIMI_K2,
    LLAMA3_JSON,
    MISTRAL_ARRAY,
    PHI4_MINI,
    PYTHONIC,
    QWEN3_CODER,
    THINK,
)
from hotseat_server.chat.answers.parser import AnswerParser
from hotseat_server.chat.messages import ToolDefinition
from hotseat_spec.settings import ReasoningParser, ToolCallParser
from tests.support.answers import HARD, TOOLS, cuts, read, read_every_way

A = '{"name": "a", "arguments": {"x": "</tool_call> }", "y": 1}}'
CALL_A, CALL_B = ("a", {"x": "</tool_call> }", "y": 1}), ("b", {})
every_format = pytest.mark.parametrize("row", CALL_FORMATS, ids=lambda row: row.name)


@every_format
def test_a_format_reads_what_it_writes(row):
    calls = [("a", HARD), CALL_B, ("a", {"zip": "", "note": "12"})]
    assert read_every_way(row.write(calls), row) == ("", "", calls)


@every_format
def test_every_format_reads_the_bare_calls_of_declared_tools(row):
    assert read_every_way(f"{A}\n{A}", row) == ("", "", [CALL_A, CALL_A])


@every_format
def test_a_format_is_found_by_what_its_template_writes(row):
    prompt = "<user>Hi<assistant>"
    call = row.write([(SAMPLE_CALL_NAME, SAMPLE_ARGUMENTS)]) + "".join(row.stop_markers)
    assert detect_call_format(prompt + "<think>", prompt + call) is row


def test_no_format_is_found_for_an_unknown_one():
    call = json.dumps({"name": SAMPLE_CALL_NAME, "arguments": SAMPLE_ARGUMENTS})
    assert detect_call_format("Hi<assistant>", f"Hi<assistant><ACTION>[{call}]</ACTION>") is None


def test_the_settings_name_exactly_the_formats_that_exist():
    named = {formats.call_format_for(name, None).name for name in get_args(ToolCallParser)}
    assert named == {row.name for row in CALL_FORMATS}
    named = {formats.reasoning_format_for(name, THINK) for name in get_args(ReasoningParser)}
    assert named == {None, *formats.REASONING_FORMATS}
    assert formats.call_format_for("mistral", formats.MISTRAL_ARGS) is formats.MISTRAL_ARGS
    assert formats.call_format_for("hermes", QWEN3_CODER) is HERMES


@pytest.mark.parametrize(
    ("row", "text", "content", "calls"),
    [
        (HERMES, f'Sure.\n<tool_call>{A}</tool_call>\n<tool_call>{{"name": "b"}}</tool_call>\n', "Sure.", "ab"),
        (HERMES, f"<tool_call>\n{A}\n</tool_", "", "a"),
        (HERMES, f"<tool_call>\n{A[:-1]}\n</tool_call><tool_call>{A[:-2]}</tool_call>", "", "aa"),
        (HERMES, f"One <tool_call>{A}</tool_call> two", "One two", "a"),
        (HERMES, f"<tool_call>[{A}, {A}]</tool_call>", "", "aa"),
        (HERMES, "<tool_call>[]</tool_call>", "", ""),
        (HERMES, f"<tool_call>\n```json\n{A}\n```\n</tool_call>\n```sh\nls\n```", "\n```sh\nls\n```", "a"),
        (HERMES, f"```json\n{A}\n```", "", "a"),
        (HERMES, f"<tool_call>{json.dumps({'name': 'a', 'arguments': json.dumps(CALL_A[1])})}</tool_call>", "", "a"),
        (HERMES, f"<tool_call>{json.dumps({'arguments': CALL_A[1], 'name': 'a'})}</tool_call>", "", "a"),
        (HERMES, f"<tool_call>{ {'name': 'a', 'arguments': CALL_A[1]} }</tool_call>", "", "a"),
        (HERMES, '<tool_call>{"name": "b", "arguments": null}</tool_call>', "", "b"),
        (HERMES, f"Use the <tool_call> tag. <tool_call>{A}</tool_call>", "Use the <tool_call> tag.", "a"),
        (HERMES, f"<tool_call>{{oops}}</tool_call><tool_call>{A}", "<tool_call>{oops}</tool_call>", "a"),
        (LLAMA3_JSON, f'<|python_tag|>{A}; {{"name": "b", "parameters": {{}}}}', "", "ab"),
        (LLAMA3_JSON, f'{{"type": "function", "function": {A}}}', "", "a"),
        (MISTRAL_ARRAY, f'[TOOL_CALLS] [{A[:-1]}, "id": "123456789"}}, {{"name": "b", "arguments": {{}}}}]', "", "ab"),
        (MISTRAL_ARRAY, f"Well[TOOL_CALLS]a[ARGS]{json.dumps(CALL_A[1])[:-1]}[TOOL_CALLS]b{{}}", "Well", "ab"),
        (PHI4_MINI, f"Import functools. functools[{A}]", "Import functools.", "a"),
        (PYTHONIC, 'So<|python_start|>[a(x="</tool_call> }", y=1), b()]<|python_end|>', "So", "ab"),
        (QWEN3_CODER, "<function=b></function>\n</tool_call>", "", "b"),
        (QWEN3_CODER, f"<tool_call>\n{A}\n</tool_call>", "", "a"),
        (GLM47, "Hm<tool_call>b\n</tool_call>", "Hm", "b"),
        (DEEPSEEK_V31, "<｜tool▁call▁begin｜>b<｜tool▁sep｜><｜tool▁call▁end｜>", "", "b"),
    ],
)
def test_calls_are_found_in_spite_of_slips(row, text, content, calls):
    assert read_every_way(text, row) == ("", content, [{"a": CALL_A, "b": CALL_B}[name] for name in calls])


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"x": [1, 2,], "y": 3,}', {"x": [1, 2], "y": 3}),
        ("{'x': 'it\\'s', y: True, 'z': (None,)}", {"x": "it's", "y": True, "z": [None]}),
        ('{"x": "two\nlines\t"}', {"x": "two\nlines\t"}),
        ('{"x": "say "hi" now", "y": "a" "z": 1}', {"x": 'say "hi" now', "y": "a", "z": 1}),
        ('{"x": "\\d+ C:\\users \\ud83c\\udf0d \\ud83c"}', {"x": "\\d+ C:\\users 🌍 \ufffd"}),
        ('{"x": [1, {"y": 2}}', {"x": [1, {"y": 2}]}),
        ('{"x": NaN, "y": Paris, "z": }', {"x": "NaN", "y": "Paris", "z": None}),
        ('{"x": {"y": "open', {"x": {"y": "open"}}),
    ],
)
def test_arguments_are_mended(written, meant):
    assert read_every_way(f'<tool_call>{{"name": "a", "arguments": {written}', HERMES) == ("", "", [("a", meant)])


def test_arguments_that_are_nested_too_deeply_still_decode():
    ((_, arguments),) = read(['<tool_call>{"name": "a", "arguments": {"x": ' + "[" * 2000], HERMES)[2]
    assert json.loads(arguments)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '{"x": 1}', '{"x": 1}'),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "9" * 70, 10**70 - 1),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"anyOf": [{"enum": ["None", "Low"]}, {"type": "null"}]}, "None", "None"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[a link](b)", "[a link](b)"),
        ({"type": "object"}, "{'x': 1,}", {"x": 1}),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"anyOf": [{"$ref": "#/properties/x"}, {"type": "string"}]}, "1", "1"),
        ({"type": [{}], "anyOf": 1}, "text", "text"),
        (True, "[1]", [1]),
        ({"allOf": [{"type": "string"}, {"maxLength": 3}]}, "1", "1"),
        ({"nullable": True, "allOf": [{"type": "string"}]}, "null", None),
    ],
)
def test_bare_text_is_typed_by_the_schema(schema, text, value):
    tools = [ToolDefinition(name="a", parameters={"properties": {"x": schema}})]
    assert read_every_way(GLM47.write([("a", {"x": text})]), GLM47, tools=tools)[2] == [("a", {"x": value})]


@pytest.mark.parametrize(
    "schema", [{"additionalProperties": {"type": "string"}}, {"allOf": [{}, {"properties": {"x": {"type": "string"}}}]}]
)
def test_a_parameter_is_typed_wherever_it_is_declared(schema):
    tools = [ToolDefinition(name="a", parameters=schema)]
    assert read_every_way(GLM47.write([("a", {"x": "1"})]), GLM47, tools=tools)[2] == [("a", {"x": "1"})]


def test_a_parameter_without_its_closer_ends_at_the_next_tag():
    text = QWEN3_CODER.write([("a", {"text": "<parameter=other>", "count": 2})] * 2).replace("</parameter>\n", "")
    assert read_every_way(text, QWEN3_CODER) == ("", "", [("a", {"text": "<parameter=other>", "count": 2})] * 2)


@every_format
def test_a_value_may_quote_a_call_and_a_key_may_have_brackets(row):
    calls = [("a", {"text": f"Write {row.write([CALL_B])} to call.", "filter[name]": "x", "size (m)": 2}), CALL_B]
    assert read_every_way(row.write(calls), row) == ("", "", calls)


@pytest.mark.parametrize("row", [QWEN3_CODER, GLM47, formats.MINIMAX_M2], ids=lambda row: row.name)
def test_under_a_grammar_only_its_closer_ends_a_value(row):
    calls = [("a", {"text": f"{row.arguments.before_key}count{row.arguments.before_value}{row.write([CALL_B] * 2)}"})]
    assert read_every_way(row.write(calls), row, has_grammar=True) == ("", "", calls)


@every_format
def test_text_that_is_not_a_call_comes_out_whole(row):
    for text in (
        " Plain <tool text [TOOL \n",
        '{"name": "Ada", "arguments": {}} is JSON',
        '{"name": "a", "age": 36}',
        f"Not at the start: {A}",
        f"The {row.markers[0]} marker {{comes first}}",
        "```python\n[a(1), 2]\n```",
        "<tool_call>no sense</tool_call> <|tool_call> <function= more",
        '[TOOL_CALLS][1, 2] <tool_call>{"name": 5}</tool_call> <|python_tag|>print(1) <tool_call>{"name": "a',
    ):
        assert read([text], row) == read(text, row) == ("", text, [])


def test_without_tools_a_call_is_text():
    assert read_every_way(f"<tool_call>{A} ", HERMES, tools=()) == ("", f"<tool_call>{A} ", [])


def test_structured_output_is_left_whole_although_it_looks_like_a_call():
    call = QWEN3_CODER.write([CALL_B])
    assert read_every_way(call, QWEN3_CODER, is_guided=True) == ("", "", [CALL_B])
    for text in (A, '{"example": "<function=b></function>"}'):
        assert read_every_way(text, QWEN3_CODER, is_guided=True) == ("", text, [])
    text = json.dumps({"example": ANALYSIS})
    options = {"thought": HARMONY_ANALYSIS, "is_guided": True}
    assert read_every_way(HARMONY_ANALYSIS.before_text + text, HARMONY, **options) == ("", text, [])


def test_plain_text_is_not_held_back():
    for text, shown in [("a < b <tool", "a < b"), ('<tool_call>{"name" "no colon', '<tool_call>{"name" "no colon')]:
        assert "".join(text for _, text in AnswerParser(HERMES, THINK, TOOLS).feed(text)) == shown


@every_format
def test_arguments_come_as_they_are_written_and_a_cut_leaves_them_unfinished(row):
    for key, value, begun in [("text", "some words END", '"some words '), ("list", ["x", "y END"], '["x", "y ')]:
        text = row.write([("a", {key: value})]).split("END")[0]
        parser = AnswerParser(row, THINK, TOOLS)
        name, *pieces = parser.feed(text)
        assert (name, "".join(piece for _, piece in pieces)) == (("name", "a"), f'{{"{key}": {begun}')
        assert (parser.finish(is_cut=True), parser.has_unfinished_call) == ([], True)


@pytest.mark.parametrize(
    ("prompt_end", "text", "reasoning", "content", "calls"),
    [
        ("", "\n<think>\nIs it </b>?\n\nYes.\n</think>\n\nIt is. ", "Is it </b>?\n\nYes.", "It is. ", []),
        ("", "<think>\n\n</think>\n\nHi", "", "Hi", []),
        ("", "<think>cut </thi", "cut </thi", "", []),
        ("", " <thing> <think>no</think>", "", " <thing> <think>no</think>", []),
        ("", " <thi", "", " <thi", []),
        ("assistant\n<think>\n", "Hm.</think>Hi", "Hm.", "Hi", []),
        ("assistant\n<think>\n\n</think>\n\n", "Hi", "", "Hi", []),
        ("<think>", f"Hm.\n<tool_call>{A}</tool_call>\n", "Hm.", "", [CALL_A]),
        ("<think>", f"<tool_call>{A}</tool_call></think>No.", f"<tool_call>{A}</tool_call>", "No.", []),
        ("<think>", f"<tool_call>{A}</tool_call>? No", f"<tool_call>{A}</tool_call>? No", "", []),
        ("<think>", f"<tool_call>{A[:35]}</think>{A}", f"<tool_call>{A[:35]}", "", [CALL_A]),
    ],
)
def test_reasoning_is_split_from_content(prompt_end, text, reasoning, content, calls):
    assert read_every_way(text, HERMES, prompt_end=prompt_end) == (reasoning, content, calls)


@pytest.mark.parametrize(
    ("row", "thought"), [(GEMMA4, formats.GEMMA4_THOUGHT), (MISTRAL_ARRAY, formats.MISTRAL_THINK), (KIMI_K2, THINK)]
)
def test_a_family_thinks_and_then_calls(row, thought):
    text = f"{thought.opener}\nHm.\n{thought.closer}Wait.{row.write([CALL_A])}"
    assert read_every_way(text, row, thought=thought) == ("Hm.", "Wait.", [CALL_A])
    assert read_every_way(text, row, thought=None)[1].startswith(thought.opener)


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ARGUMENTS = "<|message|>" + json.dumps(CALL_A[1])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"{ANALYSIS}<|channel|>final<|message|>Hi", "Hm.", "Hi", []),
        (f"{ANALYSIS}{ANALYSIS}<|channel|>final <|constrain|>json<|message|>{{}}<|return|>", "Hm.\n\nHm.", "{}", []),
        (f"{ANALYSIS} to=functions.a<|channel|>commentary json{ARGUMENTS}<|call|>", "Hm.", "", [CALL_A]),
        (f"<|channel|>analysis to=functions.a{ARGUMENTS}", "", "", [CALL_A]),
        (
            f"<|channel|>commentary<|message|>First:<|end|><|start|>assistant<|channel|>commentary to=a{ARGUMENTS}",
            "",
            "First:",
            [CALL_A],
        ),
        ("<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", "", []),
        ("<|channel|>commentary to=functions.a<|message|>No JSON", "", "No JSON", []),
        ("<|channel|>final<|message|>Use <|channel|> and <|end|>.<|end|>", "", "Use <|channel|> and <|end|>.", []),
        ("<|channel|>analysis<|message|>Is <|end|> one?<|channel|>final<|message|>Hi", "Is <|end|> one?", "Hi", []),
        (f"{ANALYSIS}<|channel|>finalHi", "Hm.", "Hi", []),
    ],
)
def test_harmony_is_read_by_channel(text, reasoning, content, calls):
    assert read_every_way(text, HARMONY, thought=HARMONY_ANALYSIS) == (reasoning, content, calls)


def test_under_a_grammar_only_its_closer_ends_a_harmony_thought():
    draft = HARMONY.write([CALL_B])
    text = ANALYSIS.replace("Hm.", draft) + HARMONY.write([CALL_A])
    assert read_every_way(text, HARMONY, thought=HARMONY_ANALYSIS, has_grammar=True) == (draft, "", [CALL_A])


def test_harmony_shows_no_headers_without_tools_or_without_reasoning():
    text = f"{ANALYSIS}<|channel|>final<|message|>Hi"
    assert read_every_way(text, HARMONY, thought=HARMONY_ANALYSIS, tools=()) == ("Hm.", "Hi", [])
    assert read_every_way(text, HARMONY, thought=None) == ("", "Hm.\n\nHi", [])


@every_format
def test_any_text_reads_the_same_however_it_is_cut_and_gives_valid_arguments(row):
    rng, thought = random.Random(row.write([CALL_A])), HARMONY_ANALYSIS if row is HARMONY else THINK
    noise = [*row.markers, *row.openers, thought.opener, thought.closer, "```", "\\u", "word", *"{}[](),:\"'\\\n <é"]
    for _ in range(25):
        text = rng.choice(["", thought.opener, "So "]) + row.write([("a", dict(rng.sample(list(HARD.items()), 2)))] * 2)
        for _ in range(rng.randrange(5)):
            place = rng.randrange(len(text) + 1)
            text = text[:place] + rng.choice(noise) + text[place + rng.choice([0, 0, 1, 9]) :]
        options = {"thought": thought, "is_cut": rng.random() < 0.2}
        text = text[: rng.randrange(2 * len(text))]
        whole = read([text], row, **options)
        assert all(read(pieces, row, **options) == whole for pieces in cuts(text, 1)), text
        for _, arguments in whole[2][:-1] if options["is_cut"] else whole[2]:
            assert isinstance(json.loads(arguments), dict), text


@pytest.mark.parametrize(
    ("row", "start", "unit"),
    [
        (HERMES, '<tool_call>{"name": "a", "arguments": {"text": "', "a \\n"),
        (HERMES, '<tool_call>{"arguments": {"x": [', "[1],"),
        (HERMES, "<think>", '<tool_call>{"name'),
        (HERMES, "Hi", " "),
        (QWEN3_CODER, "<function=a><parameter=text>", "</parameter>."),
        (QWEN3_CODER, "<function=a><parameter=other>", "[1, "),
        (HARMONY, "<|channel|>", "word"),
    ],
)
def test_the_cost_of_a_token_does_not_grow_with_the_answer(row, start, unit):
    parser = AnswerParser(row, THINK, TOOLS)

    def calls_for(count):
        calls = []
        # A collection would run other tests' finalizers, and those calls would be counted too.
        gc.disable()
        sys.setprofile(lambda *_: calls.append(None))
        try:
            for _ in range(count):
                parser.feed(unit)
        finally:
            sys.setprofile(None)
            gc.enable()
        return len(calls)

    parser.feed(start + unit * 100)
    early = calls_for(10)
    parser.feed(unit * 500)
    assert calls_for(10) == early
    # A search in C counts as one call, so what it may search has to stay short too.
    assert len(parser._stream._buffer) < 50
