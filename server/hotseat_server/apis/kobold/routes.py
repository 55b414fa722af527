"""Generating, reading and stopping a generation, and counting tokens."""

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from hotseat_server.apis.common.tokenizer import MAX_TEXT_LENGTH, TokenizerBody, decode, encode, on_tokenizer
from hotseat_server.apis.kobold.generator import KoboldGenerator
from hotseat_server.apis.kobold.requests import GenerateRequest
from hotseat_server.apis.kobold.results import EVENT_STREAM
from hotseat_server.apis.kobold.soft_prompts import SoftPrompts
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Body, Items, read_body
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json, Reply, json_response


class Genkey(Body):
    genkey: str = ""

    @classmethod
    async def of(cls, request: Request) -> str:
        """The genkey may also be in the query, and SillyTavern sends none at all."""
        content = await read_body(request)
        return cls.parse(content).genkey if content.strip() else request.query_params.get("genkey", "")


class CountRequest(TokenizerBody):
    prompt: str = ""
    special: bool = True


class IdsRequest(TokenizerBody):
    ids: Items[StrictInt] = Field([], max_length=MAX_TEXT_LENGTH)


def kobold_routes(pipeline: Pipeline, soft_prompts: SoftPrompts) -> APIRouter:
    router, generator = APIRouter(prefix="/api", tags=["KoboldAI"]), KoboldGenerator(pipeline, soft_prompts)

    @router.post("/latest/generate", include_in_schema=False)
    @router.post("/v1/generate", openapi_extra=GenerateRequest.openapi())
    async def generate(request: Request) -> Response:
        return Reply(generator.answer(request, await GenerateRequest.read(request), stream=False))

    @router.post("/extra/generate/stream", openapi_extra=GenerateRequest.openapi())
    async def stream(request: Request) -> Response:
        body = await GenerateRequest.read(request)
        if body.n > 1:
            raise ApiError(400, "n must be 1 in a stream, whose events do not say which result they are of.", "n")
        return Reply(generator.answer(request, body, stream=True), EVENT_STREAM, pipeline.settings().send_timeout)

    @router.get("/extra/generate/check", include_in_schema=False)
    @router.post("/extra/generate/check", openapi_extra=Genkey.openapi())
    async def check(request: Request) -> Json:
        job = generator.jobs.find(request, await Genkey.of(request))
        return {"results": [{"text": job.show_text() if job else ""}]}

    @router.get("/extra/last_logprobs", include_in_schema=False)
    @router.post("/extra/last_logprobs", openapi_extra=Genkey.openapi())
    async def last_logprobs(request: Request) -> Response:
        encoded = generator.jobs.last_logprobs(request, await Genkey.of(request))
        return json_response({"logprobs": encoded and msgspec.Raw(encoded)})

    @router.post("/extra/abort", openapi_extra=Genkey.openapi())
    async def abort(request: Request) -> Json:
        if job := generator.jobs.find(request, await Genkey.of(request)):
            job.task.cancel()
        return dict.fromkeys(("success", "done"), "true" if job else "false")

    @router.post("/extra/tokencount", openapi_extra=CountRequest.openapi())
    async def count_tokens(request: Request) -> Response:
        body = await CountRequest.read(request)

        def work(model: LoadedModel) -> Json:
            ids = encode(model, body.prompt, body.special)
            return {"value": len(ids), "ids": ids}

        return on_tokenizer(pipeline, request, body, work)

    @router.post("/extra/detokenize", openapi_extra=IdsRequest.openapi())
    async def detokenize_ids(request: Request) -> Response:
        body = await IdsRequest.read(request)
        return on_tokenizer(
            pipeline, request, body, lambda model: {"result": decode(model, body.ids, "ids"), "success": True}
        )

    @router.get("/extra/perf")
    async def performance() -> Json:
        return generator.performance()

    return router
