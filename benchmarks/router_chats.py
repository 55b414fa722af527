"""Chats of several turns over three replicas, through the router and as a plain Service would spread them.

A Service sends each new connection to a random replica, so what it does to a chat depends on the client:

- A connection for each turn. This is the target's baseline. It is what people's chats get, since the openai client
  drops a connection after 5 idle seconds, and about what an application gets that has one pool for all its users.
- One connection for the whole chat. This is a Service's best case. It keeps the prefix, but ignores the load.

Each chat has the shared system prompt, a document of its own, and a question and an answer in each turn. Chats take
turns, as their users would. Together the caches hold all chats one and a half times over.
"""

import asyncio
import json
import os
import random
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import aiohttp

from benchmarks.servers import NAME, Running

CHATS, TURNS, AT_ONCE = 12, 5, 6
SYSTEM_TOKENS, DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 128, 512, 24, 32
_CHAT_TOKENS = SYSTEM_TOKENS + DOCUMENT_TOKENS + TURNS * (QUESTION_TOKENS + ANSWER_TOKENS + 12)


def flags(model: Path) -> list[str]:
    config = json.loads((model / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    # A key and a value, of two bytes to a number.
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_size
    cache_bytes = CHATS * _CHAT_TOKENS * token_bytes // 2
    threads = max(len(os.sched_getaffinity(0)) // 3, 1)
    return [f"--kv-cache-memory-bytes={cache_bytes}", "--max-model-len=2048", f"--cpu-threads={threads}"]


def words_of(model: Path) -> list[str]:
    """Words of one token each. The vocabulary marks a leading space with Ġ."""
    tokens = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]
    return [token[1:] for token in tokens if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()]


async def _run(title: str, url_for: Callable[[int], str], replicas: list[Running], words: list[str]) -> float:
    rng, prompt_tokens, cached_tokens = random.Random(title), 0, 0

    def say(role: str, tokens: int) -> dict[str, str]:
        return {"role": role, "content": " ".join(rng.choices(words, k=tokens))}

    def cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for replica in replicas for process in replica.processes())

    system = say("system", SYSTEM_TOKENS)
    waiting = deque((chat, 1, [system, say("user", DOCUMENT_TOKENS + QUESTION_TOKENS)]) for chat in range(CHATS))

    async def take_turns(session: aiohttp.ClientSession) -> None:
        nonlocal prompt_tokens, cached_tokens
        while waiting:
            chat, turn, messages = waiting.popleft()
            body = {"model": NAME, "messages": messages, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "seed": turn}
            async with session.post(f"{url_for(chat)}/v1/chat/completions", json=body) as response:
                answer = await response.json()
            prompt_tokens += answer["usage"]["prompt_tokens"]
            cached_tokens += answer["usage"]["prompt_tokens_details"]["cached_tokens"]
            if turn < TURNS:
                reply = {"role": "assistant", "content": answer["choices"][0]["message"]["content"] or ""}
                waiting.append((chat, turn + 1, [*messages, reply, say("user", QUESTION_TOKENS)]))

    began, cpu_before = time.perf_counter(), cpu_seconds()
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(force_close=True), raise_for_status=True
    ) as session:
        await asyncio.gather(*(take_turns(session) for _ in range(AT_ONCE)))
    rate = CHATS * TURNS * ANSWER_TOKENS / (time.perf_counter() - began)
    print(
        f"{title}: {rate:.1f} output tokens a second, {cached_tokens / prompt_tokens:.0%} of prompt tokens cached, "
        f"{cpu_seconds() - cpu_before:.0f} CPU-seconds in the replicas",
        flush=True,
    )
    return rate


async def compare(router_url: str, replicas: list[Running], words: list[str]) -> None:
    rng = random.Random(0)
    homes = [rng.choice(replicas) for _ in range(CHATS)]
    routed = await _run("Router", lambda chat: router_url, replicas, words)
    spread = await _run("Service, a connection for each turn", lambda chat: rng.choice(replicas).url, replicas, words)
    pinned = await _run("Service, a connection for each chat", lambda chat: homes[chat].url, replicas, words)
    print(f"The router gives {routed / spread:.2f} times the first, and {routed / pinned:.2f} times the second.")
