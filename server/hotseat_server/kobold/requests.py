"""The body of a Kobold generation. What does not fit the context is cut, not refused."""

from typing import Any

from pydantic import Field, field_validator, model_validator

from hotseat_server.generation.ask import Ask
from hotseat_server.generation.fields import aliased
from hotseat_server.http.body import Items
from hotseat_server.switching.served import Served
from hotseat_spec.settings import ServerSettings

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

    def tokenize(self, served: Served, settings: ServerSettings) -> list[list[int]]:
        tokenizer, prepared = served.tokenizer, served.engine.prepared
        context, answer = self._lengths(served, settings)
        bos = tokenizer.data.special_tokens.get("bos_token", "")
        is_spelled_out = bool(bos) and (self.memory or self.prompt).startswith(bos)
        start = tokenizer.encode_all(bos, False) if is_spelled_out else tokenizer.start_tokens
        memory, prompt = (tokenizer.encode_end(text.removeprefix(bos), False) for text in (self.memory, self.prompt))
        room = max(context - answer - len(start), 0)
        # A memory that leaves no room for the latest words would make every answer the same.
        memory = _last(memory, room - min(len(prompt), -(-room // 10)))
        tokens = (start + memory + _last(prompt, room - len(memory)))[: context - answer]
        # A model cannot start from nothing, and has seen texts start after either of these.
        return [tokens or tokenizer.encode_all(bos, False) or sorted(prepared.eos_tokens)[:1]]

    def own_params(self, served: Served, settings: ServerSettings) -> dict[str, Any]:
        return {"max_tokens": self._lengths(served, settings)[1], "logprobs": _TOP_LOGPROBS if self.logprobs else None}

    def _lengths(self, served: Served, settings: ServerSettings) -> tuple[int, int]:
        """Of the context and of the answer, which leaves a fifth for the input."""
        limit = served.engine.prepared.plan.max_model_len
        context = max(min(self.max_context_length or limit, limit), 2)
        return context, min(self.max_length or settings.max_length, context - max(context // 5, 1))


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
