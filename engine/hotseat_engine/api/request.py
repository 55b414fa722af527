"""What goes into the engine and what comes out, as plain data that can cross a process boundary."""

from collections.abc import Collection, Sequence
from typing import Literal, Self

from msgspec import Struct

from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import SamplingParams

FinishReason = Literal["stop", "length", "error"]


class Request(Struct, frozen=True):
    id: int
    """Among one client's requests of one priority, the lower id goes first."""
    prompt: list[int]
    params: SamplingParams
    client: str = ""
    """At equal priority, clients take turns."""


class Sample(Struct, frozen=True, array_like=True):
    """A token that the model picked, or one of the prompt's that it scored."""

    token: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = []
    """The likeliest tokens and their logprobs, best first."""
    rank: int | None = None
    """1 for the likeliest. Only a prompt's tokens have it."""


class Delta(Struct, frozen=True, array_like=True):
    """One token of one request, or its end."""

    request_id: int
    sample: Sample | None
    """None if max_tokens is 0, or if the finish reason is "error"."""
    text: str
    """The text that can now be shown. It lags while a character is incomplete or a stop string may be starting."""
    finish_reason: FinishReason | None
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    stop_reason: str | int | None = None
    """The stop string or the stop token that ended the request."""
    prompt_samples: list[Sample] | None = None
    """In the first delta, if prompt_logprobs is set. The first token has no logprob."""
    queue_seconds: float = 0.0
    """How long the request waited for its first step."""
    refusal: tuple[str, str] | None = None
    """For an error, the message and the field at fault. An error with no refusal means that the logits were NaN."""
    embedding: bytes | None = None
    """An embedding model's answer, as little-endian float32."""

    @classmethod
    def failure(cls, request_id: int, error: RequestError | None) -> Self:
        refusal = None if error is None else (str(error), error.param or "")
        return cls(request_id, None, "", "error", 0, refusal=refusal)


class Stats(Struct, array_like=True):
    """The engine's load now, and its counts since it started."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    step_tokens: int = 0
    """How many tokens the latest step computed."""

    # Programs read these two names from LLM.stats().
    @property
    def guessed_tokens(self) -> int:
        return self.draft_tokens

    @property
    def right_guesses(self) -> int:
        return self.accepted_tokens


def check_length(prompt: Sequence[int], max_tokens: int | None, max_model_len: int) -> None:
    if not prompt:
        raise RequestError("The prompt is empty.", "prompt")
    if len(prompt) + (1 if max_tokens is None else min(max_tokens, 1)) > max_model_len:
        raise prompt_too_long(len(prompt), max_model_len)
    if max_tokens is not None and len(prompt) + max_tokens > max_model_len:
        problem = f"but the prompt has {len(prompt)} and max_tokens is {max_tokens}. The prompt is too long for that."
        raise RequestError(f"{_context_is(max_model_len)}, {problem}", "max_tokens", "context_length_exceeded")


def prompt_too_long(count: int | str, max_model_len: int) -> RequestError:
    """LangChain, LiteLLM and Claude Code know an overflow by the words "prompt is too long"."""
    problem = f"The prompt is too long: {count} tokens > {max_model_len - 1} maximum."
    return RequestError(f"{problem} {_context_is(max_model_len)}.", "prompt", "context_length_exceeded")


def _context_is(max_model_len: int) -> str:
    """Other clients look for these words, which are OpenAI's."""
    return f"This model's maximum context length is {max_model_len} tokens"


def check_tokens(tokens: Collection[int], vocab_size: int, field: str) -> None:
    for token in tokens:
        if not isinstance(token, int) or not 0 <= token < vocab_size:
            raise RequestError(f"Token id {token!r} in {field} is not among this model's 0 to {vocab_size - 1}.", field)
