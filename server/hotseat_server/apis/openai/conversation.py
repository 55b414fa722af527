"""A chat's messages and tools, and the prompt that they make."""

import json
import re
from typing import Any, Literal

from pydantic import Field, field_validator

from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.apis.openai.calls import FORMATS, detect_format
from hotseat_server.apis.openai.tools import NamedTool, Tool, ToolCall, in_plain_words
from hotseat_server.http.body import Body, Fields, Items
from hotseat_server.http.errors import ApiError
from hotseat_spec.settings import ServerSettings

MAX_MESSAGES = 16_384
MAX_TOOLS = 512


class Message(Fields, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
        for part, text in zip(content, texts, strict=True):
            if not isinstance(text, str):
                kind = part.get("type") if isinstance(part, dict) else part
                raise ValueError(f"only parts of type text are supported, since the model reads no {kind!s:.40}")
        return "\n".join(map(str, texts))

    def for_template(self, id_length: int | None) -> dict[str, Any]:
        def shortened(name: str) -> str:
            return name[-id_length:].rjust(id_length, "0") if id_length else name

        fields: dict[str, Any] = {"role": "system" if self.role == "developer" else self.role, "content": self.content}
        # Templates ask whether these are there, not whether they are empty.
        if self.tool_call_id:
            fields["tool_call_id"] = shortened(self.tool_call_id)
        if self.tool_calls:
            fields["tool_calls"] = [
                {"id": shortened(call.id), "type": "function", "function": call.function.model_dump()}
                for call in self.tool_calls
            ]
        return (self.model_extra or {}) | fields


class Conversation(Body):
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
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

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)

    def forced_tools(self) -> list[Tool]:
        """Those of which the answer must call one."""
        if isinstance(self.tool_choice, NamedTool):
            name = self.tool_choice.function.name
            if not (named := [tool for tool in self.tools if tool.function.name == name]):
                raise ApiError(400, f"tool_choice names {name}, which is not among the tools.", "tool_choice")
            return named[:1]
        if self.tool_choice == "required" and not self.tools:
            raise ApiError(400, "tool_choice is required, but there are no tools.", "tool_choice")
        return self.tools if self.tool_choice == "required" else []

    def template(self, tokenizer: Tokenizer) -> str:
        return self.chat_template or tokenizer.data.template_for(bool(self.tools)) or ""

    def render(self, tokenizer: Tokenizer, settings: ServerSettings) -> str:
        if self.chat_template and not settings.trust_request_chat_template:
            problem = "A request may bring a chat_template only if the server has --trust-request-chat-template."
            raise ApiError(400, problem, "chat_template")
        if self.continue_final_message and self.starts_a_message:
            problem = "continue_final_message and add_generation_prompt cannot both be true."
            raise ApiError(400, problem, "continue_final_message")
        template = self.template(tokenizer)
        call_format = detect_format(template, settings.tool_call_parser)
        messages = [message.for_template(call_format.id_length) for message in self.messages]
        if call_format.one_to_a_message:
            messages = [part for message in messages for part in _with_one_call_each(message)]
        tools = [{"type": "function", "function": tool.function.for_template()} for tool in self.tools]
        if not re.search(r"\btools\b", template):
            described = [json.dumps(tool, ensure_ascii=False) for tool in tools if self.tool_choice != "none"]
            messages = in_plain_words(
                messages, described, FORMATS["llama3_json"] if self.forced_tools() else call_format
            )
        return tokenizer.render(
            messages,
            template=template,
            tools=tools or None,
            documents=self.documents,
            add_generation_prompt=self.starts_a_message,
            continue_final_message=self.continue_final_message,
            variables=self.chat_template_kwargs,
        )


def _with_one_call_each(message: dict[str, Any]) -> list[dict[str, Any]]:
    first, *others = message.get("tool_calls") or [None]
    if not others:
        return [message]
    return [message | {"tool_calls": [first]}, *(message | {"content": "", "tool_calls": [call]} for call in others)]
