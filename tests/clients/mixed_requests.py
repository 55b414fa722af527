"""Seeded good, bad and abandoned requests for every route that generates, and a client that sends them."""

import asyncio
import json
from dataclasses import dataclass, field

import aiohttp

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
KOBOLD, KOBOLD_STREAM = "/api/v1/generate", "/api/extra/generate/stream"
STARTS = ("", "Once upon a time, in a land far away, there was ", "Notes of the meeting, in no order at all: ")
WORDS = ("the", "cat", "sat", "naïve", "日本", "🙂", "on", "mat", "\n")
SAMPLERS = (
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
    {"min_p": 0.05, "top_a": 0.1},
    {"tfs": 0.95, "typical_p": 0.9},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "presence_penalty": 0.3},
    {"dry_multiplier": 0.8, "no_repeat_ngram_size": 3},
    {"xtc_probability": 0.5, "smoothing_factor": 0.3, "nsigma": 2},
    {"dynatemp_min": 0.5, "dynatemp_max": 1.5, "temperature_last": True},
    {"mirostat_mode": 2},
    {"logit_bias": {"97": 4, "98": -100}, "custom_token_bans": [99]},
    {"stop": ["e", "ab"], "min_tokens": 2},
)
GRAMMARS = (
    {"guided_regex": "[a-z]{3,12}"},
    {"guided_choice": ["yes", "no", "peut-être"]},
    {"guided_json": {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}},
    {"grammar": 'root ::= [0-9]+ ("," [0-9]+)*'},
)
# The bias makes the model start a banned string often, so that output is held and taken back.
BANS = {"banned_strings": ["ab", "ba", "aaa"], "logit_bias": {"97": 5, "98": 5}}
BAD_FIELDS = (
    {"temperature": -1},
    {"temperature": "hot"},
    {"top_p": 2},
    {"n": 100_000},
    {"seed": 2**70},
    {"logit_bias": {"99999": 1}},
    {"stop_token_ids": [-1]},
    {"sampler_order": ["none"]},
    {"stop": ["x"] * 300},
    {"guided_regex": "("},
    {"grammar": "root ::= missing"},
)
BAD_BODIES = (b"", b"[]", b'{"prompt": "cut', b"\xff\xfe", b'{"stop":' + b"[" * 5000 + b"]" * 5000 + b"}")


@dataclass
class Request:
    kind: str
    path: str
    body: bytes
    streams: bool = False
    patience: float = 0
    """The seconds after which an abandoned request hangs up, unless it has a first event before that."""


@dataclass
class Outcome:
    status: int | str
    texts: dict[int, str] = field(default_factory=dict)
    errors: list = field(default_factory=list)


def make_request(rng):
    (kind,) = rng.choices(["good", "bad", "abandoned"], [6, 2, 2])
    path = rng.choice([COMPLETE, COMPLETE, CHAT, CHAT, KOBOLD, KOBOLD_STREAM])
    is_openai = path in (COMPLETE, CHAT)
    streams = rng.random() < 0.5 if is_openai else path == KOBOLD_STREAM
    prompt = rng.choice(STARTS) + " ".join(rng.choices(WORDS, k=rng.randint(1, 8)))
    length = 120 if kind == "abandoned" else rng.randint(2, 16)

    body = {"messages": [{"role": "user", "content": prompt}]} if path == CHAT else {"prompt": prompt}
    body |= {"max_tokens": length, "stream": streams} if is_openai else {"max_length": length}
    body |= {"seed": rng.randint(1, 2**31), "priority": rng.randint(-1, 1), "ignore_eos": kind == "abandoned"}
    body |= rng.choice([{}, {}, {"cache_salt": str(rng.random())}, {"genkey": str(rng.random())}])
    if is_openai and rng.random() < 0.08:
        body |= {"use_beam_search": True, "best_of": 3, "n": rng.randint(1, 2)}
    else:
        body |= rng.choice(SAMPLERS) | rng.choice([{}, {}, {}, BANS, rng.choice(GRAMMARS)])
        body |= {"n": 1 if path == KOBOLD_STREAM else rng.choice([1, 1, 1, 1, 2, 3])}
        body |= {"logprobs": 2 if path == COMPLETE else True} if rng.random() < 0.1 else {}
    if kind == "bad":
        if rng.random() < 0.2:
            return Request(kind, path, rng.choice(BAD_BODIES))
        body |= rng.choice(BAD_FIELDS)
    return Request(kind, path, json.dumps(body).encode(), streams, rng.choice([0.01, 0.1, 1, 5]))


def read_answer(request, content):
    documents = [content]
    if request.streams:
        lines = [line.removeprefix(b"data:").strip() for line in content.split(b"\n") if line.startswith(b"data:")]
        documents = [line for line in lines if line != b"[DONE]"]
    outcome, finished = Outcome(200), set()
    for document in map(json.loads, documents):
        if "error" in document or "detail" in document:
            outcome.errors.append(document)
            continue
        for place, choice in enumerate(document.get("choices", document.get("results", [document]))):
            message, index = choice.get("message") or choice.get("delta") or {}, choice.get("index", place)
            text = choice.get("text") or choice.get("token") or message.get("content") or ""
            outcome.texts[index] = outcome.texts.get(index, "") + text
            if choice.get("finish_reason") in ("stop", "length"):
                finished.add(index)
    if finished != set(range(json.loads(request.body).get("n", 1))):
        outcome.errors.append(f"the choices that finished are {finished}")
    return outcome


async def send(session, request):
    abandons = request.kind == "abandoned"
    try:
        async with asyncio.timeout(request.patience if abandons else None):
            async with session.post(request.path, data=request.body) as response:
                if response.status != 200:
                    return Outcome(response.status, errors=[await response.text()])
                if abandons and request.streams:
                    await response.content.readany()
                    response.close()
                    return Outcome("left in the stream")
                return read_answer(request, await response.read())
    except TimeoutError:
        if not abandons:
            raise
        return Outcome("left while waiting")


async def send_all(url, requests, connections):
    outcomes, queue = [None] * len(requests), enumerate(requests)

    async def client():
        async with aiohttp.ClientSession(url, headers={"Content-Type": "application/json"}) as session:
            for place, request in queue:
                outcomes[place] = await send(session, request)

    await asyncio.gather(*(client() for _ in range(connections)))
    return outcomes
