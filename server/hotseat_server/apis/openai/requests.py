"""The bodies of completions and chats, and the plain requests that they parse to."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictInt, WrapValidator

from hotseat_engine.api.params import MAX_LOGPROBS
from hotseat_server.apis.common.generation_body import GenerationBody
from hotseat_server.apis.common.openai_shapes import Unsupported
from hotseat_server.apis.openai.messages import ChatFields
from hotseat_server.generation.request import FIT_CONTEXT, MAX_SEQUENCES, GenerationRequest
from hotseat_server.http.body import Fields, Items, aliased
from hotseat_server.http.errors import ApiError

_DEFAULT_COMPLETION_TOKENS = 16


def _with_one_error(value: Any, validate: Any) -> Any:
    """Replaces the errors of the union's four members with one."""
    try:
        return validate(value)
    except ValueError:
        raise ValueError("must be a string or a list of token ids, or a list of either") from None


Texts = Annotated[str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]], WrapValidator(_with_one_error)]


def as_prompt_list(texts: Any) -> list[str | list[int]]:
    return [texts] if not isinstance(texts, list) or not texts or isinstance(texts[0], int) else texts


def tokens_to_keep(truncate_prompt_tokens: int | None) -> int | None:
    if truncate_prompt_tokens == 0:
        raise ApiError(400, "truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")
    return FIT_CONTEXT if truncate_prompt_tokens == -1 else truncate_prompt_tokens


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(GenerationBody):
    """What the two routes have in common."""

    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    return_tokens_as_token_ids: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Keep this many of the prompt's last tokens. -1 keeps what fits beside max_tokens."""
    truncation_length: int = Field(0, ge=0)
    """Cut the prompt's start, so that it and max_tokens come to no more than this."""
    suffix: Unsupported = None
    functions: Unsupported = None
    allowed_token_ids: Unsupported = None

    def _request(self, **own: Any) -> GenerationRequest:
        keep_last = tokens_to_keep(self.truncate_prompt_tokens) or (FIT_CONTEXT if self.truncation_length else None)
        return super()._request(
            keep_last_tokens=keep_last, max_tokens=self.max_tokens, context_limit=self.truncation_length or None, **own
        )


class CompletionRequest(OpenAIRequest):
    prompt: Texts
    logprobs: Annotated[int | None, BeforeValidator(lambda value: None if value is False else value)] = None
    add_special_tokens: bool = aliased("add_special_tokens", "add_bos_token", default=True)

    def to_request(self) -> GenerationRequest:
        prompts = as_prompt_list(self.prompt)
        if (count := len(prompts)) > MAX_SEQUENCES:
            raise ApiError(400, f"A request may have {MAX_SEQUENCES} prompts, and this one has {count}.", "prompt")
        # An echo comes with the logprobs of the prompt.
        counts = [each for each in (self.prompt_logprobs, self.logprobs if self.echo else None) if each is not None]
        return self._request(
            inputs=prompts,
            add_special_tokens=self.add_special_tokens,
            guide=self.guide(),
            default_max_tokens=_DEFAULT_COMPLETION_TOKENS,
            logprobs=self.logprobs,
            prompt_logprobs=max(counts, default=None),
        )


class ChatRequest(OpenAIRequest, ChatFields):
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {**GenerationBody.FIELD_NAMES, "prompt": "messages"}

    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = False

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        conversation = self.conversation()
        return self._request(
            inputs=[conversation],
            add_special_tokens=self.add_special_tokens,
            # A forced call leaves no answer for a guide to shape, so those fields are not even checked.
            guide=None if conversation.forced_tools() else self.guide(),
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )
