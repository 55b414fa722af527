"""The API, through the official client, on the tiny model, whose tokens are bytes."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.models import saying
from tests.support.server import wait_for

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PARIS = saying("Paris, bien sûr.")
LETTERS = {"logit_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 100)}
ONLY_F = {"type": "allowed_tools", "allowed_tools": {"tools": [{"function": {"name": "f"}}]}}


def chat(server, **fields):
    return server.openai.chat.completions.create(**{"model": "chat", "messages": QUESTION, "temperature": 0} | fields)


def complete(server, **fields):
    return server.openai.completions.create(**{"model": "chat", "prompt": "1, 2, 3,", "temperature": 0} | fields)


def test_models_are_listed_and_an_unknown_name_is_a_404_that_lists_them(server):
    assert [(model.id, model.max_model_len) for model in server.openai.models.list()] == [
        ("chat", 32_768),
        ("tiny", 32_768),
    ]
    assert chat(server, model="tiny", max_tokens=1).model == "tiny"
    with pytest.raises(openai.NotFoundError, match="Valid names: chat, tiny") as raised:
        chat(server, model="gpt-4", stream=True)
    assert raised.value.code == "model_not_found"


def test_chat_streamed_or_not(server):
    whole = chat(server, extra_body=PARIS)
    (choice,) = whole.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert choice.message.content == "Paris, bien sûr."
    assert whole.system_fingerprint == server.status()["serving"]["id"]

    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, extra_body=PARIS)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_chat_takes_text_parts_and_max_completion_tokens(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    answer = chat(server, messages=parts, max_completion_tokens=3, extra_body=PARIS)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Par", "length")
    assert answer.usage.prompt_tokens == len("[user]What is the capital of France?[assistant]")


def test_chat_logprobs(server):
    choice = chat(server, max_tokens=4, logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    for entry in entries:
        best, second, third = entry.top_logprobs
        assert (entry.token, entry.logprob) == (best.token, best.logprob)
        assert 0 >= best.logprob >= second.logprob >= third.logprob
    chunks = chat(server, max_tokens=4, logprobs=True, top_logprobs=3, stream=True)
    assert [chunk.choices[0].logprobs.content[0].token for chunk in chunks] == [entry.token for entry in entries]


def test_completion_logprobs_and_default_length(server):
    answer = complete(server, logprobs=2, **LETTERS)
    text, logprobs = answer.choices[0].text, answer.choices[0].logprobs
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (16, "length")
    assert "".join(logprobs.tokens) == text
    assert all(text.startswith(token, at) for token, at in zip(logprobs.tokens, logprobs.text_offset, strict=True))
    chosen = zip(logprobs.tokens, logprobs.top_logprobs, strict=True)
    assert logprobs.token_logprobs == [top[token] for token, top in chosen]


def test_prompts_as_token_ids_and_as_lists(server):
    ids = list(b"Paris")
    by_text = complete(server, prompt=["1, 2, 3,", "Paris"], max_tokens=8, **LETTERS).choices
    assert [choice.index for choice in by_text] == [0, 1]
    assert by_text[0].text == complete(server, max_tokens=8, **LETTERS).choices[0].text != by_text[1].text
    by_ids = complete(server, prompt=ids, max_tokens=8, **LETTERS)
    assert (by_ids.choices[0].text, by_ids.usage.prompt_tokens) == (by_text[1].text, len(ids))
    assert complete(server, prompt=[ids, ids], max_tokens=2, **LETTERS).usage.total_tokens == 14


def test_ignore_eos_runs_to_the_limit(server):
    answer = chat(server, max_tokens=20, extra_body=PARIS | {"ignore_eos": True})
    assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (20, "length")
    assert chat(server, max_tokens=20, extra_body=PARIS).usage.completion_tokens == 18


def test_a_seed_gives_the_same_text_alone_and_in_a_crowd(server):
    def story(seed):
        return complete(server, prompt="Once", temperature=1, top_p=0.9, seed=seed).choices[0].text

    with ThreadPoolExecutor(6) as threads:
        stories = list(threads.map(story, range(6)))
    assert len(set(stories)) == 6
    assert story(3) == stories[3]


@pytest.mark.parametrize(
    ("route", "fields", "param", "words"),
    [
        ("completions", {"prompt": None}, "prompt", "prompt is required"),
        ("completions", {"prompt": []}, "prompt", "The prompt is empty"),
        ("completions", {"prompt": ["a", 1]}, "prompt", "must be a string or a list of token ids"),
        ("completions", {"prompt": [2**70]}, "prompt", "is not among this model's 0 to 258"),
        ("completions", {"prompt": [1] * 40_000}, "prompt", "context length is 32768 tokens"),
        ("completions", {"max_tokens": 40_000, "stream": True}, "max_tokens", "context length is 32768 tokens"),
        ("completions", {"max_tokens": -1}, "max_tokens", "must be a whole number from 0"),
        ("completions", {"max_new_tokens": 40_000}, "max_new_tokens", "and max_new_tokens is 40000"),
        ("completions", {"rep_pen": 0}, "rep_pen", "rep_pen must be between"),
        ("completions", {"logit_bias": {"259": 1}}, "logit_bias", "is not among this model's"),
        ("completions", {"logit_bias": {"a": 1}}, "logit_bias", "token ids and numbers"),
        ("completions", {"custom_token_bans": "1,-2"}, "custom_token_bans", "is not among this model's"),
        ("completions", {"stop_token_ids": [2**70]}, "stop_token_ids", "is not among this model's"),
        ("completions", {"token_ban_ranges": [[[10**6], 0, 1]]}, "token_ban_ranges", "is not among this model's"),
        ("completions", {"min_tokens": 9, "max_tokens": 8}, "min_tokens", "at most max_tokens"),
        ("completions", {"sampler_priority": ["top_q"]}, "sampler_priority", "no sampler"),
        ("completions", {"n": 3, "best_of": 2}, "best_of", "at least n"),
        ("completions", {"n": 128, "prompt": ["a"] * 9}, "n", "1024 sequences"),
        ("completions", {"n": 128, "custom_token_bans": list(range(40_000))}, "n", "too large"),
        ("completions", {"n": 11, "use_beam_search": True}, "n", "10 at most"),
        ("completions", {"use_beam_search": True, "guided_regex": "a"}, "use_beam_search", "structured output"),
        ("completions", {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ("completions", {"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice", "together"),
        ("completions", {"guided_regex": "(a"}, "guided_regex", "unclosed group"),
        ("completions", {"guided_json": "{"}, "guided_json", "must be a JSON schema"),
        ("completions", {"guided_json": {"type": "thing"}}, "guided_json", "thing"),
        ("completions", {"guided_regex": "a" * 300_000}, "guided_regex", "longer than"),
        ("completions", {"grammar": "root ::= other"}, "grammar", "'other' not found"),
        ("completions", {"guided_grammar": "start: <|no_such_token|>"}, "guided_grammar", "no_such_token"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        ("chat/completions", {"tool_choice": ONLY_F}, "tool_choice", "allows f, which is not among the tools"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice", "no tools"),
        ("chat/completions", {"tool_choice": {"function": {"name": "f"}}}, "tool_choice", "not among the tools"),
        ("chat/completions", {"chat_template": "{{ 1 }}"}, "chat_template", "--trust-request-chat-template"),
        ("chat/completions", {"chat_template_kwargs": {"tools": 1}}, "messages", "tools"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a " * 20_000}]}, "messages", "is too long"),
        ("chat/completions", {"tool_choice": {"type": "function"}}, "tool_choice.function", "is required"),
        ("chat/completions", {"n": 128, "logprobs": True, "top_logprobs": 20}, "logprobs", "over 2097152 logprobs"),
        ("completions", {"token_ban_ranges": [[[1] * 300_000, 0, 9]]}, "token_ban_ranges", "ids in all"),
        ("embeddings", {"input": "a"}, "model", "generates text, and gives no embeddings"),
        ("detokenize", {"tokens": [-1]}, "tokens", "is not among this model's"),
        ("tokenize", {}, "prompt", "either prompt or messages"),
        ("completions", {"temperature": "hot"}, "temperature", "valid number"),
        ("completions", {"top_p": 2}, "top_p", "between 0 and 1"),
        ("completions", {"seed": 2**80}, "seed", "64-bit"),
        ("completions", {"stop": 5}, "stop", "valid list"),
        ("completions", {"lora_path": [None, None]}, "lora_path", "lora_path has 2 entries"),
        ("completions", {"suffix": "x"}, "suffix", "not supported"),
        ("chat/completions", {"messages": []}, "messages", "at least 1"),
        ("chat/completions", {"messages": [{"role": "robot"}]}, "messages[0].role", "'system'"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
            "only parts of type text",
        ),
        ("chat/completions", {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(server, route, fields, param, words):
    response = server.http.post(f"/v1/{route}", json={"prompt": "a", "messages": QUESTION} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"temperature": NaN}', b'{"a":' * 5000])
def test_a_body_that_is_not_a_json_object_is_a_400(server, body):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert "must be a JSON object" in response.json()["error"]["message"]


def test_half_an_emoji_is_read_as_a_replacement_character(server):
    body = rb'{"prompt": "\ud83d \\ud83d \ud83d\ude00 \ude00", "echo": true, "max_tokens": 0}'
    assert server.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == "\ufffd \\ud83d 😀 \ufffd"


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("/nothing", {"error"}),
        ("/v1/completions", {"error"}),
        ("/v1/load_lora_adapter", {"error"}),
        ("/api/nothing", {"detail"}),
        ("/props", {"detail"}),
        ("/v1/model/nothing", {"status", "message"}),
        ("/v1/lora/load", {"status", "message"}),
    ],
)
def test_a_404_or_405_has_the_shape_of_the_api_whose_path_it_is(server, path, keys):
    response = server.http.patch(path)
    assert (response.status_code, response.json().keys()) == (404 if path.endswith("nothing") else 405, keys)


def test_a_request_that_is_too_large_is_refused(server):
    assert server.complete(prompt="a" * 2**23).status_code == 413
    assert server.complete(unknown=[[]] * 600_000).status_code == 413
    assert server.complete(prompt="ab cd " * 10**6).json()["error"]["code"] == "context_length_exceeded"
    assert "may have 1024 prompts" in server.complete(prompt=["a"] * 1025).text


def test_nulls_and_unknown_fields_are_ignored(server):
    assert server.complete(stop=None, seed=None, n=1, tools=None, top_k=-1, mood="good").status_code == 200
    assert server.http.get("/v1/nothing").json()["error"]["message"] == "Not Found: GET /v1/nothing"


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_its_blocks(server, stream):
    body = json.dumps({"prompt": "a", "max_tokens": 30_000, "ignore_eos": True, "stream": stream})
    before = server.metric("vllm:generation_tokens_total")
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") > 0)
    wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:generation_tokens_total") - before < 30_000


def test_metrics_count_a_request_and_throughput_is_logged(server):
    names = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "request_success_total",
        "e2e_request_latency_seconds_count",
    ]
    before = [server.metric(f"vllm:{name}") for name in names]
    complete(server, prompt=[1, 2, 3], max_tokens=5, extra_body={"ignore_eos": True})
    assert [server.metric(f"vllm:{name}") - was for name, was in zip(names, before, strict=True)] == [3, 5, 1, 1]
    server.wait_for_log(r"Throughput: [\d.]+ prompt tokens/s .* output tokens/s; \d+ running")
    assert "Traceback" not in server.log
