"""The routes under /v1."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from fastapi import APIRouter, Request, Response

from hotseat_engine.request import Delta, SamplingParams
from hotseat_server.body import read_body
from hotseat_server.generation import generate
from hotseat_server.metrics import Metrics
from hotseat_server.openai.reply import Reply
from hotseat_server.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from hotseat_server.openai.shapes import ChatChoice, Choice, Json, TextChoice, usage
from hotseat_server.switching.gate import Gate
from hotseat_server.switching.served import Served

Prompts = list[tuple[list[int], SamplingParams]]


def openai_routes(gate: Gate, metrics: Metrics) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())

    @router.get("/models")
    async def models() -> Json:
        served = gate.latest()
        context = served.engine.prepared.plan.max_model_len
        details = {"object": "model", "created": started, "owned_by": "hotseat", "max_model_len": context}
        return {"object": "list", "data": [{"id": name, **details} for name in served.names]}

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        body = CompletionRequest.parse(await read_body(request))

        def tokenize(served: Served) -> Prompts:
            prompts = [served.tokenizer.encode(each) if isinstance(each, str) else each for each in body.prompts()]
            context = served.engine.prepared.plan.max_model_len
            return [(prompt, body.params(context - len(prompt))) for prompt in prompts]

        return Reply(_answer(gate, metrics, body, tokenize, TextChoice), body.stream)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = ChatRequest.parse(await read_body(request))
        params = body.params()

        def tokenize(served: Served) -> Prompts:
            return [(served.tokenizer.encode_chat([message.for_template() for message in body.messages]), params)]

        return Reply(_answer(gate, metrics, body, tokenize, ChatChoice), body.stream)

    return router


async def _answer(
    gate: Gate, metrics: Metrics, body: GenerationRequest, tokenize: Callable[[Served], Prompts], shape: type[Choice]
) -> AsyncGenerator[Json, None]:
    """The chunks of a stream, or else the one whole answer."""
    arrived = time.monotonic()
    async with gate.bind() as served:
        head = {
            "id": f"{shape.id_prefix}-{uuid.uuid4().hex}",
            "object": shape.chunk_object if body.stream else shape.whole_object,
            "created": int(time.time()),
            "model": served.name_for(body.model),
            "system_fingerprint": served.revision.id,
        }
        prompts = await asyncio.to_thread(tokenize, served)
        choices = [shape(index, served.tokenizer, body.stream) for index in range(len(prompts))]
        outputs: list[list[Delta]] = [[] for _ in prompts]
        async with aclosing(generate(served, prompts, metrics, arrived)) as tokens:
            async for index, delta, sample in tokens:
                outputs[index].append(delta)
                if body.stream and (delta.text or delta.finish_reason or sample.logprob is not None):
                    yield head | {"choices": [choices[index].write(delta.text, [sample], delta.finish_reason)]}

    counts = usage(
        prompt_tokens=sum(len(prompt) for prompt, _ in prompts),
        cached_tokens=sum(output[-1].cached_tokens for output in outputs),
        completion_tokens=sum(map(len, outputs)),
    )
    if not body.stream:
        # With logprobs, a long answer takes a while to write.
        whole = await asyncio.to_thread(lambda: list(map(_whole, choices, outputs)))
        yield head | {"choices": whole, "usage": counts}
    elif body.stream_options.include_usage:
        yield head | {"choices": [], "usage": counts}


def _whole(choice: Choice, deltas: list[Delta]) -> Json:
    samples = [delta.sample for delta in deltas if delta.sample is not None]
    return choice.write("".join(delta.text for delta in deltas), samples, deltas[-1].finish_reason)
