"""The fields that OpenAI and KoboldAI bodies share, since front ends send the same ones to both."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from hotseat_server.apis.common.guide_fields import GuideFields
from hotseat_server.apis.common.sampling_fields import SamplingFields
from hotseat_server.generation.request import MAX_CHOICES, GenerationRequest
from hotseat_server.http.body import Items, aliased


class GenerationBody(SamplingFields, GuideFields):
    FIELD_NAMES: ClassVar[Mapping[str, str]] = {"banned_tokens": "custom_token_bans", "adapters": "lora_path"}
    """For `client_field_names`."""

    model: str | None = None
    lora_path: str | Items[str | None] | None = None
    """The name of a loaded adapter, or one for each prompt. It counts unless `model` names an adapter."""
    max_tokens: int | None = aliased("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int = Field(0, ge=0, le=MAX_CHOICES)
    use_beam_search: bool = False
    length_penalty: float = Field(1, ge=-10, le=10)
    stream: bool = False

    @abstractmethod
    def to_request(self) -> GenerationRequest:
        """Raises ApiError."""

    def _request(self, *, logprobs: int | None, prompt_logprobs: int | None = None, **own: Any) -> GenerationRequest:
        """The plain request of the shared fields and a subclass's `own` arguments."""
        return GenerationRequest(
            model=self.model,
            adapters=self.lora_path,
            sampling=self.sampling() | {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs},
            temperature_spread=self.temperature_spread(),
            bans=self.bans(),
            n=self.n,
            best_of=self.best_of,
            use_beam_search=self.use_beam_search,
            length_penalty=self.length_penalty,
            size_bytes=self.size,
            **own,
        )
