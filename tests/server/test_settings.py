"""The server's settings and limits, changed as it runs, on a small model that can be made to say anything."""

import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
import torch
import transformers

from hotseat_server.generation.admission import THREADS
from tests.support.models import EOS, saying
from tests.support.server import Server, manifest, wait_for

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]
WIRE_NAMES = [
    "num_requests_waiting",
    "num_requests_running",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
    "cache_config_info",
    "lora_requests_info",
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
    "num_preemptions_total",
    "prefix_cache_queries_total",
    "prefix_cache_hits_total",
]
HISTOGRAMS = [
    "time_to_first_token_seconds",
    "request_time_per_output_token_seconds",
    "e2e_request_latency_seconds",
    "request_queue_time_seconds",
    "request_inference_time_seconds",
    "request_prefill_time_seconds",
    "request_decode_time_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
    "request_max_num_generation_tokens",
    "inter_token_latency_seconds",
    "time_per_output_token_seconds",
    "iteration_tokens_total",
]


@pytest.fixture(scope="module")
def small(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("settings")
    model, path = shutil.copytree(tiny, folder / "model"), folder / "chat.yaml"
    rules = {"stop_strings": ["QR"], "bad_words_ids": [[ord("Q"), ord("Q")]]}
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 9} | rules))
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"bad_words_ids": [[97], [98, 98]]}))
    path.write_text(manifest(model))
    with Server(folder, "-f", path, "--max-num-seqs", 4, "--admin-key", "root", key="root") as server:
        server.settled()
        server.configure = lambda **fields: server.settled(server.edit(path, manifest(model, server=fields)))
        server.switch = lambda nonce: server.settled(server.edit(path, manifest(model, rollout={"nonce": nonce})))
        yield server
        assert "Traceback" not in server.log


def chat(server, **fields):
    return server.openai.chat.completions.create(model="chat", messages=HELLO, extra_body=fields).choices[0]


def test_where_a_manifest_rules_the_admin_routes_say_what_to_edit(small):
    for response in (small.http.post("/v1/model/load", json={"model": "x"}), small.http.delete("/v1/model/unload")):
        assert response.status_code == 409
        assert re.search(r"edit spec.model in \S+chat.yaml", response.json()["message"])
    assert "edit spec.adapters in" in small.http.post("/v1/lora/load", json={}).json()["message"]


def test_defaults_come_from_the_request_the_server_and_the_model_in_that_order(small):
    def texts(**fields):
        asked = {"temperature": None, "max_tokens": None, "n": 4, "ignore_eos": True, "logprobs": 0, "seed": 1} | fields
        outputs = {tuple(choice["logprobs"]["token_logprobs"]) for choice in small.complete(**asked).json()["choices"]}
        return len(outputs), len(outputs.pop())

    small.configure()
    assert (texts(), texts(top_k=0, max_tokens=20)) == ((1, 9), (4, 20))
    small.configure(samplingDefaults={"topK": 0, "maxNewTokens": 12})
    assert (texts(), texts(top_k=1)) == ((4, 12), (1, 12))
    small.configure(generationConfig="none")
    assert texts() == (4, 16)


def test_the_models_own_stop_strings_and_bad_words_are_defaults(small):
    def text(**fields):
        biases = {ord("Q"): 100, ord("R"): 60}
        return small.complete(temperature=0, max_tokens=4, logit_bias=biases, **fields).json()["choices"][0]["text"]

    small.configure(generationConfig="auto")
    assert (text(), text(stop="never")) == ("", "QRQR")
    small.configure(generationConfig="none")
    assert text() == "QQQQ"


def test_the_models_own_bad_words_replace_the_brackets(small):
    biases = {"97": 100, "98": 70, "91": 40}
    fields = {"prompt": "x", "max_length": 4, "logit_bias": biases, "use_default_badwordsids": True, "temperature": 0}
    assert small.http.post("/api/v1/generate", json=fields).json()["results"][0]["text"] == "b[b["


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("auto", '<tool_call>\n{"name": "now", "arguments": {"é": 1}}\n</tool_call>'),
        ("llama3_json", '{"name": "now", "parameters": {"é": 1}}'),
        ("mistral", '[TOOL_CALLS][{"name": "now", "arguments": {"é": 1}}]'),
    ],
)
def test_a_call_that_the_model_chose_comes_with_its_reasoning_streamed_or_not(small, parser, text):
    small.configure(toolCallParser=parser)
    cut = {"truncate_prompt_tokens": -1, "max_tokens": 99}
    asked = {"messages": HELLO, "tools": TOOLS, "model": "chat", "extra_body": cut | saying(f"<think>é</think>{text}")}
    with small.openai.chat.completions.stream(**asked) as stream:
        choices = [stream.get_final_completion().choices[0], small.openai.chat.completions.create(**asked).choices[0]]
    for choice in choices:
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments, choice.finish_reason) == ("now", '{"é": 1}', "tool_calls")
        assert (choice.message.reasoning_content, choice.message.content or "") == ("é", "")
        assert (len(call.id) == 9) == (parser == "mistral")
    assert chat(small, tools=TOOLS, tool_choice="none", **cut, **saying(text)).message.content == text


