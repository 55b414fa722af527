"""POST /v1/embeddings."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Literal

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field

from hotseat_engine.api.errors import RequestError
from hotseat_engine.embedding import vectors
from hotseat_server.apis.common.openai_shapes import Unsupported
from hotseat_server.apis.openai.requests import Texts, as_prompt_list, tokens_to_keep
from hotseat_server.generation import embedding
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.http.body import Body
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply

MAX_INPUTS = 2048


class EmbeddingRequest(Body):
    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
    """One of the model's sentence-transformers prompts, to go before each text in place of its default prompt."""
    dimensions: int | None = None
    """Keep this many of each vector's first numbers."""
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    """Keep this many of each input's first tokens. -1 keeps what the model takes."""
    priority: int = 0
    lora_path: Unsupported = None

    def to_request(self) -> embedding.EmbeddingInputs:
        inputs = as_prompt_list(self.input)
        if len(inputs) > MAX_INPUTS:
            raise ApiError(400, f"A request may have {MAX_INPUTS} inputs, and this one has {len(inputs)}.", "input")
        return embedding.EmbeddingInputs(
            inputs=inputs,
            model=self.model,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
            keep_first_tokens=tokens_to_keep(self.truncate_prompt_tokens),
            priority=self.priority,
            size_bytes=self.size,
        )


def embedding_routes(pipeline: Pipeline) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])

    @router.post("/embeddings", openapi_extra=EmbeddingRequest.openapi())
    async def embed(request: Request) -> Response:
        return Reply(_answer(pipeline, RequestRecord.of(request.scope), await EmbeddingRequest.read(request)))

    return router


async def _answer(pipeline: Pipeline, record: RequestRecord, body: EmbeddingRequest) -> AsyncGenerator[Json, None]:
    try:
        result = await embedding.embed(pipeline, body.to_request(), record)
    except RequestError as error:
        advice = " truncate_prompt_tokens: -1 cuts it to fit." if error.code == "context_length_exceeded" else ""
        raise ApiError(400, f"{error}{advice}", error.param, error.code) from None
    yield {
        "id": f"embd-{record.id}",
        "object": "list",
        "model": result.model_name,
        "system_fingerprint": result.model.revision.id,
        "data": await asyncio.to_thread(_write_vectors, body, result),
        "usage": {"prompt_tokens": result.prompt_tokens, "total_tokens": result.prompt_tokens},
    }


def _write_vectors(body: EmbeddingRequest, result: embedding.Embeddings) -> list[Json]:
    """Encodes each vector here, so that the event loop has only to copy it. msgspec writes bytes as base64."""
    matrix = vectors.as_matrix(result.model.engine.prepared, result.vectors, body.dimensions)
    values = (row.tobytes() if body.encoding_format == "base64" else row.tolist() for row in matrix)
    return [
        {"object": "embedding", "index": index, "embedding": msgspec.Raw(msgspec.json.encode(value))}
        for index, value in enumerate(values)
    ]
