"""The bodies of completions and chats."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PrivateAttr, StrictInt, WrapValidator, field_validator

from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import MAX_LOGPROBS
from hotseat_server.apis.openai.calls import FORMATS, CallFormat, detect_format
from hotseat_server.apis.openai.conversation import Conversation
from hotseat_server.apis.openai.tools import forcing_grammar
from hotseat_server.generation.ask import MAX_SEQUENCES, Ask, keep_end
from hotseat_server.generation.guides import Guide
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Fields, Items, aliased
from hotseat_server.http.errors import ApiError


def _refuse(value: object) -> None:
    if value:
        raise ValueError("is not supported, and to ignore it would give a wrong answer")


Unsupported = Annotated[Any, AfterValidator(_refuse), Field(description="Not supported.")]


def _one_of_four(value: Any, validate: Any) -> Any:
    try:
        return validate(value)
    except ValueError:
        raise ValueError("must be a string or a list of token ids, or a list of either") from None


Texts = Annotated[str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]], WrapValidator(_one_of_four)]


def each_of(texts: Any) -> list[str | list[int]]:
    return [texts] if not isinstance(texts, list) or not texts or isinstance(texts[0], int) else texts


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIRequest(Ask):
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

    _cut_lengths: set[int | None] = PrivateAttr(set())

    def may_be_cut(self, tokens: list[int]) -> bool:
        return len(tokens) in self._cut_lengths

    def _fitted(
        self, index: int, prompt: str | list[int], served: LoadedModel, max_tokens: int | None, add_special: bool
    ) -> list[int]:
        tokenizer, context = served.tokenizer, self.context(served, index)
        count = self.truncate_prompt_tokens
        if count == 0:
            raise RequestError("truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")
        if count == -1 or (count is None and self.truncation_length):
            total = min(self.truncation_length or context, context)
            count = max(total - (total // 5 if max_tokens is None else max_tokens), 1)
        self._cut_lengths.add(count)
        encode: Callable[[str, bool], list[int]] = tokenizer.encode if count is None else tokenizer.encode_end
        tokens = encode(prompt, add_special) if isinstance(prompt, str) else prompt
        return tokens if count is None else keep_end(tokens, count, tokenizer.start_tokens)


class CompletionRequest(OpenAIRequest):
    prompt: Texts
    logprobs: int | None = None
    add_special_tokens: bool = aliased("add_special_tokens", "add_bos_token", default=True)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value

    def given_prompts(self) -> list[str | list[int]]:
        prompts = each_of(self.prompt)
        if (count := len(prompts)) > MAX_SEQUENCES:
            raise ApiError(400, f"A request may have {MAX_SEQUENCES} prompts, and this one has {count}.", "prompt")
        return prompts

    def tokenize(self, served: LoadedModel, max_tokens: int | None) -> list[list[int]]:
        return [
            self._fitted(*each, served, max_tokens, self.add_special_tokens) for each in enumerate(self.given_prompts())
        ]

    def own_params(self, served: LoadedModel) -> dict[str, Any]:
        counts = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        return {"logprobs": self.logprobs, "prompt_logprobs": max(counts, default=None)}

    def count_prompts(self) -> int:
        return len(self.given_prompts())

    def default_max_tokens(self) -> int:
        return 16


class ChatRequest(OpenAIRequest, Conversation):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = False

    def guides(self) -> list[Guide]:
        forced = self.forced_tools()
        if not forced:
            return super().guides()
        # A call is no answer, so a response_format has nothing to shape.
        return [Guide("grammar", forcing_grammar(forced, self.may_call_several), "tools")]

    def tokenize(self, served: LoadedModel, max_tokens: int | None) -> list[list[int]]:
        text = self.render(served.tokenizer, served.settings)
        return [self._fitted(0, text, served, max_tokens, self.add_special_tokens)]

    def own_params(self, served: LoadedModel) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        found = self.call_format(served)
        marks = ("<think>", "</think>", *((found.opener, found.closer) if found else ()))
        ids = [served.tokenizer.backend.token_to_id(mark) for mark in marks if mark]
        # A stop would cut a forced call short.
        return ({"stop": [], "stop_token_ids": []} if self.forced_tools() else {}) | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "prompt_logprobs": self.prompt_logprobs,
            "shown_tokens": [at for at in ids if at is not None and at < served.engine.prepared.config.vocab_size],
        }

    def call_format(self, served: LoadedModel) -> CallFormat | None:
        """How the answer's tool calls are written, or None if it is to have none."""
        if self.forced_tools():
            return FORMATS["llama3_json"]
        if not self.tools or self.tool_choice == "none":
            return None
        return detect_format(self.template(served.tokenizer), served.settings.tool_call_parser)

    def renamed(self, error: RequestError) -> ApiError:
        problem = super().renamed(error)
        problem.param = "messages" if problem.param == "prompt" else problem.param
        return problem
