"""Messages and tools as OpenAI's clients send them, and the neutral conversation that they stand for."""

from typing import Any, Literal

from pydantic import Field, field_validator

from hotseat_server.apis.common.openai_shapes import Text, parse_arguments
from hotseat_server.chat.messages import ChatMessage, Conversation, PastToolCall, ToolDefinition
from hotseat_server.http.body import Body, Fields, Items

MAX_MESSAGES = 16_384
MAX_TOOLS = 512


class Name(Fields):
    name: str = Field(min_length=1, max_length=256)


class Function(Name):
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: Name


class ToolSubset(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class CalledFunction(Name):
    arguments: Any = {}

    @field_validator("arguments")
    @classmethod
    def _as_object(cls, arguments: Any) -> Any:
        return parse_arguments(arguments) if isinstance(arguments, str) else arguments


class ToolCall(Fields):
    id: str = ""
    function: CalledFunction


class Message(Fields, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    reasoning: Any = ""
    reasoning_content: Any = ""
    """What the assistant thought, under either name. Anything but text is ignored."""

    def neutral(self) -> ChatMessage:
        thoughts = (self.reasoning_content, self.reasoning)
        return ChatMessage(
            role="system" if self.role == "developer" else self.role,
            content=self.content,
            tool_calls=[
                PastToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
                for call in self.tool_calls
            ],
            tool_call_id=self.tool_call_id,
            reasoning=next((each for each in thoughts if each and isinstance(each, str)), ""),
            extra=self.model_extra or {},
        )


class ChatFields(Body):
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, max_length=32)
    """Such as none, low or high. It goes to the chat template."""
    add_generation_prompt: bool | None = None
    """True, unless continue_final_message is."""
    continue_final_message: bool = False
    documents: Items[dict[str, Any]] | None = None
    chat_template: str | None = Field(None, max_length=1 << 17)
    """Only where the server allows it."""
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def starts_a_message(self) -> bool:
        return not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt

    def conversation(self) -> Conversation:
        choice, allowed = self.tool_choice, None
        if isinstance(choice, AllowedTools):
            allowed = [tool.function.name for tool in choice.allowed_tools.tools]
            choice = choice.allowed_tools.mode
        return Conversation(
            messages=[message.neutral() for message in self.messages],
            tools=[ToolDefinition(**dict(tool.function)) for tool in self.tools],
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            required_tool=choice.function.name if isinstance(choice, NamedTool) else None,
            allowed_tools=allowed,
            reasoning_effort=self.reasoning_effort or None,
            parallel_tool_calls=self.parallel_tool_calls and not isinstance(choice, NamedTool),
            add_generation_prompt=self.starts_a_message,
            continue_final_message=self.continue_final_message,
            documents=self.documents,
            template=self.chat_template,
            template_variables=self.chat_template_kwargs,
        )
