"""The body of a request for a response, and the plain request that it parses to."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, field_validator

from hotseat_engine.api.params import MAX_LOGPROBS
from hotseat_server.apis.common.generation_body import GenerationBody
from hotseat_server.apis.common.openai_shapes import Unsupported
from hotseat_server.apis.responses.history import Item, to_messages
from hotseat_server.apis.responses.inputs import AdditionalToolsItem, InputItem
from hotseat_server.apis.responses.tools import MAX_TOOLS, Toolbox, ToolChoiceParam, ToolParam
from hotseat_server.chat.messages import Conversation
from hotseat_server.generation.guides import Guide, Schema, schema_guide
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.http.body import MAX_BODY_BYTES, Fields, Items, aliased
from hotseat_server.http.errors import ApiError

MAX_ITEMS = 16_384
CONTEXT_FULL = "context_length_exceeded"
_ITEM_BYTES = len('{"role":"user","content":""},')
_ECHOED = {"instructions", "tools", "parallel_tool_calls", "reasoning", "text", "metadata", "temperature", "top_p"}


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    definition: Schema | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(Fields):
    format: TextFormat = TextFormat()


class ReasoningOptions(Fields):
    effort: str | None = Field(None, max_length=32)
    """Such as none, low or high. It goes to the chat template."""


class ResponseRequest(GenerationBody):
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {
        **GenerationBody.FIELD_NAMES,
        "prompt": "input",
        "messages": "input",
        "logprobs": "top_logprobs",
    }

    input: Items[InputItem] = Field([], max_length=MAX_ITEMS)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: Items[ToolParam] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoiceParam = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    max_tokens: int | None = aliased("max_output_tokens", "max_tokens")
    include: Items[str] = Field([], max_length=64)
    """Only message.output_text.logprobs adds anything."""
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    n: int = Field(1, ge=1, le=1)
    background: Unsupported = None
    conversation: Unsupported = None
    prompt: Unsupported = None

    _items: Sequence[Item] = PrivateAttr(())
    _echo: bytes = PrivateAttr(b"")

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """A stream has the echo several times, so it is encoded once, here, where a large body is on a thread."""
        body = super().parse(content)
        body._echo = json.dumps(body._echoed_fields(), separators=(",", ":")).encode()
        return body

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def set_items(self, items: Sequence[Item]) -> None:
        """Gives it the whole conversation, with what was stored. That has the limits of one that is sent whole."""
        size = sum(len(item.text) + len(item.call_id) + len(item.name) for item in items)
        if size > MAX_BODY_BYTES or len(items) > MAX_ITEMS:
            limits = f"{MAX_ITEMS} items and {MAX_BODY_BYTES} characters"
            raise ApiError(400, f"A conversation may have {limits}, with what is stored.", "input", CONTEXT_FULL)
        # The size decides whether the request is prepared on a thread.
        self._items, self._size = items, max(self._size, size + _ITEM_BYTES * len(items))

    @property
    def wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    @cached_property
    def toolbox(self) -> Toolbox:
        added = (AdditionalToolsItem.model_validate_json(item.text) for item in self._items if item.kind == "tools")
        return Toolbox([*self.tools, *(tool for item in added for tool in item.tools)])

    @property
    def echo(self) -> bytes:
        """The fields that a response repeats from its request, as a JSON object in ASCII."""
        return self._echo

    def _echoed_fields(self) -> dict[str, Any]:
        choice = self.tool_choice
        return dict.fromkeys(sorted(_ECHOED)) | {
            **self.model_dump(mode="json", include=_ECHOED, by_alias=True, exclude_none=True),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            "max_output_tokens": self.max_tokens,
            "top_logprobs": self.top_logprobs,
            "background": False,
            "truncation": "disabled",
        }

    def to_request(self) -> GenerationRequest:
        instructions = [Item("system", self.instructions)] if self.instructions else []
        if not (messages := to_messages([*instructions, *self._items])):
            raise ApiError(400, "input is required, and must have a message.", "input")
        choice: dict[str, Any] = {"parallel_tool_calls": self.parallel_tool_calls}
        conversation = Conversation(
            messages=messages,
            tools=list(self.toolbox.definitions.values()),
            reasoning_effort=self.reasoning.effort or None,
            template_variables=self.chat_template_kwargs,
            **choice | self.toolbox.choose(self.tool_choice),
        )
        return self._request(
            inputs=[conversation],
            add_special_tokens=False,
            guide=self.guide(),
            max_tokens=self.max_tokens,
            logprobs=self.top_logprobs if self.wants_logprobs else None,
        )

    def guide(self) -> Guide | None:
        wanted, other = self.text.format, super().guide()
        if wanted.type == "text":
            return other
        if other:
            raise ApiError(400, f"text.format and {other.param} cannot be used together.", other.param)
        if wanted.type == "json_schema" and wanted.definition is None:
            raise ApiError(400, "text.format.schema is required.", "text.format.schema")
        schema = wanted.definition if wanted.type == "json_schema" else None
        strict = bool(wanted.strict)
        return schema_guide(schema or {}, "text.format", strict=strict, whitespace=self.guided_whitespace_pattern)
