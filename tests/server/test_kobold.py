"""The KoboldAI API, on a real model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.server import wait_for

COUNTING = {"prompt": "1, 2, 3,", "temperature": 0}
ENDLESS = COUNTING | {"max_length": 3000, "bypass_eos": True}


def generate(server, headers=None, **fields):
    response = server.http.post("/api/v1/generate", json=fields, headers=headers)
    assert response.status_code == 200, response.text
    return response.json()["results"][0]


def so_far(server, genkey, headers=None):
    return server.http.post("/api/extra/generate/check", json={"genkey": genkey}, headers=headers).json()["results"][0][
        "text"
    ]


def abort(server, genkey, headers=None):
    return server.http.post("/api/extra/abort", json={"genkey": genkey}, headers=headers).json()["success"]


def test_generate_under_both_prefixes(server):
    fields = COUNTING | {"max_length": 20, "stop_sequence": ["6"]}
    expected = {
        "text": " 4, 5, ",
        "finish_reason": "stop",
        "logprobs": None,
        "prompt_tokens": 8,
        "completion_tokens": 8,
    }
    assert generate(server, **fields) == expected
    assert server.http.post("/api/latest/generate", json=fields | {"n": 2}).json() == {"results": [expected] * 2}
    assert generate(server, **fields, trim_stop=False)["text"] == " 4, 5, 6"
    perf = server.http.get("/api/extra/perf").json()
    assert [perf[name] for name in ("last_input_count", "last_token_count", "stop_reason", "idle")] == [8, 8, 2, 1]
    logprobs = generate(server, **fields, logprobs=True)["logprobs"]
    assert [entry["token"] for entry in logprobs["content"]] == logprobs["tokens"] == list(" 4, 5, 6")


def test_a_stream_has_exactly_the_events_that_lite_reads(server):
    text = server.http.post("/api/extra/generate/stream", json=COUNTING | {"max_length": 6}).text
    payloads = re.findall(r"event: message\ndata: (.*)\n\n", text)
    assert text == "".join(f"event: message\ndata: {payload}\n\n" for payload in payloads)
    events = list(map(json.loads, payloads))
    assert [event["finish_reason"] for event in events] == [None] * (len(events) - 1) + ["length"]
    assert "".join(event["token"] for event in events) == " 4, 5,"


def test_overflow_keeps_the_memory_and_the_end_of_the_prompt(server):
    fields = {"memory": "The password is zebra.\n", "prompt": "It rains. " * 30_000 + "\nThe password is"}
    result = generate(server, **fields, max_context_length=64, max_length=3, temperature=0)
    assert (result["prompt_tokens"], result["text"].startswith(" zebra")) == (61, True)
    result = generate(server, **fields, max_context_length=40, max_length=1536, bypass_eos=True)
    assert (result["prompt_tokens"], result["completion_tokens"]) == (8, 32)
    assert generate(server, max_length=1)["prompt_tokens"] == 1


def test_memory_and_prompt_that_fit_are_one_text_and_a_tag_can_be_a_stop(server):
    memory, prompt = "You are a pirate.\n", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    asked = {"temperature": 0, "max_length": 5}
    assert generate(server, memory=memory, prompt=prompt, **asked) == generate(server, prompt=memory + prompt, **asked)
    result = generate(server, prompt="a", stop_sequence=["<|im_start|>"], logit_bias={"1": 100}, **asked)
    assert (result["finish_reason"], result["completion_tokens"]) == ("stop", 1)


def test_default_bad_words_are_brackets_and_the_end(server):
    fields = {"prompt": "numbers = [1, 2, 3", "temperature": 0, "max_length": 4, "logit_bias": {"77": 50, "2": 100}}
    assert generate(server, **fields) | {"text": "", "finish_reason": "stop"} == generate(server, **fields)
    assert generate(server, **fields, use_default_badwordsids=True, ban_eos_token=True)["text"] == "]]]]"
    result = generate(server, **fields, use_default_badwordsids=True)
    assert (result["completion_tokens"], set(result["text"]) & set("[]")) == (4, set())


def test_banned_strings_and_grammar(server):
    fields = {"prompt": "The capital of France is", "temperature": 0, "max_length": 8}
    assert "Paris" in generate(server, **fields)["text"]
    assert "ari" not in generate(server, **fields, banned_tokens=["ARI"])["text"]
    assert generate(server, **COUNTING, max_length=9, banned_strings=["5, 6"])["text"].startswith(" 4, ")
    assert "5, 6" not in generate(server, **COUNTING, max_length=12, banned_strings=["5, 6"])["text"]
    assert generate(server, **fields, grammar='root ::= " " ("Lyon" | "Nice")')["text"] in (" Lyon", " Nice")
    assert generate(server, **fields, grammar='{"const": 5}')["text"] == "5"


def test_check_reads_and_abort_ends_a_generation_with_what_it_has(server):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(generate, server, **ENDLESS, genkey="KCPP1234")
        seen = wait_for(lambda: so_far(server, "KCPP1234"))
        assert (
            server.http.get("/api/extra/generate/check?genkey=KCPP1234").json()["results"][0]["text"].startswith(seen)
        )
        assert (so_far(server, "KCPP0000"), abort(server, "KCPP0000"), abort(server, "")) == ("", "false", "false")
        assert server.http.post("/api/extra/abort").json() == {"success": "false", "done": "false"}
        assert abort(server, "KCPP1234") == "true"
        assert running.result()["text"].startswith(seen)
        assert running.result()["completion_tokens"] < 3000
    assert so_far(server, "KCPP1234") == ""
    wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Authorization", "User-Agent"])
def test_two_users_with_one_genkey_each_reach_only_their_own(server, header):
    ann, bob = {header: "1"}, {header: "2"}
    with ThreadPoolExecutor() as threads:
        anns = threads.submit(generate, server, ann, **ENDLESS, genkey="KCPP1")
        wait_for(lambda: so_far(server, "KCPP1", ann))
        assert (so_far(server, "KCPP1", bob), abort(server, "KCPP1", bob)) == ("", "false")
        bobs = threads.submit(generate, server, bob, **ENDLESS | {"prompt": "a, b, c,"}, genkey="KCPP1")
        assert wait_for(lambda: so_far(server, "KCPP1", bob)).startswith(" d")
        assert abort(server, "KCPP1", bob) == "true"
        bobs.result()
        assert (so_far(server, "KCPP1", ann)[:1], anns.done(), abort(server, "KCPP1", ann)) == (" ", False, "true")


def test_two_users_who_cannot_be_told_apart_reach_neither(server):
    with server.http.stream("POST", "/api/extra/generate/stream", json=ENDLESS | {"genkey": "KCPP2"}) as stream:
        generate(server, **COUNTING, max_length=1, genkey="KCPP2")
        assert (so_far(server, "KCPP2"), abort(server, "KCPP2"), stream.is_closed) == ("", "false", False)
        assert server.metric("vllm:num_requests_running") == 1
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0)


def test_tokens_and_settings(server):
    counted = server.http.post("/api/extra/tokencount", json={"prompt": "Hi there", "special": False}).json()
    assert counted["value"] == len(counted["ids"]) == 2
    assert server.http.post("/api/extra/detokenize", json=counted).json() == {"result": "Hi there", "success": True}
    for version in ("v1", "latest"):
        names = ("max_length", "max_context_length", "soft_prompt", "soft_prompts_list")
        answers = [server.http.get(f"/api/{version}/config/{name}").json() for name in names]
        assert answers == [{"value": 256}, {"value": 4096}, {"value": ""}, {"values": []}]
    assert server.http.put("/api/v1/config/soft_prompt", json={"value": ""}).json() == {}


@pytest.mark.parametrize(
    ("route", "fields", "status", "words"),
    [
        ("v1/generate", {"max_length": 0}, 400, "max_length"),
        ("v1/generate", {"typical": 2}, 400, "typical must be between 0 and 1"),
        ("extra/generate/stream", {"grammar": "root ::= ("}, 400, "grammar"),
        ("extra/detokenize", {"ids": [10**9]}, 400, "in ids"),
        ("v1/nothing", {}, 404, "Not Found"),
    ],
)
def test_errors_have_kobolds_shape(server, route, fields, status, words):
    response = server.http.post(f"/api/{route}", json=fields)
    assert (response.status_code, response.json()["detail"].keys()) == (status, {"msg", "type"})
    assert words in response.json()["detail"]["msg"]
