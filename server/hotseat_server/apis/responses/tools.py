"""The tools of a request. A model knows only functions with flat names, so every kind is offered to it as one."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, Tag

from hotseat_server.chat.messages import ToolDefinition
from hotseat_server.http.body import Fields, Items
from hotseat_server.http.errors import ApiError

MAX_TOOLS = 512
CUSTOM_PARAMETER = "input"
"""A custom tool is offered as a function of one string with this name."""

ToolName = Annotated[str, Field(min_length=1, max_length=256)]
NamespaceName = Annotated[str, Field(max_length=256)]


def flat_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class FunctionToolParam(Fields):
    type: Literal["function"] = "function"
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def definition(self, name: str, preface: str) -> ToolDefinition:
        description = _paragraphs(preface, self.description)
        return ToolDefinition(name=name, description=description, parameters=self.parameters, strict=self.strict)


class CustomToolFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None
    """The model is shown the grammar, and is not held to it."""


class CustomToolParam(Fields):
    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: CustomToolFormat = CustomToolFormat()

    def definition(self, name: str, preface: str) -> ToolDefinition:
        grammar = self.format.definition
        rule = f"The input must match this {self.format.syntax or 'lark'} grammar:\n{grammar}" if grammar else ""
        properties = {CUSTOM_PARAMETER: {"type": "string", "description": "The tool's input, as plain text."}}
        return ToolDefinition(
            name=name,
            description=_paragraphs(preface, self.description, rule),
            parameters={"type": "object", "properties": properties, "required": [CUSTOM_PARAMETER]},
        )


class HostedToolParam(Fields, extra="allow"):
    """A tool that OpenAI runs or defines, such as web_search. It is not offered to the model."""

    type: str


def _tag(tool: Any) -> str:
    kind = (tool.get("type") or "function") if isinstance(tool, dict) else getattr(tool, "type", None)
    return kind.capitalize() if kind in ("function", "custom", "namespace") else "Hosted"


_Function = Annotated[FunctionToolParam, Tag("Function")]
_Custom = Annotated[CustomToolParam, Tag("Custom")]


class NamespaceToolParam(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[FunctionToolParam | CustomToolParam] = Field(max_length=MAX_TOOLS)


ToolParam = Annotated[
    _Function | _Custom | Annotated[NamespaceToolParam, Tag("Namespace")] | Annotated[HostedToolParam, Tag("Hosted")],
    Discriminator(_tag),
]


class ChosenTool(Fields):
    type: str = Field(max_length=64)
    name: str = Field("", max_length=256)
    namespace: NamespaceName = ""


class ToolChoiceParam(ChosenTool):
    """One tool to call, or with the type allowed_tools, the only `tools` that may be called."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenTool] = Field([], max_length=MAX_TOOLS)


class OfferedTool(NamedTuple):
    namespace: str
    name: str
    is_custom: bool


class Toolbox:
    """Of two tools with one name and namespace, the later counts."""

    def __init__(self, tools: Iterable[ToolParam]) -> None:
        self.definitions: dict[str, ToolDefinition] = {}
        self._offered: dict[str, OfferedTool] = {}
        for namespace, preface, tool in _flattened(tools):
            name = flat_name(namespace, tool.name)
            if name in self._offered and self._offered[name].namespace != namespace:
                raise ApiError(400, f"Two tools are both offered to the model as {name}. Rename one.", "tools")
            self._offered[name] = OfferedTool(namespace, tool.name, isinstance(tool, CustomToolParam))
            self.definitions[name] = tool.definition(name, preface)
            if len(self.definitions) > MAX_TOOLS:
                raise ApiError(400, f"A request may have {MAX_TOOLS} tools, with those in namespaces.", "tools")

    def called(self, name: str) -> OfferedTool:
        """The tool that the model means by this name, as the client knows it."""
        return self._offered.get(name) or OfferedTool("", name, False)

    def choose(self, choice: str | ToolChoiceParam) -> dict[str, Any]:
        """The fields of a Conversation that say which tools it may or must call."""
        if isinstance(choice, str):
            return {"tool_choice": choice}
        if choice.type == "allowed_tools":
            allowed = dict.fromkeys(name for tool in choice.tools for name in self._names(tool))
            return {"tool_choice": choice.mode, "allowed_tools": list(allowed)}
        if not (names := self._names(choice)):
            raise ApiError(400, f"tool_choice asks for {choice.type!r}, which this server cannot run.", "tool_choice")
        if len(names) > 1:
            return {"tool_choice": "required", "allowed_tools": names}
        return {"tool_choice": "required", "required_tool": names[0], "parallel_tool_calls": False}

    def _names(self, chosen: ChosenTool) -> list[str]:
        """The flat names of what was chosen. A hosted tool has none, and a namespace may be left out."""
        if chosen.type == "namespace":
            names = [name for name, tool in self._offered.items() if tool.namespace == chosen.name]
        elif chosen.type not in ("function", "custom"):
            return []
        elif (exact := flat_name(chosen.namespace, chosen.name)) in self._offered:
            return [exact]
        else:
            names = [name for name, tool in self._offered.items() if tool.name == chosen.name and not chosen.namespace]
        if not names:
            raise ApiError(400, f"tool_choice names {chosen.name!r}, which is not among the tools.", "tool_choice")
        return names


def _flattened(tools: Iterable[ToolParam]) -> Iterator[tuple[str, str, FunctionToolParam | CustomToolParam]]:
    """Each tool with its namespace. Only the first of a namespace has its description, which may be long."""
    for tool in tools:
        if isinstance(tool, NamespaceToolParam):
            for index, member in enumerate(tool.tools):
                yield tool.name, "" if index else tool.description, member
        elif not isinstance(tool, HostedToolParam):
            yield "", "", tool


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
