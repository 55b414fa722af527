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
from msgspec.structs import replace
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from hotseat_engine.api.request import Delta, Sample
from hotseat_engine.process.client import EngineGone
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.apis.app import make_app
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.chat.answers.formats import call_format_for
from hotseat_server.generation.admission import AdmissionQueue
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.generation.prompts import build_prompts
from hotseat_server.hosting.host import Host
from hotseat_spec.settings import ServerSettings
from tests.support.fake_engine import FakeLoader
from tests.support.models import prepared

CALL = '{"name": "a", "arguments": {"x": "</tool_call> }", "y": [1, -2.5e3, null]}}'
FRAGMENTS = (
    *("Hello", " ", "\n", "é\u2028", ";", "{", '"', "<", "<think>", "</think>", "</thi", "<tool_call>", "</tool_call>"),
    *("[TOOL_CALLS]", "<|python_tag|>", 'a[ARGS]{"x": 1}', CALL, CALL[:30], f"[{CALL}, {CALL}]"),
)
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "a"}}]}


class ScriptedPipeline(Pipeline):
    """Answers each request with `text`, cut at new random places, and then with `ending`."""

    def __init__(self, tiny, rng, **settings):
        settings, ready = ServerSettings(**settings), prepared(tiny, chat_template="{{ tools | length }}")
        super().__init__(Host(FakeLoader()), None, lambda: settings)
        self.text, self.ending, self._rng = "", "stop", rng
        self.stop_reason = None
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
            ending = {"finish_reason": self.ending, "stop_reason": self.stop_reason} if end is None else {}
            yield 0, replace(Delta(0, Sample(token, -1.0), self.text[start:end], None, 0), **ending)


def client_of(pipeline):
    dialect_routers = [router for dialect in DIALECTS for router in dialect.make_routers(pipeline, False)]
    return httpx.AsyncClient(transport=httpx.ASGITransport(make_app(dialect_routers)), base_url="http://test")


def events(response):
    payloads = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


def chat_summary(choice):
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return {
        "content": message["content"] or "",
        "reasoning": message.get("reasoning", ""),
        "calls": [(call["name"], call["arguments"]) for call in calls],
        "tokens": [entry["token"] for entry in choice["logprobs"]["content"]],
        "finish_reason": choice["finish_reason"],
    }


async def chat_both_ways(client, rng, **fields):
    """Checks that OpenAI's SDK adds a stream up to the whole answer. Returns that answer's summary and its usage."""
    body, cuts = CHAT | {"logprobs": True} | fields, rng.getstate()
    whole = (await client.post("/v1/chat/completions", json=body)).json()
    # Reasoning is counted in tokens, so the usage is equal only if the text is cut alike.
    rng.setstate(cuts)
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    chunks, state = events(await client.post("/v1/chat/completions", json=streamed)), ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    (choice,) = state.current_completion_snapshot.model_dump()["choices"]
    assert (chat_summary(choice), chunks[-1]["usage"]) == (chat_summary(whole["choices"][0]), whole["usage"])
    assert all(call["id"].count("call_") <= 1 for call in choice["message"]["tool_calls"] or [])
    return chat_summary(choice), whole["usage"]


@pytest.mark.parametrize("parser", ["hermes", "mistral", "llama3_json", "qwen3_coder"])
def test_a_chat_stream_adds_up_to_the_whole_answer(tiny, parser):
    rng, seen = random.Random(parser), []
    pipeline = ScriptedPipeline(tiny, rng, tool_call_parser=parser)
    fragments = [*FRAGMENTS, *[call_format_for(parser, None).write([("a", {"x": "a b", "y": [1]})])] * 8]

    async def run():
        async with client_of(pipeline) as client:
            for _ in range(15):
                pipeline.text = rng.choice(["", "<think>Hm</think>"]) + "".join(rng.choices(fragments, k=5))
                pipeline.ending, is_parallel = rng.choice(["stop", "length"]), rng.random() < 0.7
                summary, _ = await chat_both_ways(client, rng, parallel_tool_calls=is_parallel)
                assert is_parallel or len(summary["calls"]) <= 1
                seen.append(summary)

    asyncio.run(run())
    assert all(any(summary[part] for summary in seen) for part in ("content", "reasoning", "calls"))


@pytest.mark.parametrize(
    ("ending", "stop_reason", "arguments", "finish_reason"),
    [
        ("stop", 7, '{"x": "rm /"}', "tool_calls"),
        ("stop", "tmp", '{"x": "rm /', "stop"),
        ("length", None, '{"x": "rm /', "length"),
    ],
)
def test_only_a_call_that_the_model_has_ended_is_mended(tiny, ending, stop_reason, arguments, finish_reason):
    pipeline = ScriptedPipeline(tiny, rng := random.Random(0))
    pipeline.text = '<tool_call>{"name": "a", "arguments": {"x": "rm /'
    pipeline.ending, pipeline.stop_reason = ending, stop_reason

    async def run():
        async with client_of(pipeline) as client:
            return await chat_both_ways(client, rng)

    summary, _ = asyncio.run(run())
    assert (summary["calls"], summary["finish_reason"]) == ([("a", arguments)], finish_reason)


def test_the_tokens_of_a_thought_are_counted_with_its_markers(tiny):
    # These cuts give <think>, a, b, </think>, H and i.
    rng = SimpleNamespace(choices=lambda *_, k: [7, 8, 9, 17, 18], getstate=int, setstate=int)
    pipeline = ScriptedPipeline(tiny, rng)
    pipeline.text = "<think>ab</think>Hi"

    async def run():
        async with client_of(pipeline) as client:
            return await chat_both_ways(client, rng)

    _, usage = asyncio.run(run())
    assert (usage["completion_tokens"], usage["completion_tokens_details"]) == (6, {"reasoning_tokens": 4})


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
