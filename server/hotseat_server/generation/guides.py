"""Structured output: what an answer must match, before it is compiled to a grammar."""

import json
from dataclasses import dataclass, field
from typing import Any

from hotseat_engine.grammars import Kind
from hotseat_server.chat.messages import Conversation
from hotseat_server.http.errors import ApiError

MAX_GRAMMAR_LENGTH = 256 << 10
# Without a bound, a weak model would go on calling until the context is full.
_MAX_FORCED_CALLS = 8

Schema = dict[str, Any]


@dataclass(frozen=True)
class Guide:
    kind: Kind
    text: str
    param: str = field(compare=False)
    """The field to name in an error."""


def check_guide_length(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise ApiError(400, f"{param} is longer than {MAX_GRAMMAR_LENGTH} characters.", param)


def with_layout(schema: Schema, whitespace: str = "", lenient: bool = False) -> Schema:
    """Keeps the JSON on one line by default, since a model that may add white space can go on adding it for ever."""
    layout: Schema = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    if whitespace:
        layout = {"whitespace_pattern": whitespace}
    return {"x-guidance": layout | {"coerce_one_of": True, "lenient": lenient}} | schema


def schema_guide(schema: Schema, param: str, *, strict: bool, whitespace: str = "") -> Guide:
    """Unless it is `strict`, what a grammar cannot hold is passed over. An empty schema stands for any object."""
    return Guide("json_schema", json.dumps(with_layout(schema or {"type": "object"}, whitespace, not strict)), param)


def forced_call_guide(conversation: Conversation) -> Guide | None:
    """Forces calls as bare JSON objects, one to a line. Each schema has its own rule, so that its references hold."""
    if not (tools := conversation.forced_tools()):
        return None
    more_calls = f' ("\\n" call){{0,{_MAX_FORCED_CALLS - 1}}}' if conversation.parallel_tool_calls else ""
    lines = [f"start: call{more_calls}", "call: " + " | ".join(f"call_{number}" for number in range(len(tools)))]
    for number, tool in enumerate(tools):
        schema: Schema = {"type": "object"}
        if "properties" in tool.parameters or not tool.parameters:
            # Arguments that nobody declared are of no use to the function.
            schema["additionalProperties"] = False
        schema = with_layout({**schema, **tool.parameters}, lenient=not tool.strict)
        head = f'{{"name": {json.dumps(tool.name)}, "arguments": '
        lines.append(f'call_{number}: {json.dumps(head)} arguments_{number} "}}"')
        lines.append(f"arguments_{number}: %json {json.dumps(schema)}")
    return Guide("grammar", "\n".join(lines), "tools")
