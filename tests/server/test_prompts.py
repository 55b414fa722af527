"""Prompts and offsets with a tokenizer that adds BOS and a leading space, and the threads that tokenize."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from hotseat_engine.api.request import Sample
from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData
from hotseat_server.apis.common.logprobs import LogprobWriter
from hotseat_server.apis.kobold.requests import GenerateRequest
from hotseat_server.apis.openai.requests import CompletionRequest
from hotseat_server.generation.admission import WorkerThreads
from hotseat_server.generation.request import StoryInput
from hotseat_server.generation.tokenizing import tokenize_story, tokenize_text


@pytest.fixture(scope="module")
def tokenizer():
    pieces = ["<s>", "▁", *"abcdefgh"]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    made.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    made.add_special_tokens(["<s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(TokenizerData(made.to_str(), None, {"bos_token": "<s>"}), 20)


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
def test_bos_is_there_once_and_stays_when_the_prompt_is_cut(tokenizer, kind, fields, expected):
    request = kind.parse(json.dumps(fields).encode()).to_request()
    (given,) = request.inputs
    if isinstance(given, StoryInput):
        tokens = tokenize_story(tokenizer, given, room=10, eos_tokens=frozenset())
    else:
        special, keep_last = request.add_special_tokens, request.keep_last_tokens
        tokens = tokenize_text(tokenizer, given, add_special_tokens=special, keep_last=keep_last)
    assert "".join(map(tokenizer.backend.id_to_token, tokens)) == expected


def test_offsets_count_only_what_the_text_shows(tokenizer):
    prompt, writer = tokenizer.encode("a b"), LogprobWriter(tokenizer)
    writer.expect_prompt("a b", len(prompt))
    written = writer.for_completion([Sample(token) for token in [*prompt, 0, 4]])
    assert (written["tokens"], written["text_offset"]) == (["<s>", "", *"a b", "<s>", "c"], [0, 0, 0, 1, 2, 3, 3])


@pytest.mark.parametrize("text", ["\nA", "A b", " A", "  \n", "é😀A"])
def test_echoed_tokens_join_to_the_text_on_sentencepiece(text):
    pieces = ["▁", "A", "b", "▁A", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab, decoders = {piece: at for at, piece in enumerate(pieces)}, tokenizers.decoders
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "A"), ("▁", "b")], byte_fallback=True))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    made.decoder = decoders.Sequence(steps)
    tokenizer = Tokenizer(TokenizerData(made.to_str(), None, {}), 20)
    prompt, writer = tokenizer.encode(text), LogprobWriter(tokenizer)
    writer.expect_prompt(text, len(prompt))
    written = writer.for_completion([Sample(token, -1.0, []) for token in [*prompt, vocab["▁b"]]])
    assert "".join(written["tokens"]) == f"{text} b"
    assert written["top_logprobs"] == [{token: -1.0} for token in written["tokens"]]
    unspaced = Sample(vocab["▁b"], -5.0, [(vocab["b"], -0.1)])
    assert LogprobWriter(tokenizer, starts_text=True).for_completion([unspaced])["top_logprobs"] == [{"b": -5.0}]
    after_nothing = LogprobWriter(tokenizer, starts_text=True).for_completion([Sample(vocab["▁b"])] * 2)
    assert after_nothing["tokens"] == ["b", " b"]


def test_large_requests_leave_threads_for_small_ones_even_when_their_clients_hang_up():
    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(3))
        threads, may_end = WorkerThreads(), threading.Event()
        waiting = [asyncio.create_task(threads.run(300_000, may_end.wait, "")) for _ in range(9)]
        try:
            await asyncio.sleep(0.01)
            waiting[0].cancel()
            await asyncio.sleep(0.01)
            assert await asyncio.wait_for(threads.run(2, lambda: "small", ""), 20) == "small"
        finally:
            may_end.set()
        assert await asyncio.gather(*waiting[1:]) == [True] * 8

    asyncio.run(run())
