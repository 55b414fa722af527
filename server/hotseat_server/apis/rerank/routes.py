"""POST /rerank, which sorts documents, and POST /score, which scores pairs in their order."""

import asyncio
import time
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from hotseat_server.apis.rerank.requests import RerankRequest, ScoreRequest
from hotseat_server.generation import reranking
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.generation.rerun import note_entry
from hotseat_server.http.body import SMALL_BODY_BYTES
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply
from hotseat_spec.paths import RERANK_PATHS, SCORE_PATHS


def rerank_routes(pipeline: Pipeline) -> APIRouter:
    async def rerank(request: Request) -> Response:
        return Reply(_rank(pipeline, RequestRecord.of(request.scope), await RerankRequest.read(request)))

    async def score(request: Request) -> Response:
        return Reply(_score(pipeline, RequestRecord.of(request.scope), await ScoreRequest.read(request)))

    router = APIRouter(tags=["Rerank"])
    for path in RERANK_PATHS:
        router.add_api_route(path, rerank, methods=["POST"], openapi_extra=RerankRequest.openapi())
    for path in SCORE_PATHS:
        router.add_api_route(path, score, methods=["POST"], openapi_extra=ScoreRequest.openapi())
    return router


async def _rank(pipeline: Pipeline, record: RequestRecord, body: RerankRequest) -> AsyncGenerator[Json, None]:
    request = await _pairs(pipeline, record, body)
    answer = await reranking.score(pipeline, request, record)
    results = []
    for index, score in sorted(enumerate(answer.scores), key=lambda each: -each[1])[: body.top_n or None]:
        result: Json = {"index": index, "relevance_score": score}
        if body.return_documents:
            given = body.documents[index]
            result["document"] = {"text": request.pairs[index][1]} | (given if isinstance(given, dict) else {})
        results.append(result)
    # Cohere's clients read the tokens from meta, and the others from usage.
    meta = {"tokens": {"input_tokens": answer.prompt_tokens, "output_tokens": 0}}
    yield {"id": f"rerank-{record.id}", **_facts(answer), "results": results, "meta": meta}


async def _score(pipeline: Pipeline, record: RequestRecord, body: ScoreRequest) -> AsyncGenerator[Json, None]:
    answer = await reranking.score(pipeline, await _pairs(pipeline, record, body), record)
    data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(answer.scores)]
    yield {"id": f"score-{record.id}", "created": int(time.time()), **_facts(answer), "data": data}


async def _pairs(pipeline: Pipeline, record: RequestRecord, body: RerankRequest | ScoreRequest) -> reranking.PairInputs:
    note_entry(pipeline.host, body.model, record)
    # Documents that are objects may have 131,072 fields in all to write as text.
    return await asyncio.to_thread(body.to_request) if body.size > SMALL_BODY_BYTES else body.to_request()


def _facts(answer: reranking.Scores) -> Json:
    return {
        "object": "list",
        "model": answer.model_name,
        "system_fingerprint": answer.revision_id,
        "usage": {"prompt_tokens": answer.prompt_tokens, "total_tokens": answer.prompt_tokens},
    }
