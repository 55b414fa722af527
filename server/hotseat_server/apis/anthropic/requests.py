"""The bodies of a message and of a count of tokens, and the plain request that they parse to."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hotseat_server.apis.anthropic.blocks import AnthropicMessage, Texts, neutral_messages
from hotseat_server.apis.common.generation_body import SampledBody
from hotseat_server.apis.common.sampling_fields import Strings
from hotseat_server.apis.common.tokenizer import TokenizerBody
from hotseat_server.chat.messages import Conversation, ToolDefinition
from hotseat_server.generation.guides import Schema, schema_guide
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.http.body import Fields, Items, aliased
from hotseat_server.http.errors import ApiError

MAX_MESSAGES = 16_384
MAX_TOOLS = 512
NO_THREADS = "thread_unsupported_request"
"""On this code, the SDK's tool runner sends the request again with the whole conversation."""

# A budget below the first number is a low effort, and one from the second on is a high effort.
_MEDIUM_BUDGET, _HIGH_BUDGET = 4096, 16_384


class AnthropicTool(Fields):
    type: str = "custom"
    """A tool of another type is Anthropic's own, which comes with no schema, and is skipped."""
    name: str = Field("", max_length=256)
    description: str = ""
    input_schema: Schema = {}
    strict: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "custom" and not self.name:
            raise ValueError("a tool needs a name")
        return self

    def neutral(self) -> ToolDefinition:
        return ToolDefinition(
            name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict
        )


class AnthropicToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = Field("", max_length=256)
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool" and not self.name:
            raise ValueError("the type tool needs a name")
        return self


class ThinkingConfig(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    """It chooses an effort, and is no limit."""
    display: str = "summarized"
    """With omitted, thinking blocks have a signature and no text."""

    @property
    def effort(self) -> str:
        if self.budget_tokens is None:
            return "medium"
        return ("low", "medium", "high")[(self.budget_tokens >= _MEDIUM_BUDGET) + (self.budget_tokens >= _HIGH_BUDGET)]


class OutputFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    definition: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountTokensRequest(TokenizerBody):
    """All that makes the prompt."""

    system: Texts = []
    messages: Items[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[AnthropicTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingConfig | None = None
    """Without it, the model reasons if its template does by default."""
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older name of output_config.format."""
    thread: Any = None
    """Not supported."""
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        if self.thread is not None:
            problem = "thread is not supported, since this server keeps no messages. Send the whole conversation."
            raise ApiError(400, problem, "thread", NO_THREADS)
        messages, choice = neutral_messages(self.system, self.messages), self.tool_choice
        is_prefill = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        if is_prefill and not messages[-1].content:
            messages, is_prefill = messages[:-1], False
        if not messages:
            raise ApiError(400, "messages must have some content.", "messages")
        if len(messages) > MAX_MESSAGES:
            raise ApiError(400, f"messages may have {MAX_MESSAGES} turns and tool results in all.", "messages")
        return Conversation(
            messages=messages,
            tools=[tool.neutral() for tool in self.tools if tool.type == "custom"],
            tool_choice="auto" if choice.type == "auto" else "none" if choice.type == "none" else "required",
            required_tool=choice.name if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            reasoning_effort=self._effort(),
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            template_variables=self.chat_template_kwargs,
        )

    def _effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        effort = self.output_config.effort or (self.thinking.effort if self.thinking else None)
        # Templates know no effort above high.
        return "high" if effort in ("xhigh", "max") else effort


class MessagesRequest(CountTokensRequest, SampledBody):
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {**SampledBody.FIELD_NAMES, "prompt": "messages"}

    max_tokens: int | None = Field(None, ge=0)
    """A ceiling. It is lowered to what the prompt leaves of the context."""
    stop: Strings = aliased("stop_sequences", "stop", default=[])

    def to_request(self) -> GenerationRequest:
        conversation, guide = self.conversation(), None
        if wanted := self.output_config.format or self.output_format:
            param = "output_config.format" if self.output_config.format else "output_format"
            if conversation.continue_final_message:
                raise ApiError(400, f"{param} cannot be used with a final assistant message.", param)
            guide = schema_guide(wanted.definition, param, strict=False)
        return self._request(
            inputs=[conversation],
            add_special_tokens=False,
            guide=guide,
            max_tokens=self.max_tokens,
            max_tokens_is_ceiling=True,
            logprobs=None,
        )
