"""Tools as a request gives them, the grammar that forces a call, and words for a template that knows no tools."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, field_validator

from hotseat_server.apis.openai.calls import CallFormat
from hotseat_server.generation.guides import with_layout
from hotseat_server.http.body import Fields, parse_object
from hotseat_server.http.errors import ApiError

# A weak model would go on calling until the context is full.
_MOST_FORCED_CALLS = 8


class Name(Fields):
    name: str = Field(min_length=1, max_length=256)


class Function(Name):
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return {"name": self.name, "description": self.description, "parameters": parameters}


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: Name


class CalledFunction(Name):
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        """Templates want the object, and clients send its text. What a model got wrong stays as it wrote it."""
        try:
            return parse_object(arguments.encode() or b"{}") if isinstance(arguments, str) else arguments
        except ApiError:
            return arguments


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


def forcing_grammar(tools: Sequence[Tool], several: bool) -> str:
    """Calls as plain JSON objects, one to a line. Each schema stands alone, so that its references hold."""
    lines = ['start: call ("\\n" call){0,%d}' % (_MOST_FORCED_CALLS - 1) if several else "start: call"]  # noqa: UP031
    lines.append("call: " + " | ".join(f"call_{number}" for number in range(len(tools))))
    for number, tool in enumerate(tools):
        function = tool.function
        # Arguments that nobody declared are of no use to the function.
        closed = (
            {"additionalProperties": False} if "properties" in function.parameters or not function.parameters else {}
        )
        schema = with_layout({"type": "object"} | closed | function.parameters, lenient=not function.strict)
        head = f'{{"name": {json.dumps(function.name)}, "arguments": '
        lines.append(f'call_{number}: {json.dumps(head)} arguments_{number} "}}"')
        lines.append(f"arguments_{number}: %json {json.dumps(schema)}")
    return "\n".join(lines)


def in_plain_words(messages: list[dict[str, Any]], tools: Sequence[str], form: CallFormat) -> list[dict[str, Any]]:
    """The same chat with the tools, the calls and their results written into the messages' text."""
    plain: list[dict[str, Any]] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
            text = "\n".join(filter(None, [message["content"], *map(form.write, calls)]))
            plain.append({name: value for name, value in message.items() if name != "tool_calls"} | {"content": text})
    if not tools:
        return plain
    example = form.write('{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}')
    notice = "\n".join(["You can call these functions:", *tools, "To call one, answer in this form:", example])
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{notice}"}, *plain[1:]]
    return [{"role": "system", "content": notice}, *plain]
