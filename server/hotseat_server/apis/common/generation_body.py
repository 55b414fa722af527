"""The fields that the dialects' bodies share, and how a body is run."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from pydantic import Field

from hotseat_engine.api.errors import RequestError
from hotseat_server.apis.common.guide_fields import GuideFields
from hotseat_server.apis.common.sampling_fields import SamplingFields
from hotseat_server.generation.pipeline import Pipeline, Writer
from hotseat_server.generation.request import MAX_CHOICES, GenerationRequest
from hotseat_server.generation.rerun import note_entry
from hotseat_server.http.body import SMALL_BODY_BYTES, Items, aliased
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord

T = TypeVar("T")

# In messages about these fields, the name is an ordinary word of the sentence, and stays.
_NAMED_IN_PROSE = ("prompt", "grammar")


class SampledBody(SamplingFields):
    """A body that asks for one answer."""

    FIELD_NAMES: ClassVar[Mapping[str, str]] = {"banned_tokens": "custom_token_bans", "adapters": "lora_path"}
    """The body's field for each field that the plain request or the engine calls otherwise."""

    model: str | None = None
    lora_path: str | Items[str | None] | None = None
    """The name of a loaded adapter, or one for each prompt. It counts unless `model` names an adapter."""
    stream: bool = False

    @property
    def sequences_per_input(self) -> int:
        return 1

    @abstractmethod
    def to_request(self) -> GenerationRequest:
        """Raises ApiError."""

    async def run(
        self, pipeline: Pipeline, record: RequestRecord, write: Writer[T], **changes: Any
    ) -> AsyncGenerator[T, None]:
        """Calls `Pipeline.generate`, with `changes`. An error names its field as the client spelled it."""
        note_entry(pipeline.host, self.model, record)
        if self.size <= SMALL_BODY_BYTES:
            request = self.to_request()
        else:
            # The request is counted while it waits for a thread, so that a full server refuses it at once.
            with pipeline.counting(self.model, self.sequences_per_input, self.priority or 0, record):
                request = await pipeline.threads.run(self.size, self.to_request, record.client)
        try:
            async with aclosing(pipeline.generate(replace(request, **changes), record, write)) as outputs:
                async for output in outputs:
                    yield output
        except ApiError as error:
            error.param = error.param and self.FIELD_NAMES.get(error.param, error.param)
            raise
        except RequestError as error:
            if not error.param:
                raise ApiError(400, str(error), None, error.code) from None
            name = self.spelled(self.FIELD_NAMES.get(error.param, error.param))
            if error.param == "grammar" and request.guide:
                name = request.guide.param
            message = str(error) if error.param in _NAMED_IN_PROSE else str(error).replace(error.param, name, 1)
            raise ApiError(400, message, name, error.code) from None

    def _request(self, *, logprobs: int | None, prompt_logprobs: int | None = None, **own: Any) -> GenerationRequest:
        """The plain request of the shared fields and a subclass's `own` arguments."""
        ban_bad_words = self.use_default_badwordsids and self.ban_eos_token is None
        return GenerationRequest(
            model=self.model,
            adapters=self.lora_path,
            sampling=self.sampling() | {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs},
            temperature_spread=self.dynatemp_range,
            ban_eos=ban_bad_words or bool(self.ban_eos_token),
            ban_bad_words=ban_bad_words,
            size_bytes=self.size,
            **own,
        )


class GenerationBody(SampledBody, GuideFields):
    """Front ends send these same fields to the OpenAI and the KoboldAI routes."""

    max_tokens: int | None = aliased("max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int = Field(0, ge=0, le=MAX_CHOICES)
    use_beam_search: bool = False
    length_penalty: float = Field(1, ge=-10, le=10)

    @property
    def sequences_per_input(self) -> int:
        return max(self.n, self.best_of)

    def _request(self, **own: Any) -> GenerationRequest:
        return super()._request(
            n=self.n,
            best_of=self.best_of,
            use_beam_search=self.use_beam_search,
            length_penalty=self.length_penalty,
            **own,
        )
