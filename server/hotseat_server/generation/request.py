"""The plain request that every dialect parses its body to. It is data, and does not depend on the model yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hotseat_server.chat.messages import Conversation
from hotseat_server.generation.guides import Guide

MAX_CHOICES = 128
MAX_SEQUENCES = 1024
FIT_CONTEXT = -1
"""As `keep_last_tokens`, keeps as many as fit in the context beside the answer."""


@dataclass(frozen=True, kw_only=True)
class StoryInput:
    """A text that is always cut to fit the context, after a `memory` that stays when the text's start is cut."""

    memory: str
    text: str


Input = str | list[int] | Conversation | StoryInput


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    inputs: Sequence[Input]
    """A conversation must be the only input."""
    add_special_tokens: bool = True
    keep_last_tokens: int | None = None
    """Cuts each prompt's start. With None, a prompt that is too long is refused."""

    model: str | None = None
    adapters: str | list[str | None] | None = None
    """An adapter's name, or one for each input. An adapter that `model` names takes precedence."""
    default_adapter: str = ""
    """Applies if the request names no adapter and the model has this one."""

    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for SamplingParams. The rest default to the server's settings, then the model's, then the engine's."""
    temperature_spread: float = 0
    """Dynamic temperature, this far to each side of a temperature that may be a default. Given bounds override it."""
    ban_eos: bool = False
    ban_bad_words: bool = False
    """Bans the bad_words_ids of the model's config, or else all tokens with square brackets."""
    guide: Guide | None = None
    """What the answer must match. The pipeline adds what a conversation's tools and the model's reasoning need."""

    max_tokens: int | None = None
    max_tokens_is_ceiling: bool = False
    """Lowers `max_tokens` to what the prompt leaves of the context, where the request would otherwise be refused."""
    default_max_tokens: int | None = None
    """Applies if neither the server nor the model has a default. With None, the answer may fill the context."""
    clamp_max_tokens: bool = False
    """Lowers `max_tokens` to leave the prompt a fifth of the context. It then defaults to the server's max_length."""
    context_limit: int | None = None
    """Inputs are cut, and `max_tokens` is clamped, as if the context were no longer than this."""

    n: int = 1
    """The number of choices for each input."""
    best_of: int = 0
    use_beam_search: bool = False
    length_penalty: float = 1

    size_bytes: int = 0
    """The size of the body as it was sent, which predicts how long the request takes to prepare."""

    @property
    def priority(self) -> int:
        return int(self.sampling.get("priority", 0))

    @property
    def sequences_per_input(self) -> int:
        return max(self.n, self.best_of)

    @property
    def num_sequences(self) -> int:
        return len(self.inputs) * self.sequences_per_input
