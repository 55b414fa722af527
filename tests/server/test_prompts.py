"""Prompts and offsets with a tokenizer that adds BOS and a leading space, and the threads that tokenize."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import tokenizers

from hotseat_engine.api.request import Sample
from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData
from hotseat_server.apis.kobold.requests import GenerateRequest
from hotseat_server.apis.openai.requests import CompletionRequest
from hotseat_server.generation.admission import Threads
from hotseat_server.generation.logprobs import Logprobs
from hotseat_server.http.body import Body


@pytest.fixture(scope="module")
def served():
    pieces = ["<s>", "▁", *"abcdefgh"]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    made.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    made.add_special_tokens(["<s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = Tokenizer(TokenizerData(made.to_str(), None, {"bos_token": "<s>"}), 20)
    plan = SimpleNamespace(max_model_len=20)
    return SimpleNamespace(tokenizer=tokenizer, engine=SimpleNamespace(prepared=SimpleNamespace(plan=plan)))


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        (GenerateRequest, {"memory": "ab", "prompt": "cd"}, "<s>▁abcd"),
        (GenerateRequest, {"memory": "ab", "prompt": "<s>cd"}, "<s>▁abcd"),
        (GenerateRequest, {"memory": "ab", "prompt": "c" * 9000 + "def"}, "<s>▁abcccdef"),
        (GenerateRequest, {"memory": "a" * 9000 + "b", "prompt": "def"}, "<s>aaaaaaabf"),
        (GenerateRequest, {"prompt": "<s>" + "c" * 30}, "<s>ccccccccc"),
        (GenerateRequest, {}, "<s>"),
        (CompletionRequest, {"prompt": "abcdef", "truncate_prompt_tokens": 3}, "<s>ef"),
        (CompletionRequest, {"prompt": "<s>a"}, "<s>a"),
        (CompletionRequest, {"prompt": "a", "add_bos_token": False}, "▁a"),
        (CompletionRequest, {"prompt": [2, 3]}, "ab"),
    ],
)
def test_bos_is_there_once_and_stays_when_the_prompt_is_cut(served, kind, fields, expected):
    (tokens,) = kind.parse(json.dumps(fields).encode()).tokenize(served, 10)
    assert "".join(map(served.tokenizer.backend.id_to_token, tokens)) == expected


def test_offsets_count_only_what_the_text_shows(served):
    prompt, writer = served.tokenizer.encode("a b"), Logprobs(served.tokenizer)
    writer.expect_prompt("a b", len(prompt))
    written = writer.for_completion([Sample(token) for token in [*prompt, 0, 4]])
    assert (written["tokens"], written["text_offset"]) == (["<s>", *" a b", "<s>", "c"], [0, 0, 0, 1, 2, 3, 3])


def test_large_requests_leave_threads_for_small_ones_even_when_their_clients_hang_up():
    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(3))
        threads, may_end = Threads(), threading.Event()
        large = Body.parse(json.dumps({"text": "a" * 300_000}).encode())
        waiting = [asyncio.create_task(threads.run(large, may_end.wait)) for _ in range(9)]
        try:
            await asyncio.sleep(0.01)
            waiting[0].cancel()
            await asyncio.sleep(0.01)
            assert await asyncio.wait_for(threads.run(Body.parse(b"{}"), lambda: "small"), 20) == "small"
        finally:
            may_end.set()
        assert await asyncio.gather(*waiting[1:]) == [True] * 8

    asyncio.run(run())
