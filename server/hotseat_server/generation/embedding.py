"""The plain request for embeddings, and the way through the pipeline of any request to a model that pools."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from hotseat_engine.api.errors import RequestError
from hotseat_engine.embedding import vectors
from hotseat_engine.embedding.vectors import Tokenized
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.generation.request import FIT_CONTEXT
from hotseat_server.generation.rerun import Binding
from hotseat_server.hosting.capabilities import Capability, check_route
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.requests import Timer


@dataclass(frozen=True, kw_only=True)
class PoolingInputs(ABC):
    model: str | None
    priority: int
    size_bytes: int

    @abstractmethod
    def __len__(self) -> int:
        """How many sequences the engine gets."""

    @abstractmethod
    def tokenize(self, model: LoadedModel) -> list[Tokenized]:
        """Runs on a thread. Raises RequestError."""


@dataclass(frozen=True, kw_only=True)
class EmbeddingInputs(PoolingInputs):
    inputs: Sequence[str | list[int]]
    prompt_name: str | None
    dimensions: int | None
    keep_first_tokens: int | None
    """Cuts each input's end. It may be FIT_CONTEXT. With None, an input that is too long is refused."""

    def __len__(self) -> int:
        return len(self.inputs)

    def tokenize(self, model: LoadedModel) -> list[Tokenized]:
        prepared, count = model.engine.prepared, self.keep_first_tokens
        vectors.check_dimensions(prepared, self.dimensions)
        max_tokens = prepared.plan.max_model_len if count == FIT_CONTEXT else count
        return vectors.tokenize_inputs(prepared, model.tokenizer, self.inputs, max_tokens, self.prompt_name)


@dataclass(frozen=True, kw_only=True)
class Embeddings:
    model: LoadedModel
    model_name: str
    vectors: list[bytes]
    """As the engine sent them. `vectors.as_matrix` reads them, and `pairs.as_score` those of a reranker."""
    prompt_tokens: int


async def embed(pipeline: Pipeline, request: EmbeddingInputs, record: RequestRecord) -> Embeddings:
    return await pool(pipeline, request, record, Capability.EMBEDDINGS)


async def pool(pipeline: Pipeline, request: PoolingInputs, record: RequestRecord, needed: Capability) -> Embeddings:
    async def run_once(binding: Binding) -> AsyncGenerator[Embeddings, None]:
        model, name = binding.model, binding.model_name
        record.facts["held_seconds"] = round(binding.held_seconds, 3)
        check_route(model.engine.prepared, name, needed)
        binding.admit(pipeline.queue.enter(model, len(request), request.priority, record.client))
        with pipeline.metrics.preparing(model):
            prompts = await pipeline.threads.run(request.size_bytes, lambda: request.tokenize(model), record.client)
            await pipeline.log_prompts(record, model, (prompt.tokens for prompt in prompts))
        prompt_tokens = record.facts["prompt_tokens"] = sum(len(prompt.tokens) for prompt in prompts)
        found = await _run(model, prompts, request.priority, pipeline.start_timer(binding, record), record.client)
        yield Embeddings(model=model, model_name=name, vectors=found, prompt_tokens=prompt_tokens)

    (embeddings,) = [each async for each in pipeline.rerunner.run(request.model, record, run_once)]
    return embeddings


async def _run(model: LoadedModel, prompts: list[Tokenized], priority: int, timer: Timer, client: str) -> list[bytes]:
    found = [b""] * len(prompts)
    async with aclosing(model.engine.generate(vectors.with_params(prompts, priority), client)) as deltas:
        async for index, delta in deltas:
            if delta.refusal is not None:
                raise RequestError(delta.refusal[0], "input")
            if delta.embedding is None:
                raise ApiError(500, f"The model's output for input {index} is not a number.", code="model_error")
            found[index] = delta.embedding
            timer.count(index, len(prompts[index].tokens), delta)
    return found
