"""Tool calls and reasoning, as models write them, in every way of cutting the text."""

import random

import pytest

from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData
from hotseat_server.chat.formats import TOOL_CALL_FORMATS, detect_tool_call_format
from hotseat_server.chat.messages import ChatMessage, Conversation, PastToolCall
from hotseat_server.chat.reasoning import ReasoningParser
from hotseat_server.chat.template import TemplatedChat
from hotseat_server.chat.tool_calls import ParsedCall, ToolCallParser
from hotseat_spec.settings import ServerSettings
from tests.support.models import byte_tokenizer

A = '{"name": "a", "arguments": {"x": "</tool_call> }", "y": 1e999}}'
CALL_A, CALL_B = ParsedCall("a", '{"x": "</tool_call> }", "y": 1e999}'), ParsedCall("b", "{}")


def cuts(text):
    rng = random.Random(0)
    yield from ([text], list(text))
    for _ in range(30):
        places = sorted(rng.choices(range(len(text) + 1), k=4))
        yield [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>\n{A}\n</tool_call>", "", [CALL_A]),
        (
            "hermes",
            f'Sure.\n<tool_call>{A}</tool_call>\n<tool_call>{{"name": "b"}}</tool_call>\n',
            "Sure.",
            [CALL_A, CALL_B],
        ),
        ("hermes", f"<tool_call>\n{A}\n</tool_", "", [CALL_A]),
        ("hermes", f"One <tool_call>{A}</tool_call> two", "One two", [CALL_A]),
        ("hermes", '<tool_call>{"name": "b", "arguments": "{}"}</tool_call>', "", [CALL_B]),
        ("hermes", '<tool_call>{"name": "b", "arguments": null}</tool_call>', "", [CALL_B]),
        ("hermes", f"Use the <tool_call> tag. <tool_call>{A}</tool_call>", "Use the <tool_call> tag.", [CALL_A]),
        ("hermes", f"<tool_call>{{oops}}</tool_call><tool_call>{A}", "<tool_call>{oops}</tool_call>", [CALL_A]),
        ("llama3_json", A.replace("arguments", "parameters"), "", [CALL_A]),
        ("llama3_json", f'<|python_tag|>{A}; {{"name": "b", "parameters": {{}}}}', "", [CALL_A, CALL_B]),
        ("llama3_json", f"\n{A}\n{A}", "", [CALL_A, CALL_A]),
        ("mistral", f'[TOOL_CALLS] [{A}, {{"name": "b", "arguments": {{}}}}]', "", [CALL_A, CALL_B]),
        ("mistral", f"Well[TOOL_CALLS]a[ARGS]{CALL_A.arguments}[TOOL_CALLS]b{{}}", "Well", [CALL_A, CALL_B]),
    ],
)
def test_calls_are_found(name, text, content, calls):
    for pieces in cuts(text):
        parser = ToolCallParser(TOOL_CALL_FORMATS[name], {"a", "b"})
        parts = [part for piece in pieces for part in parser.feed(piece)]
        assert [part for part in parts if isinstance(part, ParsedCall)] == calls
        assert "".join(part for part in parts if isinstance(part, str)) + parser.finish() == content


@pytest.mark.parametrize("name", TOOL_CALL_FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        " Plain <tool text [TOOL \n",
        '{"name": "Ada", "age": 36} is JSON',
        f"Not at the start: {A}",
        '<tool_call>{"name": "a", "arguments": {"cut',
        "<tool_call>nonsense</tool_call> more",
        '[TOOL_CALLS][1, 2] <tool_call>{"name": 5}</tool_call> <|python_tag|>print(1)',
        '<tool_call>{"name": "a", "arguments": {"x": NaN}}',
    ],
)
def test_text_that_is_not_a_call_comes_out_whole(name, text):
    for pieces in cuts(text):
        parser = ToolCallParser(TOOL_CALL_FORMATS[name], {"a", "b"})
        assert "".join(part for piece in pieces for part in parser.feed(piece)) + parser.finish() == text


def test_plain_text_is_not_held_back():
    assert ToolCallParser(TOOL_CALL_FORMATS["hermes"], ()).feed("a < b <tool") == ["a < b"]
    broken = '<tool_call>{"name" "a string where a colon must be'
    assert "".join(ToolCallParser(TOOL_CALL_FORMATS["hermes"], ()).feed(broken)) == broken


def test_a_template_that_takes_one_call_per_message_gets_them_split():
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{{ m.tool_calls and m.tool_calls[0] }}{% endfor %}"
    tokenizer = Tokenizer(TokenizerData(byte_tokenizer().to_str(), template, {}), 100)
    message = ChatMessage(role="assistant", content="Hm", tool_calls=[PastToolCall(id="", name="a", arguments={})] * 2)
    assert TemplatedChat(Conversation(messages=[message]), tokenizer, ServerSettings()).render().count("'name'") == 2


def test_the_format_is_detected_from_the_template_unless_it_is_set():
    names = {"<tool_call>": "hermes", "<|start_header_id|>x": "llama3_json", "[TOOL_CALLS]": "mistral", "": "hermes"}
    for template, name in names.items():
        assert detect_tool_call_format(template, "auto") == TOOL_CALL_FORMATS[name]
    assert detect_tool_call_format("<tool_call>", "mistral") == TOOL_CALL_FORMATS["mistral"]


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("", "\n<think>\nIs it </b>?\n\nYes.\n</think>\n\nIt is. ", "Is it </b>?\n\nYes.", "It is. "),
        ("", "<think>\n\n</think>\n\nHi", "", "Hi"),
        ("", "<think>cut </thi", "cut </thi", ""),
        ("", " <thing> <think>no</think>", "", " <thing> <think>no</think>"),
        ("", " <thi", "", " <thi"),
        ("assistant\n<think>\n", "Hm.</think>Hi", "Hm.", "Hi"),
        ("assistant\n<think>\n\n</think>\n\n", "Hi", "", "Hi"),
    ],
)
def test_reasoning_is_split_from_content(prompt, text, reasoning, content):
    for pieces in cuts(text):
        parser = ReasoningParser(prompt)
        parts = [*map(parser.feed, pieces), parser.finish()]
        assert tuple(map("".join, zip(*parts, strict=True))) == (reasoning, content)
