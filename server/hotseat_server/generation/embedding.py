"""The plain request for embeddings, and its way through the pipeline."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.embedding import vectors
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.generation.request import FIT_CONTEXT
from hotseat_server.generation.rerun import Binding
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.requests import Timer


@dataclass(frozen=True, kw_only=True)
class EmbeddingInputs:
    inputs: Sequence[str | list[int]]
    model: str | None
    dimensions: int | None
    keep_first_tokens: int | None
    """Cuts each input's end. It may be FIT_CONTEXT. With None, an input that is too long is refused."""
    priority: int
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Embeddings:
    model: LoadedModel
    model_name: str
    vectors: list[bytes]
    """As the engine sent them. `vectors.as_matrix` reads them."""
    prompt_tokens: int


async def embed(pipeline: Pipeline, request: EmbeddingInputs, record: RequestRecord) -> Embeddings:
    params = SamplingParams(priority=request.priority)

    async def run_once(binding: Binding) -> AsyncGenerator[Embeddings, None]:
        model, name = binding.model, binding.model_name
        record.facts["held_seconds"] = round(binding.held_seconds, 3)
        if model.engine.prepared.config.pooling is None:
            advice = "Use /v1/chat/completions or /v1/completions, or serve an embedding model."
            problem = f"The model {name} generates text, and gives no embeddings. {advice}"
            raise ApiError(400, problem, "model", "wrong_route")
        binding.admit(pipeline.queue.enter(model, len(request.inputs), request.priority, record.client))
        with pipeline.metrics.preparing(model):
            prompts = await pipeline.threads.run(request.size_bytes, lambda: _tokenize(request, model), record.client)
            await pipeline.log_prompts(record, model, prompts)
        prompt_tokens = record.facts["prompt_tokens"] = sum(map(len, prompts))
        found = await _run(model, prompts, params, pipeline.start_timer(binding, record), record.client)
        yield Embeddings(model=model, model_name=name, vectors=found, prompt_tokens=prompt_tokens)

    (embeddings,) = [each async for each in pipeline.rerunner.run(request.model, record, run_once)]
    return embeddings


def _tokenize(request: EmbeddingInputs, model: LoadedModel) -> list[list[int]]:
    prepared, count = model.engine.prepared, request.keep_first_tokens
    vectors.check_dimensions(prepared, request.dimensions)
    max_tokens = prepared.plan.max_model_len if count == FIT_CONTEXT else count
    return vectors.tokenize_inputs(prepared, model.tokenizer, request.inputs, max_tokens)


async def _run(
    model: LoadedModel, prompts: list[list[int]], params: SamplingParams, timer: Timer, client: str
) -> list[bytes]:
    found = [b""] * len(prompts)
    async with aclosing(model.engine.generate([(prompt, params) for prompt in prompts], client)) as deltas:
        async for index, delta in deltas:
            if delta.refusal is not None:
                raise RequestError(delta.refusal[0], "input")
            if delta.embedding is None:
                raise ApiError(500, f"The model's output for input {index} is not a number.", code="model_error")
            found[index] = delta.embedding
            timer.count(index, len(prompts[index]), delta)
    return found
