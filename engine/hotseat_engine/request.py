"""What goes into the engine and what comes out, as plain data that can cross a process boundary."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from hotseat_engine.errors import RequestError

MAX_LOGPROBS = 20
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024

FinishReason = Literal["stop", "length", "error"]


class SamplingParams(Struct, frozen=True, kw_only=True):
    """How to pick tokens, and when to stop."""

    max_tokens: int | None = None
    """None means until the context is full."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or less keeps every token."""
    top_p: float = 1.0
    """Keeps the fewest tokens that hold this share of what top_k left."""
    seed: int | None = None
    stop: Sequence[str] = ()
    """The text ends before the first of these."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each token's logprob, and this many of the likeliest tokens: the model's own, before temperature."""

    def __post_init__(self) -> None:
        def require(field: str, holds: bool, rule: str) -> None:
            if not holds:
                raise RequestError(f"{field} must be {rule}.", field)

        def whole(value: object, low: int, high: int = 2**63 - 1) -> bool:
            return isinstance(value, int) and low <= value <= high

        require("max_tokens", self.max_tokens is None or whole(self.max_tokens, 1), "a whole number from 1")
        require("temperature", 0 <= self.temperature < math.inf, "a finite number from 0")
        require("top_k", whole(self.top_k, -(2**63)), "a 64-bit integer")
        require("top_p", 0 <= self.top_p <= 1, "between 0 and 1")
        require("seed", self.seed is None or whole(self.seed, -(2**63), 2**64 - 1), "a 64-bit integer")
        require("logprobs", self.logprobs is None or whole(self.logprobs, 0, MAX_LOGPROBS), f"0 to {MAX_LOGPROBS}")
        stops_fit = len(self.stop) <= MAX_STOPS and all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop)
        rule = f"a list of at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters"
        require("stop", stops_fit and not isinstance(self.stop, str), rule)


class Request(Struct, frozen=True):
    id: int
    prompt: list[int]
    params: SamplingParams


class Sample(Struct, frozen=True, array_like=True):
    """A token that the model picked."""

    token: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] = []
    """The likeliest tokens and their logprobs, best first."""


class Delta(Struct, frozen=True, array_like=True):
    """One step of one request."""

    request_id: int
    sample: Sample | None
    """None only when the finish reason is "error": the model's output was not a number."""
    text: str
    """What can now be shown. It lags while a character is incomplete or a stop string may be starting."""
    finish_reason: FinishReason | None
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""


class Stats(Struct, array_like=True):
    """The engine's load now, and its counts since it started."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


def check_prompt(prompt: Sequence[int], max_tokens: int | None, vocab_size: int, max_model_len: int) -> None:
    """Raises RequestError unless a model with these limits can run the prompt."""
    if not prompt:
        raise RequestError("The prompt is empty.", "prompt")
    if len(prompt) + (max_tokens or 1) > max_model_len:
        answer = f"max_tokens is {max_tokens}" if max_tokens else "the answer needs at least one"
        raise RequestError(
            f"This model's context holds {max_model_len} tokens, but the prompt has {len(prompt)} and {answer}.",
            "prompt" if len(prompt) >= max_model_len else "max_tokens",
            "context_length_exceeded",
        )
    for token in prompt:
        if not isinstance(token, int) or not 0 <= token < vocab_size:
            raise RequestError(f"Token id {token!r} is not among this model's 0 to {vocab_size - 1}.", "prompt")