@pytest.mark.parametrize("length_penalty", [1, 0.2])
def test_beam_search_finds_what_transformers_finds(small, tiny, length_penalty):
    oracle, ended = transformers.AutoModelForCausalLM.from_pretrained(tiny), 0
    settings = {"num_beams": 5, "num_return_sequences": 3, "max_new_tokens": 12, "length_penalty": length_penalty}
    asked = {"n": 3, "best_of": 5, "max_tokens": 12, "length_penalty": length_penalty, "use_beam_search": True}
    for prompt in ([first, 7] for first in range(6)):
        # A likely token stands in for EOS, so that some beams end early.
        end = int(oracle.generate(torch.tensor([prompt]), max_new_tokens=5)[0, -1])
        rows = oracle.generate(torch.tensor([prompt]), eos_token_id=[EOS, end], **settings)[:, 2:].tolist()
        expected = [row[: min([row.index(each) + 1 for each in (EOS, end) if each in row], default=12)] for row in rows]
        answer = small.complete(
            prompt=prompt, stop_token_ids=[end], logprobs=0, return_tokens_as_token_ids=True, **asked
        )
        found = [choice["logprobs"]["tokens"] for choice in answer.json()["choices"]]
        assert found == [[f"token_id:{token}" for token in row] for row in expected]
        ended += sum(len(row) < 12 for row in expected)
    assert ended


def test_streamed_text_is_the_whole_text_across_split_characters_and_stop_strings(small):
    for seed in range(10):
        biases = dict.fromkeys([*"é😀a".encode()], 20)
        asked = {"seed": seed, "temperature": 3, "top_k": 0, "max_tokens": 80, "logit_bias": biases, "stop": "éa"}
        lines = small.complete(**asked, stream=True).text.split("\n\n")[:-2]
        streamed = "".join(json.loads(line.removeprefix("data: "))["choices"][0]["text"] for line in lines)
        assert streamed == small.complete(**asked).json()["choices"][0]["text"]


def test_a_requests_own_template_documents_and_variables(small):
    small.configure(trustRequestChatTemplate=True, responseRole="bot", reasoningParser="none")
    template = "{{ documents[0].text }} {{ mood }} {{ tools[0].function.name }} {{ messages[0].content }}"
    fields = {"chat_template": template, "documents": [{"text": "Doc"}], "chat_template_kwargs": {"mood": "glad"}}
    tokens = small.http.post("/tokenize", json={"messages": HELLO, "tools": TOOLS} | fields).json()["tokens"]
    assert bytes(tokens) == b"Doc glad now Hello"
    message = chat(small, tools=TOOLS, **fields, **saying("<think>a")).message
    assert (message.role, message.content) == ("bot", "<think>a")


def test_a_slow_template_or_grammar_does_not_stall_others_and_a_deep_one_kills_nothing(small):
    small.configure(trustRequestChatTemplate=True)
    template = "{% for a in range(99999) %}{% for b in range(150) %}{% endfor %}{% endfor %}a"
    deep = "start: r0\n" + "".join(f'r{at}: "a" r{at + 1}\n' for at in range(12_000)) + 'r12000: "b"'
    (engine,) = small.workers()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(chat, small, chat_template=template, max_tokens=1)
        grammar = threads.submit(small.complete, guided_grammar=deep)
        answered = 0
        while not slow.done():
            answered += small.complete(max_tokens=1).status_code == 200
    assert (slow.result().index, answered > 2, grammar.result().status_code in (200, 400)) == (0, True, True)
    assert (small.workers(), small.complete().status_code) == ([engine], 200)


def test_templates_that_loop_for_ever_leave_other_routes_alone_and_end_with_their_clients(small):
    small.configure(trustRequestChatTemplate=True)
    template = "{% set all = range(99999) %}" + "{% for a in all %}" * 3 + "{% endfor %}" * 3
    body = json.dumps({"messages": HELLO, "chat_template": template})
    with ExitStack() as clients:
        for path in ["/v1/chat/completions", "/tokenize"] * THREADS:
            client = clients.enter_context(closing(HTTPConnection(small.url.removeprefix("http://"))))
            client.request("POST", path, body)
        wait_for(lambda: small.metric("vllm:num_requests_waiting") >= THREADS)
        assert (small.complete(max_tokens=1).status_code, small.http.get("/ready").status_code) == (200, 200)
    assert chat(small, max_tokens=1).index == 0


