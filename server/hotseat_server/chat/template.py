"""Renders a conversation with a model's chat template, and says how to read the answer to it."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hotseat_engine.api.errors import ChatTemplateError, ModelError, RequestError
from hotseat_engine.tokenization.control_tokens import ESCAPE, ControlTokens, unescape
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_engine.tokenization.traits import REASONING_EFFORTS, REASONING_FIELDS, TemplateTraits, probe_template
from hotseat_server.chat.answers.formats import CALL_FORMATS, HARMONY, REASONING_FORMATS
from hotseat_server.chat.answers.layout import CallFormat, ReasoningFormat
from hotseat_server.chat.fit_calls import fit_calls, link_results, write_as_text
from hotseat_server.chat.fit_roles import fit_roles
from hotseat_server.chat.fit_tools import loses_parameters, simplified, tool_fields, with_tools_described
from hotseat_server.chat.messages import ChatMessage, Conversation, PastToolCall, ToolDefinition
from hotseat_server.chat.template_formats import TemplateFormats
from hotseat_spec.settings import ServerSettings

# gpt-oss's template prints any word, but the model knows only these.
_HARMONY_EFFORTS = ("low", "medium", "high")
_THINKING_SWITCHES = ("enable_thinking", "thinking")
# Those of calls and thoughts cannot end a message, except for Harmony's.
_ANSWER_MARKERS = {each for row in (*CALL_FORMATS, *REASONING_FORMATS) for each in row.markers} - set(HARMONY.markers)
_ESCAPE_OF_MARKER = re.compile(f"{ESCAPE}(?={'|'.join(map(re.escape, _ANSWER_MARKERS))})")


class TemplatedChat:
    """A conversation together with the template that applies to it. Making one may run a request's own template."""

    def __init__(self, conversation: Conversation, tokenizer: Tokenizer, settings: ServerSettings) -> None:
        if conversation.template and not settings.trust_request_chat_template:
            problem = "A request may bring a chat_template only if the server has --trust-request-chat-template."
            raise RequestError(problem, "chat_template")
        self.conversation = conversation
        self._tokenizer, self._allows_special_tokens = tokenizer, settings.allow_special_tokens
        self.template = conversation.template or tokenizer.data.template_for(bool(conversation.tools)) or ""
        self._traits = self._find_traits()
        self._formats = TemplateFormats.of(self._traits, settings)
        self.call_format: CallFormat = self._formats.calls
        self._may_call = bool(conversation.tools) and conversation.tool_choice != "none"
        self.reasoning_format: ReasoningFormat | None = self._formats.reasoning

    def marker_tokens(self) -> list[int]:
        """The tokens that the parsers must see in the text, although the tokenizer may count them as special."""
        markers = list(self.reasoning_format.markers if self.reasoning_format else ())
        # In Harmony, even a plain answer has a header.
        if self._may_call or self.call_format is HARMONY:
            markers += self.call_format.markers
        tokens = map(self._tokenizer.backend.token_to_id, dict.fromkeys(markers))
        return [token for token in tokens if token is not None]

    def render(self) -> str:
        """The text for the tokenizer, in which untrusted text that looks like a control token is escaped.

        Raises RequestError for what the client got wrong, and ModelError for a fault of the model's template.
        """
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
            if asked and asked[-1] not in unescape(text):
                raise ModelError("BadTokenizer", fault)
        return text

    def _find_traits(self) -> TemplateTraits:
        if not self.template:
            return TemplateTraits()
        traits = self._tokenizer.data.traits_of(self.template)
        documents, given = self.conversation.documents, self.conversation.template_variables
        if traits.tools_sample or not (documents or given):
            return traits

        # The template may render nothing without the request's documents or variables.
        def render(messages: list[dict[str, Any]], variables: Mapping[str, Any] = {}, **options: Any) -> str:
            options |= {"template": self.template, "documents": documents, "variables": {**given, **variables}}
            return self._tokenizer.render(messages, **options)

        return probe_template(render)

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
        conversation = replace(conversation, messages=list(link_results(conversation.messages, self._formats)))
        if not self._allows_special_tokens:
            conversation = _escaped(conversation, self._tokenizer.control_tokens)
        render = functools.partial(
            self._tokenizer.render,
            [_message_fields(message, self._traits) for message in self._fitted_messages(conversation)],
            template=self.template,
            documents=conversation.documents,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            variables={**self._reasoning_variables(conversation), **conversation.template_variables},
        )
        # A template that refuses any tools has had them described in the messages.
        offered = conversation.tools if self._traits.tools_sample else ()
        tools = [simplified(tool) if loses_parameters(tool, self._traits) else tool for tool in offered]
        try:
            return render(tools=[tool_fields(tool) for tool in tools] or None)
        except RequestError:
            # Each tool is judged by itself, so that the same tools are written in the same way on every turn.
            taken = [tool if self._takes(tool) else simplified(tool) for tool in tools]
            if taken == tools:
                raise
        return render(tools=[tool_fields(tool) for tool in taken])

    def _fitted_messages(self, conversation: Conversation) -> Sequence[ChatMessage]:
        traits, messages = self._traits, list(write_as_text(conversation.messages, self._formats))
        if self._may_call and (traits.tools_in_system or not traits.tools):
            messages = with_tools_described(messages, conversation.tools, traits, self.call_format)
        return list(fit_calls(fit_roles(messages, traits, has_tools=bool(conversation.tools)), traits))

    def _takes(self, tool: ToolDefinition) -> bool:
        messages = [
            {"role": role, "content": "a"} for role in ("system", "user") if role == "user" or self._traits.system
        ]
        try:
            self._tokenizer.render(messages, template=self.template, tools=[tool_fields(tool)])
        except RequestError:
            return False
        return True

    def _reasoning_variables(self, conversation: Conversation) -> dict[str, Any]:
        if (effort := conversation.reasoning_effort) is None:
            return {}
        given = conversation.template_variables
        thinks = next((given[name] for name in _THINKING_SWITCHES if name in given), effort != "none")
        known = _HARMONY_EFFORTS if self._formats.detected is HARMONY else self._traits.efforts
        return {"reasoning_effort": _nearest_effort(effort, known), **dict.fromkeys(_THINKING_SWITCHES, thinks)}


