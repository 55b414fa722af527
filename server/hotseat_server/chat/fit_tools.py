"""Fits the definitions of tools to a template, or describes them in the system message for one that ignores them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hotseat_engine.tokenization.traits import TemplateTraits
from hotseat_server.chat.answers.layout import CallFormat
from hotseat_server.chat.messages import ChatMessage, ToolDefinition

# Gemma 4's template leaves out a parameter that has one of these names.
_KEYWORDS = frozenset(("description", "type", "properties", "required", "nullable"))
_TYPES = ("string", "integer", "number", "boolean", "array", "object")
# This is close to the prompt in SmolLM2's model card. Without its last line, even a greeting gets a call.
_NOTICE = """You have access to the following tools:
<tools>{tools}</tools>

Make one or more function calls whenever they can help with the request. To call a function, the output MUST strictly \
adhere to the following format, and NO other text MUST be included:
{example}
If no function call is needed, answer in plain words."""


def tool_fields(tool: ToolDefinition) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def with_tools_described(
    messages: Sequence[ChatMessage], tools: Sequence[ToolDefinition], traits: TemplateTraits, call_format: CallFormat
) -> list[ChatMessage]:
    has_system = bool(messages) and messages[0].role == "system"
    system, rest = (messages[0], messages[1:]) if has_system else (ChatMessage(role="system"), messages)
    if traits.tools_in_system:
        functions = json.dumps([tool_fields(tool)["function"] for tool in tools], ensure_ascii=False)
        return [replace(system, extra={"tools": functions, **system.extra}), *rest]
    notice = _NOTICE.format(
        tools=json.dumps([tool_fields(tool) for tool in tools], ensure_ascii=False),
        example=call_format.write([("function_name", {"parameter_name": "value"})]),
    )
    return [replace(system, content="\n\n".join(filter(None, [system.content, notice]))), *rest]


def loses_parameters(tool: ToolDefinition, traits: TemplateTraits) -> bool:
    """Whether a template that writes schemas in a notation of its own would leave some of this one out."""
    if traits.schema_references and traits.keywords_as_parameters:
        return False
    for part in _objects_in(tool.parameters):
        if "$ref" in part and not traits.schema_references:
            return True
        names = part.get("properties")
        if isinstance(names, Mapping) and _KEYWORDS & names.keys() and not traits.keywords_as_parameters:
            return True
    return False


def simplified(tool: ToolDefinition) -> ToolDefinition:
    """The tool with a flat schema that any template takes. Its description then has the whole schema."""
    given, required = tool.parameters.get("properties"), tool.parameters.get("required")
    properties = {name: _flat(schema) for name, schema in given.items()} if isinstance(given, Mapping) else {}
    names = [name for name in required if isinstance(name, str)] if isinstance(required, list) else []
    whole = f"The JSON schema of its parameters is {json.dumps(tool.parameters, ensure_ascii=False)}"
    return replace(
        tool,
        description=f"{tool.description} {whole}".lstrip(),
        parameters={"type": "object", "properties": properties, "required": names},
    )


def _flat(schema: Any) -> dict[str, Any]:
    # The first type that is named is that of the value, or of a union's first member.
    named = (part.get("type", "object" if "$ref" in part else None) for part in _objects_in(schema))
    kinds = (kind for each in named for kind in (each if isinstance(each, list) else [each]) if kind in _TYPES)
    description = schema.get("description") if isinstance(schema, Mapping) else None
    return {"type": next(kinds, "string"), "description": description if isinstance(description, str) else ""}


def _objects_in(value: Any) -> Iterator[Mapping[str, Any]]:
    """Outer objects come first."""
    queue = [value]
    for each in queue:
        if isinstance(each, Mapping):
            yield each
            queue += each.values()
        elif isinstance(each, list):
            queue += each
