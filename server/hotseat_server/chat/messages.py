"""A conversation and its tools, in the form that every dialect parses to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hotseat_engine.api.errors import RequestError

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, kw_only=True)
class ToolDefinition:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    """A JSON schema."""
    strict: bool = False
    """Refuse a schema that cannot be enforced in full, rather than ignore its unsupported keywords."""


@dataclass(frozen=True, kw_only=True)
class PastToolCall:
    """A call in an earlier assistant message."""

    id: str
    name: str
    arguments: Any
    """An object, or the model's own text if that was not valid JSON."""


@dataclass(frozen=True, kw_only=True)
class ChatMessage:
    role: Role
    content: str = ""
    tool_calls: Sequence[PastToolCall] = ()
    tool_call_id: str = ""
    """The call that a tool message answers."""
    reasoning: str = ""
    """What the assistant thought before this message."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other fields that a template may read, such as `name`."""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[ChatMessage]
    tools: Sequence[ToolDefinition] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    required_tool: str | None = None
    """With a `tool_choice` of "required", the one tool that the answer must call."""
    allowed_tools: Sequence[str] | None = None
    """The names of the only tools that the answer may call. The prompt still shows all, and so keeps its prefix."""
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    """Such as none, low or high. none turns reasoning off, where the template can."""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: list[dict[str, Any]] | None = None
    template: str | None = None
    """The request's own chat template, in place of the model's."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    def forced_tools(self) -> Sequence[ToolDefinition]:
        """The tools of which the answer must call one. It is empty if the model is free not to call any."""
        if self.tool_choice != "required":
            return ()
        if self.required_tool is None:
            if not self.tools:
                raise RequestError("tool_choice is required, but there are no tools.", "tool_choice")
            return self.tools
        if not (named := [tool for tool in self.tools if tool.name == self.required_tool]):
            raise RequestError(f"tool_choice names {self.required_tool}, which is not among the tools.", "tool_choice")
        return named[:1]

    def callable_tools(self) -> Sequence[ToolDefinition]:
        """The tools that the answer may call. Raises RequestError for a choice that cannot be met."""
        if self.tool_choice == "none":
            return ()
        tools = self.forced_tools() or self.tools
        if self.allowed_tools is None:
            return tools
        allowed = set(self.allowed_tools)
        if unknown := allowed.difference(tool.name for tool in self.tools):
            raise RequestError(f"tool_choice allows {min(unknown)}, which is not among the tools.", "tool_choice")
        tools = [tool for tool in tools if tool.name in allowed]
        if not tools and self.tool_choice == "required":
            raise RequestError("tool_choice requires a call, but allows no tool.", "tool_choice")
        return tools
