"""A stream adds up to the whole answer, however the engine cuts the text.

The real routes, prompts and parsers run in this process. Only the engine is scripted, since no real one can be made
to cut a text at random places.
"""

import asyncio
import json
import random
import threading
from types import SimpleNamespace

import httpx
import pytest

from hotseat_engine.api.request import Delta, Sample
from hotseat_engine.process.client import EngineGone
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.apis.app import make_app
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.chat.formats import TOOL_CALL_FORMATS
from hotseat_server.generation.admission import AdmissionQueue
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.generation.prompts import build_prompts
from hotseat_server.hosting.host import Host
from hotseat_spec.settings import ServerSettings
from tests.support.models import prepared

CALL = '{"name": "a", "arguments": {"x": "</tool_call> }", "y": [1, -2.5e3, null]}}'
FRAGMENTS = (
    *("Hello", " ", "\n", "é\u2028", ";", "{", '"', "<", "<think>", "</think>", "</thi", "<tool_call>", "</tool_call>"),
    *("[TOOL_CALLS]", "<|python_tag|>", 'a[ARGS]{"x": 1}', CALL, CALL[:30], f"[{CALL}, {CALL}]"),
    *(row.write(CALL) for row in TOOL_CALL_FORMATS.values()),
)
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "a"}}]}


class ScriptedPipeline(Pipeline):
    """Answers each request with `text`, cut at new random places, and then with `ending`."""

    def __init__(self, tiny, rng, **settings):
        settings, ready = ServerSettings(**settings), prepared(tiny, chat_template="{{ tools | length }}")
        super().__init__(None, None, lambda: settings)
        self.text, self.ending, self._rng = "", "stop", rng
        self._model = SimpleNamespace(
            engine=SimpleNamespace(prepared=ready, generate=self._deltas),
            tokenizer=Tokenizer(ready.tokenizer, ready.plan.max_model_len),
            settings=settings,
            sampling_defaults=dict,
            revision=SimpleNamespace(id="revision"),
        )

    def generate(self, request, record, write):
        prompts = build_prompts(request, self._model, [None], None)
        return write(
            RunningGeneration(request, self._model, "tiny", prompts, SimpleNamespace(count=lambda *_: None), "")
        )

    async def _deltas(self, sequences, client):
        places = sorted(self._rng.choices(range(len(self.text) + 1), k=15))
        for token, (start, end) in enumerate(zip([0, *places], [*places, None], strict=True), ord("a")):
            if end is None and isinstance(self.ending, Exception):
                raise self.ending
            yield 0, Delta(0, Sample(token, -1.0), self.text[start:end], self.ending if end is None else None, 0)


def client_of(pipeline):
    dialect_routers = [router for dialect in DIALECTS for router in dialect.make_routers(pipeline, False)]
    return httpx.AsyncClient(transport=httpx.ASGITransport(make_app(dialect_routers)), base_url="http://test")


def events(response):
    payloads = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


def chat_summary(choices):
    messages = [choice.get("delta") or choice["message"] for choice in choices]
    return {
        "content": "".join(message["content"] or "" for message in messages),
        "reasoning": "".join(message.get("reasoning", "") for message in messages),
        "calls": [call["function"] for message in messages for call in message.get("tool_calls", [])],
        "logprobs": [entry for choice in choices for entry in choice["logprobs"]["content"]],
        "finish_reasons": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
    }


@pytest.mark.parametrize("call_format", TOOL_CALL_FORMATS)
def test_a_chat_stream_adds_up_to_the_whole_answer(tiny, call_format):
    rng, seen = random.Random(call_format), []
    pipeline = ScriptedPipeline(tiny, rng, tool_call_parser=call_format)

    async def run():
        async with client_of(pipeline) as client:
            for _ in range(60):
                pipeline.text = rng.choice(["", "<think>Hm</think>"]) + "".join(rng.choices(FRAGMENTS, k=5))
                pipeline.ending = rng.choice(["stop", "length"])
                body = CHAT | {"logprobs": True, "parallel_tool_calls": rng.random() < 0.7}
                whole = (await client.post("/v1/chat/completions", json=body)).json()
                streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
                *chunks, last = events(await client.post("/v1/chat/completions", json=streamed))
                seen.append(chat_summary(whole["choices"]))
                assert chat_summary([chunk["choices"][0] for chunk in chunks]) == seen[-1], pipeline.text
                assert last["usage"] == whole["usage"]

    asyncio.run(run())
    assert all(any(summary[part] for summary in seen) for part in ("content", "reasoning", "calls"))


def test_a_plain_text_comes_out_unchanged_in_both_dialects_streamed_or_not(tiny):
    rng = random.Random(0)
    pipeline, body = ScriptedPipeline(tiny, rng), {"prompt": "Hi"}

    async def run():
        async with client_of(pipeline) as client:
            for _ in range(20):
                pipeline.text = "".join(rng.choices(FRAGMENTS, k=5))
                chunks = events(await client.post("/v1/completions", json=body | {"stream": True}))
                tokens = events(await client.post("/api/extra/generate/stream", json=body))
                assert [
                    (await client.post("/v1/completions", json=body)).json()["choices"][0]["text"],
                    "".join(chunk["choices"][0]["text"] for chunk in chunks),
                    (await client.post("/api/v1/generate", json=body)).json()["results"][0]["text"],
                    "".join(event["token"] for event in tokens),
                ] == [pipeline.text] * 4

    asyncio.run(run())


def test_an_error_after_the_first_token_is_the_last_event_in_the_dialects_shape(tiny):
    pipeline = ScriptedPipeline(tiny, random.Random(0))
    pipeline.text, pipeline.ending = "Some text first", EngineGone("It died.")

    async def stream(path):
        async with client_of(pipeline) as client:
            return await client.post(path, json={"prompt": "Hi", "stream": True})

    openai, kobold = asyncio.run(stream("/v1/completions")), asyncio.run(stream("/api/extra/generate/stream"))
    error = {"message": "It died.", "type": "server_error", "param": None, "code": "engine_gone"}
    assert (events(openai)[-1], openai.text.endswith("data: [DONE]\n\n")) == ({"error": error}, True)
    detail = {"msg": "It died.", "type": "service_unavailable"}
    assert events(kobold)[-1] == {"detail": detail, "token": "", "error": {"message": "It died."}}
    assert kobold.text.split("\n\n")[-2].startswith("event: error\n")


def test_a_full_server_refuses_a_large_request_that_would_have_to_wait_for_a_thread():
    host, may_end = Host(loader=None), threading.Event()
    pipeline = Pipeline(host, None, ServerSettings)
    pipeline.queue = AdmissionQueue(lambda model: 1)
    host.default.gate.open(model := SimpleNamespace(labels=host.default.labels))

    async def run():
        busy = asyncio.gather(*(pipeline.threads.run(300_000, may_end.wait, "") for _ in range(2)))
        try:
            async with client_of(pipeline) as client, asyncio.timeout(10):
                with pipeline.queue.enter(model, 1, 0, ""):
                    return await client.post("/v1/completions", json={"prompt": "a" * 300_000})
        finally:
            may_end.set()
            await busy

    assert asyncio.run(run()).json()["error"]["code"] == "queue_full"