def _nearest_effort(effort: str, known: Sequence[str]) -> str:
    if effort in known or effort not in REASONING_EFFORTS:
        return effort
    # A request for a little reasoning is better served by much than by none.
    rank = REASONING_EFFORTS.index
    return min(known, key=lambda each: (each == "none", abs(rank(each) - rank(effort))))


def _escaped(conversation: Conversation, controls: ControlTokens) -> Conversation:
    """Escapes all but the application's own text, which is the system's and that of an answer to be continued."""
    data = controls.escape_data
    last = len(conversation.messages) - 1 if conversation.continue_final_message else None

    def escaped(message: ChatMessage, is_continued: bool) -> ChatMessage:
        calls = [
            PastToolCall(id=data(call.id), name=data(call.name), arguments=data(call.arguments))
            for call in message.tool_calls
        ]
        if message.role == "system" or (message.role == "assistant" and is_continued):
            return replace(message, tool_calls=calls) if calls else message
        if message.role == "assistant":
            # A model may have quoted a user or a tool.
            content = _ESCAPE_OF_MARKER.sub("", data(message.content))
            return replace(message, content=content, reasoning=data(message.reasoning), tool_calls=calls)
        return ChatMessage(
            role=message.role,
            content=controls.escape(message.content),
            tool_calls=calls,
            tool_call_id=data(message.tool_call_id),
            reasoning=controls.escape(message.reasoning),
            extra=controls.escape_message(message.extra),
        )

    tools = [
        replace(tool, name=data(tool.name), description=data(tool.description), parameters=data(tool.parameters))
        for tool in conversation.tools
    ]
    messages = [escaped(message, at == last) for at, message in enumerate(conversation.messages)]
    return replace(conversation, messages=messages, tools=tools, documents=data(conversation.documents))


def _message_fields(message: ChatMessage, traits: TemplateTraits) -> dict[str, Any]:
    fields: dict[str, Any] = {**message.extra, "role": message.role, "content": message.content}
    # Templates test whether the others are defined, so an empty one must be left out.
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        fields["tool_calls"] = [_call_fields(call, traits) for call in message.tool_calls]
        if traits.null_content and not message.content:
            fields["content"] = None
    if message.reasoning and traits.reasoning == "part" and message.role == "assistant":
        parts = [{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": message.content}]
        fields["content"] = parts
    elif message.reasoning:
        fields |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
    return fields


def _call_fields(call: PastToolCall, traits: TemplateTraits) -> dict[str, Any]:
    is_encoded = traits.json_arguments and isinstance(call.arguments, Mapping)
    arguments = json.dumps(call.arguments, ensure_ascii=False) if is_encoded else call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
