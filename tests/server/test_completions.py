"""Choices, logprobs, the cache's salt and the tokenizer's routes, through the official client."""

import pytest

from tests.support.models import EOS, saying

PARIS = list(b"Paris")


def complete(server, prompt="The capital of France is", **fields):
    return server.openai.completions.create(model="chat", prompt=prompt, extra_body={"temperature": 0} | fields)


def texts(answer):
    return [choice.text for choice in answer.choices]


def test_n_choices_for_each_prompt_streamed_or_not(server):
    fields = {"prompt": ["Once", "Twice"], "n": 3, "temperature": 1, "seed": 5, "max_tokens": 6, "ignore_eos": True}
    whole = complete(server, **fields)
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert len(set(texts(whole))) == 6
    assert texts(whole)[0] == texts(complete(server, **fields | {"prompt": "Once", "n": 1}))[0]
    streamed, counts = [""] * 6, []
    options = {"include_usage": True, "continuous_usage_stats": True}
    for chunk in server.openai.completions.create(
        model="chat", prompt="", stream=True, stream_options=options, extra_body=fields
    ):
        counts.append(chunk.usage.completion_tokens)
        for choice in chunk.choices:
            streamed[choice.index] += choice.text
    assert streamed == texts(whole)
    assert (counts[0], counts[-1], whole.usage.completion_tokens, counts) == (1, 36, 36, sorted(counts))


def test_best_of_returns_the_likeliest(server):
    fields = {"temperature": 1, "seed": 1, "max_tokens": 5, "ignore_eos": True}
    everyone = complete(server, n=5, logprobs=0, **fields).choices
    ranked = sorted(everyone, key=lambda choice: -sum(choice.logprobs.token_logprobs))
    best = complete(server, n=2, best_of=5, **fields)
    assert texts(best) == [choice.text for choice in ranked[:2]] != [choice.text for choice in everyone[:2]]
    assert (best.choices[0].logprobs, best.usage.completion_tokens) == (None, 25)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_every_prompt_token_and_then_the_generated_ones(server, max_tokens):
    prompt = PARIS * 8
    complete(server, prompt, max_tokens=1)
    (choice,) = complete(server, prompt, echo=True, logprobs=1, max_tokens=max_tokens, **saying("!")).choices
    logprobs = choice.logprobs
    assert choice.text == "Paris" * 8 + "!" * max_tokens
    assert ("".join(logprobs.tokens), len(logprobs.tokens)) == (choice.text, 40 + max_tokens)
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0], logprobs.text_offset[:2]) == (None, None, [0, 1])
    (next_one,) = complete(server, prompt[:4], logprobs=1, max_tokens=1).choices
    assert logprobs.top_logprobs[4] == next_one.logprobs.top_logprobs[0] | {"s": logprobs.token_logprobs[4]}


def test_the_end_token_is_a_generated_entry_too(server):
    (choice,) = complete(server, PARIS, echo=True, logprobs=1, max_tokens=1, logit_bias={EOS: 1000}).choices
    assert (choice.text, choice.logprobs.tokens[5:]) == ("Paris", ["<eos>"])
    assert choice.logprobs.token_logprobs[5] < -3


def test_prompt_logprobs_have_ranks(server):
    (choice,) = complete(server, PARIS, prompt_logprobs=1, max_tokens=1).choices
    first, *_, last = choice.prompt_logprobs
    assert (first, choice.logprobs, last[str(ord("s"))]["decoded_token"]) == (None, None, "s")
    assert min(entry["rank"] for entry in last.values()) == 1


def test_stop_reason_and_the_stop_string_in_the_output(server):
    def ending(**fields):
        (choice,) = complete(server, **saying(" Paris. Yes"), **fields).choices
        return choice.text, choice.stop_reason

    assert ending(stop="is.", include_stop_str_in_output=True) == (" Paris.", "is.")
    assert ending(stop_token_ids=[ord(".")]) == (" Paris", ord("."))
    assert complete(server, logit_bias={EOS: 100}, min_tokens=20).usage.completion_tokens == 20


def test_a_prompt_can_be_cut_to_its_end(server):
    def seen(**fields):
        return complete(server, "word " * 20_000 + "The capital of France is", echo=True, max_tokens=0, **fields)

    assert texts(seen(truncate_prompt_tokens=9)) == ["France is"]
    assert seen(truncation_length=41).usage.prompt_tokens == 41
    assert complete(server, "word " * 99, truncation_length=50).usage.prompt_tokens == 40


def test_no_two_pairs_of_salt_and_key_share_a_prefix(server):
    def cached(**fields):
        return complete(server, [7] * 20, max_tokens=1, **fields).usage.prompt_tokens_details.cached_tokens

    pairs = [("", ""), ("ab", ""), ("", "ab"), ("a", "b"), ('a", "b', ""), ('["a", "b"]', "")]
    for expected in (0, 16):
        assert [cached(cache_salt=salt, extra_key=key) for salt, key in pairs] == [expected] * len(pairs)


def test_the_request_id_is_honoured_or_made(server):
    def answered(**headers):
        response = server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
        assert response.json()["id"] == f"cmpl-{response.headers['x-request-id']}"
        return response.headers["x-request-id"]

    assert answered(**{"X-Request-Id": "mine-1"}) == "mine-1"
    assert len({answered(), answered(), answered(**{"X-Request-Id": "a b"}), "a b"}) == 4
    server.wait_for_log(
        r"id=mine-1 method=POST path=/v1/completions status=200 model=chat revision=\w+ prompt_tokens=1 "
    )


@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_tokenize_and_detokenize(server, prefix):
    def post(route, **fields):
        return server.http.post(f"{prefix}/{route}", json=fields).json()

    assert post("tokenize", prompt="Paris") == {"tokens": PARIS, "count": 5, "max_model_len": 32_768}
    assert post("tokenize", prompt="a" * 50_000)["count"] == 50_000
    assert post("detokenize", tokens=[EOS, *PARIS]) == {"prompt": "<eos>Paris"}
    chat = post("tokenize", messages=[{"role": "user", "content": "Hi"}], return_token_strs=True)
    assert (chat["tokens"], chat["token_strs"]) == (list(b"[user]Hi[assistant]"), list("[user]Hi[assistant]"))
    assert post("tokenize", prompt="a", model="other")["error"]["code"] == "model_not_found"
    assert server.http.get(f"{prefix}/tokenizer_info").json()["eos_token"] == "<eos>"


def test_the_server_describes_itself(server):
    assert server.openai.models.retrieve("tiny").max_model_len == 32_768
    assert server.http.get("/v1/models/other").status_code == 404
    info = server.http.get("/.well-known/serviceinfo").json()
    assert (info["version"], info["software"]["version"]) == (0.2, server.http.get("/version").json()["version"])
    assert info["software"].keys() == {"name", "version", "repository", "homepage"}
    urls = {name: api["rel_url"] for name, api in info["api"].items()}
    assert urls == {"openai": "/v1", "responses": "/v1", "anthropic": "", "koboldai": "/api", "rerank": ""}
    assert all(server.http.get(api["documentation"]).is_success for api in info["api"].values())
    assert "openapi.json" in server.http.get("/docs").text
    assert "lite.koboldai.net" in server.http.get("/").text
    document = server.http.get("/openapi.json")
    assert '"#/components/schemas/Message"' in document.text
    assert "Message" in document.json()["components"]["schemas"]
