"""POST /v1/embeddings."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.embedding import vectors
from hotseat_server.apis.openai.requests import Texts, Unsupported, each_of
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Body
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply
from hotseat_server.metrics.requests import Timer

MAX_INPUTS = 2048


class EmbeddingRequest(Body):
    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    """Keep this many of each vector's first numbers."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Keep this many of each input's first tokens. -1 keeps what the model takes."""
    priority: int = 0
    lora_path: Unsupported = None

    def count_inputs(self) -> int:
        if (count := len(each_of(self.input))) > MAX_INPUTS:
            raise ApiError(400, f"A request may have {MAX_INPUTS} inputs, and this one has {count}.", "input")
        return count

    def tokenize(self, served: LoadedModel) -> list[list[int]]:
        prepared, count = served.engine.prepared, self.truncate_prompt_tokens
        if count == 0:
            raise RequestError("truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")
        vectors.check_dimensions(prepared, self.dimensions)
        most_tokens = prepared.plan.max_model_len if count == -1 else count
        try:
            return vectors.tokenize_inputs(prepared, served.tokenizer, each_of(self.input), most_tokens)
        except RequestError as error:
            advice = " truncate_prompt_tokens: -1 cuts it to fit." if error.code == "context_length_exceeded" else ""
            raise RequestError(f"{error}{advice}", error.param, error.code) from None

    def write(self, served: LoadedModel, embeddings: list[bytes]) -> list[Json]:
        """Each vector is JSON already, so that the event loop has only to copy it. Bytes are written as base64."""
        matrix = vectors.as_matrix(served.engine.prepared, embeddings, self.dimensions)
        values = (row.tobytes() if self.encoding_format == "base64" else row.tolist() for row in matrix)
        return [
            {"object": "embedding", "index": index, "embedding": msgspec.Raw(msgspec.json.encode(value))}
            for index, value in enumerate(values)
        ]


def embedding_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])

    @router.post("/embeddings", openapi_extra=EmbeddingRequest.openapi())
    async def embed(request: Request) -> Response:
        return Reply(_answer(pipeline, RequestRecord.of(request.scope), await EmbeddingRequest.read(request)))

    return router


async def _answer(pipeline: Pipeline, record: RequestRecord, body: EmbeddingRequest) -> AsyncGenerator[Json, None]:
    count, params, checked = body.count_inputs(), SamplingParams(priority=body.priority), time.monotonic()
    async with pipeline.models.acquire(body.model) as (served, name):
        held = time.monotonic() - checked
        record.facts.update(model=name, revision=served.revision.id, held_seconds=round(held, 3))
        if served.engine.prepared.config.pooling is None:
            advice = "Use /v1/chat/completions or /v1/completions, or serve an embedding model."
            raise ApiError(
                400, f"The model {name} generates text, and gives no embeddings. {advice}", "model", "wrong_route"
            )
        with pipeline.queue.enter(count, body.priority):
            prompts = await pipeline.threads.run(body, lambda: body.tokenize(served))
            await pipeline.log_prompts(record, served, prompts)
            tokens = record.facts["prompt_tokens"] = sum(map(len, prompts))
            timer = pipeline.metrics.time_request(record, pipeline.settings(), held)
            try:
                embeddings = await _embed(served, prompts, params, timer)
            finally:
                timer.finish()
    yield {
        "id": f"embd-{record.id}",
        "object": "list",
        "model": name,
        "system_fingerprint": served.revision.id,
        "data": await asyncio.to_thread(body.write, served, embeddings),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def _embed(served: LoadedModel, prompts: list[list[int]], params: SamplingParams, timer: Timer) -> list[bytes]:
    embeddings = [b""] * len(prompts)
    async with aclosing(served.engine.generate([(prompt, params) for prompt in prompts])) as deltas:
        async for index, delta in deltas:
            if delta.refusal is not None:
                raise RequestError(delta.refusal[0], "input")
            if delta.embedding is None:
                raise ApiError(500, f"The model's output for input {index} is not a number.", code="model_error")
            embeddings[index] = delta.embedding
            timer.count(index, len(prompts[index]), delta)
    return embeddings
