"""The body of a Kobold generation. What does not fit the context is cut, not refused."""

from typing import Any

from pydantic import Field, field_validator, model_validator

from hotseat_server.generation.ask import Ask
from hotseat_server.generation.fields import Listed
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Items, aliased

_PENALTY_NAMES = ("rep_pen", "repetition_penalty", "repeat_penalty")
_TOP_LOGPROBS = 5


class GenerateRequest(Ask):
    prompt: str = ""
    memory: str = ""
    """Goes before the prompt, and stays when that is cut."""
    max_context_length: int | None = Field(None, ge=1)
    max_length: int | None = Field(None, ge=1)
    genkey: str = Field("", max_length=256)
    logprobs: bool = False

    sampler_order: Items[int | str] = Field([6, 0, 1, 3, 4, 2, 5], max_length=64)
    repetition_range: int | None = aliased("rep_pen_range", default=320)
    dry_range: int | None = aliased("dry_range", "dry_penalty_last_n", default=320)
    dry_sequence_breakers: Listed[str] | None = Field([])
    xtc_threshold: float | None = 0.2

    @model_validator(mode="before")
    @classmethod
    def _largest_penalty(cls, data: Any) -> Any:
        given = [name for name in _PENALTY_NAMES if type(data.get(name)) in (int, float)]
        smaller = sorted(given, key=data.get)[:-1]
        return {name: value for name, value in data.items() if name not in smaller}

    @field_validator("seed")
    @classmethod
    def _random_unless_positive(cls, seed: int) -> int | None:
        return seed if seed > 0 else None

    def tokenize(self, served: LoadedModel, max_tokens: int | None) -> list[list[int]]:
        tokenizer, room = served.tokenizer, self._context(served) - (max_tokens or 0)
        bos, start = tokenizer.data.special_tokens.get("bos_token", ""), tokenizer.start_tokens
        # Where the tokenizer adds no BOS, that token may be a mere tag that the prompt needs.
        tokens = tokenizer.encode_end(self.memory + self.prompt.removeprefix(bos if start else ""))
        if len(tokens) > room:
            memory, start = tokenizer.encode_end(self.memory)[len(start) :], start[: room - 1]
            room -= len(start)
            # A memory that leaves no room for the latest words would make every answer the same.
            latest = len(tokenizer.encode_end(self.prompt, False))
            memory = _last(memory, room - min(latest, -(-room // 10)))
            tokens = start + memory + _last(tokens, room - len(memory))
        # A model cannot start from nothing, and has seen texts start after either of these.
        return [tokens or tokenizer.encode_all(bos, False) or sorted(served.engine.prepared.eos_tokens)[:1]]

    def own_params(self, served: LoadedModel) -> dict[str, Any]:
        context = self._context(served)
        # A fifth is left for the input.
        max_tokens = min(self.max_length or served.settings.max_length, context - max(context // 5, 1))
        return {"max_tokens": max_tokens, "logprobs": _TOP_LOGPROBS if self.logprobs else None}

    def _context(self, served: LoadedModel) -> int:
        limit = self.context(served)
        return max(min(self.max_context_length or limit, limit), 2)


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
