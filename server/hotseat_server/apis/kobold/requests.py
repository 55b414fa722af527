"""The body of a Kobold generation. What does not fit the context is cut, not refused."""

from typing import Any

from pydantic import Field, field_validator, model_validator

from hotseat_server.apis.common.generation_body import GenerationBody
from hotseat_server.apis.common.sampling_fields import Listed
from hotseat_server.generation.placeholders import InstructStory
from hotseat_server.generation.request import GenerationRequest, StoryInput
from hotseat_server.http.body import Items, aliased

_PENALTY_NAMES = ("rep_pen", "repetition_penalty", "repeat_penalty")
_TOP_LOGPROBS = 5


class GenerateRequest(GenerationBody):
    prompt: str = ""
    memory: str = ""
    """Goes before the prompt, and stays when that is cut."""
    max_context_length: int | None = Field(None, ge=1)
    max_length: int | None = Field(None, ge=1)
    genkey: str = Field("", max_length=256)
    logprobs: bool = False
    replace_instruct_placeholders: bool = False
    """Put the markers of the model's chat template in place of {{[INPUT]}}, {{[OUTPUT]}} and {{[SYSTEM]}}."""

    sampler_order: Items[int | str] = Field([6, 0, 1, 3, 4, 2, 5], max_length=64)
    repetition_range: int | None = aliased("rep_pen_range", default=320)
    dry_range: int | None = aliased("dry_range", "dry_penalty_last_n", default=320)
    dry_sequence_breakers: Listed[str] | None = Field([])
    xtc_threshold: float | None = 0.2

    @model_validator(mode="before")
    @classmethod
    def _largest_penalty(cls, data: Any) -> Any:
        """A body may give the repetition penalty under several names, and the largest value counts."""
        given = [name for name in _PENALTY_NAMES if type(data.get(name)) in (int, float)]
        smaller = sorted(given, key=data.get)[:-1]
        return {name: value for name, value in data.items() if name not in smaller}

    @field_validator("seed")
    @classmethod
    def _random_unless_positive(cls, seed: int) -> int | None:
        return seed if seed > 0 else None

    def to_request(self) -> GenerationRequest:
        story = InstructStory if self.replace_instruct_placeholders else StoryInput
        return self._request(
            inputs=[story(memory=self.memory, text=self.prompt)],
            guide=self.guide(),
            max_tokens=self.max_length,
            clamp_max_tokens=True,
            context_limit=self.max_context_length,
            logprobs=_TOP_LOGPROBS if self.logprobs else None,
        )
