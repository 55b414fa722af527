"""Renders a conversation with a model's chat template, and says how to read the answer to it."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hotseat_engine.api.errors import ChatTemplateError, ModelError, RequestError
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.chat.formats import FORCED_CALL_FORMAT, ToolCallFormat, detect_tool_call_format
from hotseat_server.chat.messages import ChatMessage, Conversation, ToolDefinition
from hotseat_server.chat.reasoning import THINK_CLOSER, THINK_OPENER
from hotseat_spec.settings import ServerSettings


class TemplatedChat:
    """A conversation together with the template that applies to it."""

    def __init__(self, conversation: Conversation, tokenizer: Tokenizer, settings: ServerSettings) -> None:
        if conversation.template and not settings.trust_request_chat_template:
            problem = "A request may bring a chat_template only if the server has --trust-request-chat-template."
            raise RequestError(problem, "chat_template")
        self.conversation = conversation
        self._tokenizer = tokenizer
        self._template = conversation.template or tokenizer.data.template_for(bool(conversation.tools)) or ""
        self.template_format = detect_tool_call_format(self._template, settings.tool_call_parser)
        """How the template writes earlier tool calls."""

    def answer_format(self) -> ToolCallFormat | None:
        """How the answer writes its tool calls, or None if it may make none."""
        if self.conversation.forced_tools():
            return FORCED_CALL_FORMAT
        return self.template_format if self.conversation.tools and self.conversation.tool_choice != "none" else None

    def marker_tokens(self) -> list[int]:
        """The tokens that the parsers must see in the text, although the tokenizer may count them as special."""
        markers = [THINK_OPENER, THINK_CLOSER]
        if call_format := self.answer_format():
            markers += [call_format.opener, call_format.closer]
        tokens = (self._tokenizer.backend.token_to_id(marker) for marker in markers if marker)
        return [token for token in tokens if token is not None]

    def render(self) -> str:
        """Raises RequestError for what the client got wrong, and ModelError for a fault of the model's template."""
        try:
            text = self._render(self.conversation)
        except ChatTemplateError as error:
            if self.conversation.template or self._renders_when_plain():
                raise RequestError(str(error), "messages") from None
            raise ModelError(
                "BadTokenizer", f"{error} The model's template is at fault, and not the request."
            ) from None
        # A template that failed its samples may yet suit this request, unless it has quietly dropped what was asked.
        if (fault := self._tokenizer.data.template_fault) and not self.conversation.template:
            asked = [message.content.strip() for message in self.conversation.messages if message.role == "user"]
            if asked and asked[-1] not in text:
                raise ModelError("BadTokenizer", fault)
        return text

    def _renders_when_plain(self) -> bool:
        """Whether the template works without the values that a client may give in any shape."""
        messages = [
            replace(
                message,
                extra={},
                tool_calls=[replace(call, arguments={}) for call in message.tool_calls],
            )
            for message in self.conversation.messages
        ]
        tools = [replace(tool, parameters={}) for tool in self.conversation.tools]
        try:
            self._render(Conversation(messages=messages, tools=tools, tool_choice=self.conversation.tool_choice))
        except RequestError as error:
            return not isinstance(error, ChatTemplateError)
        return True

    def _render(self, conversation: Conversation) -> str:
        if conversation.continue_final_message and conversation.add_generation_prompt:
            problem = "continue_final_message and add_generation_prompt cannot both be true."
            raise RequestError(problem, "continue_final_message")
        messages = [_message_fields(message, self.template_format.id_length) for message in conversation.messages]
        if self.template_format.one_call_per_message:
            messages = [part for message in messages for part in _with_one_call_each(message)]
        tools = [_tool_fields(tool) for tool in conversation.tools]
        if not re.search(r"\btools\b", self._template):
            offered = tools if conversation.tool_choice != "none" else []
            messages = _inline_tools(messages, offered, self.answer_format() or self.template_format)
        return self._tokenizer.render(
            messages,
            template=self._template,
            tools=tools or None,
            documents=conversation.documents,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            variables=conversation.template_variables,
        )


def _message_fields(message: ChatMessage, id_length: int | None) -> dict[str, Any]:
    def fitted(call_id: str) -> str:
        return call_id[-id_length:].rjust(id_length, "0") if id_length else call_id

    fields: dict[str, Any] = {**message.extra, "role": message.role, "content": message.content}
    # Templates test whether these two are defined, so an empty one must be left out.
    if message.tool_call_id:
        fields["tool_call_id"] = fitted(message.tool_call_id)
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": fitted(call.id), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return fields


def _tool_fields(tool: ToolDefinition) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _with_one_call_each(message: dict[str, Any]) -> list[dict[str, Any]]:
    first, *others = message.get("tool_calls") or [None]
    if not others:
        return [message]
    return [message | {"tool_calls": [first]}, *(message | {"content": "", "tool_calls": [call]} for call in others)]


def _inline_tools(
    messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]], call_format: ToolCallFormat
) -> list[dict[str, Any]]:
    """Writes tools, calls and results into the text of the messages, for a chat template that ignores tools."""
    plain: list[dict[str, Any]] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
            text = "\n".join(filter(None, [message["content"], *map(call_format.write, calls)]))
            plain.append({name: value for name, value in message.items() if name != "tool_calls"} | {"content": text})
    if not tools:
        return plain
    described = [json.dumps(tool, ensure_ascii=False) for tool in tools]
    example = call_format.write('{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}')
    notice = "\n".join(["You can call these functions:", *described, "To call one, answer in this form:", example])
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{notice}"}, *plain[1:]]
    return [{"role": "system", "content": notice}, *plain]
