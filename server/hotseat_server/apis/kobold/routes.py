"""Generating, reading and stopping a generation, and counting tokens."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from hotseat_engine.api.request import Delta
from hotseat_server.apis.kobold.jobs import Job, Jobs
from hotseat_server.apis.kobold.requests import GenerateRequest
from hotseat_server.apis.kobold.soft_prompts import SoftPrompts
from hotseat_server.apis.openai.tokens import MAX_TEXT_LENGTH, ForModel, decode, encode, on_tokenizer
from hotseat_server.generation.logprobs import Logprobs
from hotseat_server.generation.pipeline import Pipeline, Run
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import Body, Items, read_body
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json, Reply


class Genkey(Body):
    genkey: str = ""

    @classmethod
    async def of(cls, request: Request) -> str:
        """SillyTavern sends no body."""
        content = await read_body(request)
        return cls.parse(content).genkey if content.strip() else request.query_params.get("genkey", "")


class CountRequest(ForModel):
    prompt: str = ""
    special: bool = True


class IdsRequest(ForModel):
    ids: Items[StrictInt] = Field([], max_length=MAX_TEXT_LENGTH)


class Generations:
    def __init__(self, pipeline: Pipeline, soft_prompts: SoftPrompts) -> None:
        self.jobs = Jobs()
        self._pipeline, self._soft_prompts = pipeline, soft_prompts
        self._started = time.monotonic()
        self._total = 0
        self._latest = {"last_process": 0.0, "last_eval": 0.0, "last_input_count": 0, "last_token_count": 0}
        self._latest |= {"last_seed": -1, "stop_reason": -1}

    def performance(self) -> Json:
        load = len(self._pipeline.queue)
        uptime = round(time.monotonic() - self._started, 1)
        return self._latest | {"total_gens": self._total, "queue": load, "idle": int(not load), "uptime": uptime}

    async def answer(self, request: Request, body: GenerateRequest, stream: bool) -> AsyncGenerator[Json, None]:
        """The events of a stream, or else the one whole answer. A job that is aborted answers with what it has."""
        outputs: defaultdict[int, list[Delta]] = defaultdict(list)
        news: asyncio.Queue[Delta | None] = asyncio.Queue()
        runs: list[Run] = []
        body.prefer_adapter(self._soft_prompts.chosen(request))

        async def work() -> None:
            began = first = time.monotonic()
            async with (
                self._pipeline.run(body, RequestRecord.of(request.scope)) as run,
                aclosing(run.deltas()) as deltas,
            ):
                runs.append(run)
                async for index, delta in deltas:
                    first = first if outputs else time.monotonic()
                    outputs[index].append(delta)
                    if index == 0:
                        job.pieces.append(delta.text)
                        news.put_nowait(delta)
            self._note(run, outputs[0][-1], first - began, time.monotonic() - first)

        # In a task of its own, so that an abort can end it wherever it waits.
        job = Job(asyncio.create_task(work()))
        job.task.add_done_callback(lambda _: news.put_nowait(None))
        try:
            with self.jobs.hold(request, body.genkey, job):
                while (delta := await news.get()) is not None:
                    if stream and delta.text:
                        yield {"token": delta.text, "finish_reason": None}
        finally:
            job.task.cancel()
            await asyncio.wait([job.task])
            error = None if job.task.cancelled() else job.task.exception()
        if error is not None:
            raise error
        if stream:
            yield {"token": "", "finish_reason": _finish_reason(outputs[0])}
        else:
            run = runs[0] if runs else None
            yield {
                "results": await asyncio.to_thread(lambda: [_result(body, run, outputs[at]) for at in range(body.n)])
            }

    def _note(self, run: Run, last: Delta, prompt_seconds: float, output_seconds: float) -> None:
        seed = run.prompts[0].params.seed
        self._total += 1
        self._latest = {
            "last_process": round(1000 * prompt_seconds / run.prompt_tokens, 2),
            "last_eval": round(1000 * output_seconds / max(run.completion_tokens - 1, 1), 2),
            "last_input_count": run.prompt_tokens,
            "last_token_count": run.completion_tokens,
            "last_seed": -1 if seed is None else seed,
            "stop_reason": 0 if last.finish_reason == "length" else 1 if last.stop_reason is None else 2,
        }


def _finish_reason(deltas: list[Delta]) -> str:
    return (deltas and deltas[-1].finish_reason) or "length"


def _result(body: GenerateRequest, run: Run | None, deltas: list[Delta]) -> Json:
    samples, logprobs = [delta.sample for delta in deltas if delta.sample], None
    if run and body.logprobs:
        writer = Logprobs(run.served.tokenizer)
        logprobs = writer.for_chat(samples) | writer.for_completion(samples)
    return {
        "text": "".join(delta.text for delta in deltas),
        "finish_reason": _finish_reason(deltas),
        "logprobs": logprobs,
        "prompt_tokens": run.prompt_tokens if run else 0,
        "completion_tokens": len(samples),
    }


def kobold_routes(pipeline: Pipeline, soft_prompts: SoftPrompts) -> APIRouter:
    router, generations = APIRouter(prefix="/api", tags=["KoboldAI"]), Generations(pipeline, soft_prompts)

    @router.post("/latest/generate", include_in_schema=False)
    @router.post("/v1/generate", openapi_extra=GenerateRequest.openapi())
    async def generate(request: Request) -> Response:
        return Reply(generations.answer(request, await GenerateRequest.read(request), False))

    @router.post("/extra/generate/stream", openapi_extra=GenerateRequest.openapi())
    async def stream(request: Request) -> Response:
        body = await GenerateRequest.read(request)
        if body.n > 1:
            raise ApiError(400, "n must be 1 in a stream, whose events do not say which result they are of.", "n")
        return Reply(generations.answer(request, body, True), True, pipeline.settings().send_timeout)

    @router.get("/extra/generate/check", include_in_schema=False)
    @router.post("/extra/generate/check", openapi_extra=Genkey.openapi())
    async def check(request: Request) -> Json:
        job = generations.jobs.find(request, await Genkey.of(request))
        return {"results": [{"text": "".join(job.pieces) if job else ""}]}

    @router.post("/extra/abort", openapi_extra=Genkey.openapi())
    async def abort(request: Request) -> Json:
        if job := generations.jobs.find(request, await Genkey.of(request)):
            job.task.cancel()
        return dict.fromkeys(("success", "done"), "true" if job else "false")

    @router.post("/extra/tokencount", openapi_extra=CountRequest.openapi())
    async def count_tokens(request: Request) -> Response:
        body = await CountRequest.read(request)

        def work(served: LoadedModel) -> Json:
            ids = encode(served, body.prompt, body.special)
            return {"value": len(ids), "ids": ids}

        return on_tokenizer(pipeline, body, work)

    @router.post("/extra/detokenize", openapi_extra=IdsRequest.openapi())
    async def detokenize_ids(request: Request) -> Response:
        body = await IdsRequest.read(request)
        return on_tokenizer(pipeline, body, lambda at: {"result": decode(at, body.ids, "ids"), "success": True})

    @router.get("/extra/perf")
    async def performance() -> Json:
        return generations.performance()

    return router