def test_a_root_path_may_be_the_start_of_a_route(small):
    small.configure(rootPath="/api")
    paths = ("/api/v1/model", "/api/api/v1/model", "/v1/models", "/api/v1/models")
    assert [small.http.get(path).status_code for path in paths] == [200] * 4
    small.configure()


def test_an_error_in_a_stream_is_its_last_event(small):
    stuck = {"grammar": 'root ::= "xyab"', "banned_strings": ["ab"], "stream": True, "max_tokens": 9}
    *_, error, done, _ = small.complete(**stuck).text.split("\n\n")
    assert (json.loads(error.removeprefix("data: "))["error"]["param"], done) == ("banned_strings", "data: [DONE]")
    *_, last, _ = small.http.post("/api/extra/generate/stream", json=stuck | {"prompt": "a"}).text.split("\n\n")
    assert last.startswith("event: error\ndata: ")
    assert json.loads(last.partition("data: ")[2]).keys() == {"detail", "token", "error"}


def test_past_the_queues_depth_the_answer_is_429_at_once(small):
    small.configure(maxWaitingRequests=2)
    (engine,) = small.workers()
    engine.suspend()
    with ThreadPoolExecutor() as threads:
        try:
            admitted = threads.submit(small.complete, n=6)
            wait_for(lambda: small.http.get("/api/extra/perf").json()["queue"] == 6)
            refused, with_grammar = small.complete(), small.complete(guided_regex="never compiled(")
            urgent = threads.submit(small.complete, priority=-1)
            wait_for(lambda: small.http.get("/api/extra/perf").json()["queue"] == 7)
        finally:
            engine.resume()
    assert (refused.status_code, refused.headers["retry-after"], admitted.result().status_code) == (429, "5", 200)
    assert (with_grammar.status_code, urgent.result().status_code) == (429, 200)
    assert small.complete(n=7).status_code == 200


def test_a_client_that_stops_reading_frees_its_blocks(small):
    small.configure(sendTimeout="200ms")
    before = small.metric("vllm:generation_tokens_total")
    fields = {"prompt": ["a"] * 1000, "max_tokens": 250, "ignore_eos": True, "stream": True, "logprobs": 5}
    with socket.create_connection((small.http.base_url.host, small.http.base_url.port)) as connection:
        body = json.dumps(fields)
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: small.metric("vllm:generation_tokens_total") > before)
        wait_for(lambda: small.metric("vllm:kv_cache_usage_perc") == small.metric("vllm:num_requests_waiting") == 0)
        assert small.metric("vllm:generation_tokens_total") - before < 100_000
        received = b""
        while b"[DONE]" not in received[-100:]:
            received += connection.recv(1 << 20)
        assert b"The client read nothing for 0.2 s" in received


def test_metrics_have_vllms_names_and_survive_a_switch(small):
    small.configure()

    def counts():
        return [small.metric(f"vllm:{name}_count", model_name="chat") for name in HISTOGRAMS]

    before = counts()
    small.complete(ignore_eos=True)
    small.switch("again")
    assert [now - was for now, was in zip(counts(), before, strict=True)] == [1] * 10 + [3, 3, 4]
    assert all(small.metric(f"vllm:{name}") >= 0 for name in WIRE_NAMES)
    assert small.metric("vllm:cache_config_info", block_size="16", num_gpu_blocks="64") == 1
    own = ("request_validation_seconds", "request_held_seconds", "switch_seconds")
    assert all(small.metric(f"hotseat_{name}_count") > 1 for name in own)


def test_custom_labels_are_those_allowed_and_bounded(small):
    small.configure(metricLabels=["team"], disableLogRequests=True)
    lines = small.log.count("\n")
    for header in ("{", "[1]", '{"team": "a", "user": "b"}', *(json.dumps({"team": n}) for n in range(70))):
        response = small.http.post("/v1/completions", json={"prompt": "a"}, headers={"x-custom-labels": header})
        assert response.status_code == 200
    text = small.http.get("/metrics").text
    assert ("user=" in text, len(set(re.findall('team="(.*?)"', text))) <= 67) == (False, True)
    assert [small.metric("vllm:request_success_total", team=team) for team in ("", "a", "0")] == [2, 1, 1]
    assert small.metric("vllm:request_success_total") == 73
    assert small.log.count("\n") <= lines + 1
