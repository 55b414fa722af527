"""The KoboldAI API, on the tiny model, whose tokens are bytes."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.requests import Request

from hotseat_server.apis.kobold.jobs import KoboldJob, KoboldJobs
from tests.support.models import saying
from tests.support.server import wait_for

COUNTING = {"prompt": "1, 2, 3,"} | saying(" 4, 5, 6, 7")
ENDLESS = {"prompt": "a", "max_length": 25_000, "logit_bias": {ord("a"): 100}}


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


def test_too_much_input_is_cut_and_the_answer_leaves_it_a_fifth(server):
    fields = {"memory": "Weather:", "prompt": "It rains. " * 30_000}
    assert generate(server, **fields, max_context_length=64, max_length=3)["prompt_tokens"] == 61
    result = generate(server, **fields, max_context_length=40, max_length=1536, bypass_eos=True)
    assert (result["prompt_tokens"], result["completion_tokens"]) == (8, 32)
    assert generate(server, max_length=1)["prompt_tokens"] == 1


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
        assert running.result()["completion_tokens"] < 25_000
    assert so_far(server, "KCPP1234") == ""
    wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Authorization", "User-Agent"])
def test_two_users_with_one_genkey_each_reach_only_their_own(server, header):
    ann, bob = {header: "1"}, {header: "2"}
    with ThreadPoolExecutor() as threads:
        anns = threads.submit(generate, server, ann, **ENDLESS, genkey="KCPP1")
        wait_for(lambda: so_far(server, "KCPP1", ann))
        assert (so_far(server, "KCPP1", bob), abort(server, "KCPP1", bob)) == ("", "false")
        bobs = threads.submit(generate, server, bob, **ENDLESS | {"logit_bias": {ord("b"): 100}}, genkey="KCPP1")
        assert wait_for(lambda: so_far(server, "KCPP1", bob)).startswith("b")
        assert abort(server, "KCPP1", bob) == "true"
        bobs.result()
        assert (so_far(server, "KCPP1", ann)[:1], anns.done(), abort(server, "KCPP1", ann)) == ("a", False, "true")


def test_two_users_who_cannot_be_told_apart_reach_neither(server):
    with server.http.stream("POST", "/api/extra/generate/stream", json=ENDLESS | {"genkey": "KCPP2"}) as stream:
        generate(server, **COUNTING, max_length=1, genkey="KCPP2")
        assert (so_far(server, "KCPP2"), abort(server, "KCPP2"), stream.is_closed) == ("", "false", False)
        assert server.metric("vllm:num_requests_running") == 1
    wait_for(lambda: server.metric("vllm:num_requests_running") == 0)


def test_tokens_and_settings(server):
    counted = server.http.post("/api/extra/tokencount", json={"prompt": "Hi there", "special": False}).json()
    assert counted["value"] == len(counted["ids"]) == 8
    assert server.http.post("/api/extra/detokenize", json=counted).json() == {"result": "Hi there", "success": True}
    for version in ("v1", "latest"):
        names = ("max_length", "max_context_length", "soft_prompt", "soft_prompts_list")
        answers = [server.http.get(f"/api/{version}/config/{name}").json() for name in names]
        assert answers == [{"value": 7}, {"value": 32_768}, {"value": ""}, {"values": []}]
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


def test_lite_fetches_a_streams_logprobs_when_it_has_ended(server):
    def last(genkey, headers=None):
        return server.http.post("/api/extra/last_logprobs", json={"genkey": genkey}, headers=headers).json()["logprobs"]

    fields = COUNTING | {"max_length": 3, "logprobs": True}
    server.http.post("/api/extra/generate/stream", json=fields | {"genkey": "KCPP7"})
    assert last("KCPP7") == generate(server, **fields)["logprobs"]
    assert last("KCPP7")["tokens"] == list(" 4,")
    assert last("KCPP8") is last("") is last("KCPP7", {"user-agent": "another"}) is None
    generate(server, **COUNTING, max_length=1, genkey="KCPP7")
    assert last("KCPP7") is None


def test_only_the_latest_logprobs_are_kept():
    jobs, job, request = KoboldJobs(), KoboldJob(None, None), Request({"type": "http", "path": "/", "headers": []})
    large = bytes(12 << 20)
    for genkey in "abca":
        jobs.keep_logprobs(request, genkey, job, large)
    assert [genkey for genkey in "abc" if jobs.last_logprobs(request, genkey)] == ["a", "c"]
    jobs.keep_logprobs(request, "d", KoboldJob(None, None, is_ambiguous=True), b"{}")
    assert jobs.last_logprobs(request, "d") is None
