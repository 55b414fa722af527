"""Request bodies. Unknown fields are ignored, and null means absent."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator, model_validator

from hotseat_engine.request import MAX_LOGPROBS, SamplingParams
from hotseat_server.errors import ApiError

_MAX_PROMPTS = 1024

# Fields that would change the answer and that we do not have, with the values that ask for nothing.
# To ignore one would be to give a wrong answer silently.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
}


class _Body(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(_Body):
    include_usage: bool = False


class GenerationRequest(_Body, extra="allow"):
    """What the two routes have in common."""

    model: str | None = None
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | list[str] = ""
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            raise _invalid(error) from None
        for name, value in (request.model_extra or {}).items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                raise ApiError(400, f"{name} is not supported. Leave it out.", name, "unsupported_parameter")
        return request

    def _params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
            stop=list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
        )


class CompletionRequest(GenerationRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_of_four(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("must be a string or a list of token ids, or a list of either") from None

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, value: Any) -> Any:
        return None if value is False else value

    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        if not isinstance(prompt, list) or not prompt or isinstance(prompt[0], int):
            return [prompt]
        if len(prompt) > _MAX_PROMPTS:
            raise ApiError(400, f"A request may have {_MAX_PROMPTS} prompts, and this one has {len(prompt)}.", "prompt")
        return prompt

    def params(self, room: int) -> SamplingParams:
        """`room` is what the prompt leaves of the context. Only the default gives way to it."""
        return self._params(max(min(16, room), 1) if self.max_tokens is None else self.max_tokens, self.logprobs)


class Message(_Body, extra="allow"):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("only parts of type text are supported")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        return self.model_dump() | {"role": "system" if self.role == "developer" else self.role}


class ChatRequest(GenerationRequest):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**63)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._params(self.max_completion_tokens or self.max_tokens, self.top_logprobs if self.logprobs else None)


def _invalid(error: ValidationError) -> ApiError:
    problem = error.errors()[0]
    text = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return ApiError(400, f"The request's body must be a JSON object. {text}.")
    # The location also names the members of unions, which are not fields.
    parts = [part for part in problem["loc"] if isinstance(part, int) or part not in ("str", "list[str]")]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")
    return ApiError(400, f"{param} is required." if problem["type"] == "missing" else f"{param}: {text}.", param)
