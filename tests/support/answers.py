"""Reads a model's text with the answer parser, whole and cut up."""

import json
import random

from hotseat_server.chat.answers.formats import THINK
from hotseat_server.chat.answers.parser import AnswerParser
from hotseat_server.chat.messages import ToolDefinition

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "zip": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "on": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "tree": {"$ref": "#/$defs/Tree"},
        "list": {"type": "array", "items": {"type": "string"}},
    },
    "$defs": {"Tree": {"type": "object"}},
}
TOOLS = [ToolDefinition(name="a", parameters=SCHEMA), ToolDefinition(name="b")]
HARD = {
    "text": '\n  Grü, 世 🌍\n"q" \'s\' C:\\new \\u0041 </tool_call> <tool_call>{"x": [1,]} </parameter> ``` [ARGS]\n',
    "zip": "01234",
    "count": -12,
    "ratio": 2.5e-09,
    "on": True,
    "note": None,
    "tree": {"deep": {"n": "7", "empty": {}, "tags": ["</arg_value>", "</function>", None, False, [1.5]]}},
    "list": ["", "1"],
}


def read(pieces, call_format, *, thought=THINK, tools=TOOLS, is_cut=False, **options):
    """The reasoning, the text, and each call's name with the text of its arguments."""
    parser, found, calls = AnswerParser(call_format, thought, tools, **options), {"reasoning": "", "text": ""}, []
    for kind, text in [part for piece in pieces for part in parser.feed(piece)] + parser.finish(is_cut=is_cut):
        if kind == "name":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + text)
        else:
            found[kind] += text
    return found["reasoning"], found["text"], calls


def cuts(text, count=3):
    """One character at a time, which splits the text at every place, and then some longer pieces."""
    rng = random.Random(text)
    yield text
    for _ in range(count):
        places = sorted(rng.choices(range(len(text) + 1), k=len(text) // 6 + 1))
        yield [text[start:end] for start, end in zip([0, *places], [*places, None], strict=True)]


def read_every_way(text, call_format, **options):
    """As `read`, with decoded arguments, after checking that cutting the text changes nothing."""
    reasoning, content, calls = whole = read([text], call_format, **options)
    for pieces in cuts(text):
        assert read(pieces, call_format, **options) == whole, pieces
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]
