"""The requests of SillyTavern's three back ends and of KoboldAI Lite, with the fields that their sources give them."""

import json

import pytest

from hotseat_server.apis.kobold.requests import GenerateRequest
from hotseat_server.apis.openai.requests import CompletionRequest
from hotseat_server.generation.sampling import with_defaults
from tests.support.models import EOS, saying

PROMPT = "1, 2, 3,"
BREAKERS = ["\n", ":", '"', "*"]
KOBOLD_ORDER = [6, 0, 1, 3, 4, 2, 5]
# What both text-completion back ends get.
COMMON = {
    **{"prompt": PROMPT, "max_new_tokens": 12, "max_tokens": 12, "temperature": 0.7, "top_p": 0.5, "top_k": 0},
    **{"typical_p": 1, "typical": 1, "min_p": 0.01, "repetition_penalty": 1, "frequency_penalty": 0, "skew": 0},
    **{"presence_penalty": 0, "min_tokens": 0, "add_bos_token": True, "smoothing_factor": 0, "smoothing_curve": 1},
    **{"dry_allowed_length": 2, "dry_multiplier": 0, "dry_base": 1.75, "dry_penalty_last_n": 0, "top_a": 0, "tfs": 1},
    **{"max_tokens_second": 0, "stopping_strings": ["\nUser:", "6", ""], "stop": ["\nUser:", "6", ""]},
    **{"truncation_length": 8192, "ban_eos_token": False, "skip_special_tokens": True, "include_reasoning": True},
    **{"mirostat_mode": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "banned_strings": [], "ignore_eos": False},
    **{"xtc_threshold": 0.1, "xtc_probability": 0, "nsigma": 0, "top_n_sigma": 0, "min_keep": 0, "stream": False},
    **{"adaptive_target": -0.01, "adaptive_decay": 0.9, "api_server": "http://127.0.0.1:8000"},
}
APHRODITE = COMMON | {
    **{"api_type": "aphrodite", "model": "chat", "dry_sequence_breakers": json.dumps(BREAKERS), "n": 1},
    **{"custom_token_bans": [], "temperature_last": True, "eta_cutoff": 0, "epsilon_cutoff": 0},
    **{"spaces_between_special_tokens": True, "early_stopping": False, "include_stop_str_in_output": False},
    "no_repeat_ngram_size": 0,
}
KOBOLDCPP = COMMON | {
    **{"api_type": "koboldcpp", "dry_sequence_breakers": BREAKERS, "custom_token_bans": "", "trim_stop": True},
    **{"sampler_order": KOBOLD_ORDER, "rep_pen": 1, "rep_pen_range": 0, "repetition_penalty_range": 0},
    **{"guidance_scale": 1, "negative_prompt": "", "repeat_penalty": 1, "repeat_last_n": 0, "n_predict": 12},
    **{"num_predict": 12, "num_ctx": 8192, "mirostat": 0, "rep_pen_slope": 1},
}
OLDER = {"seed": -1, "sampler_seed": -1, "guided_grammar": "", "guided_json": {}, "grammar": "", "best_of": 1}
CLASSIC = {
    **dict.fromkeys(("use_story", "use_memory", "use_authors_note", "use_world_info", "singleline"), False),
    **{"prompt": PROMPT, "max_context_length": 8192, "max_length": 12, "rep_pen": 1.01, "rep_pen_range": 1024},
    **{"rep_pen_slope": 0.9, "temperature": 0.5, "tfs": 1, "top_a": 0, "top_k": 0, "top_p": 0.5, "min_p": 0},
    **{"typical": 1, "sampler_order": KOBOLD_ORDER, "use_default_badwordsids": False, "mirostat": 0, "grammar": ""},
    **{"mirostat_eta": 0.1, "mirostat_tau": 5, "stop_sequence": ["\nUser:", "6"]},
}
LITE = CLASSIC | {
    **{"n": 1, "max_context_length": 12288, "max_length": 1536, "memory": "Counting: ", "trim_stop": True},
    **{"genkey": "KCPP4321", "dynatemp_range": 0, "dynatemp_exponent": 1, "smoothing_factor": 0, "nsigma": 0},
    **{"banned_tokens": [], "render_special": False, "logprobs": False, "presence_penalty": 0, "logit_bias": {}},
    **{"quiet": True, "bypass_eos": False, "dry_multiplier": 0.8, "dry_base": 1.75, "dry_allowed_length": 2},
    **{"dry_penalty_last_n": 360, "dry_sequence_breakers": BREAKERS, "xtc_threshold": 0.2, "xtc_probability": 0},
}
# These clients send no seed, so a test that expects a certain text bans every other token.
SURE = saying(" 4, 5, 6, 7")


def events(response):
    assert response.status_code == 200, response.text
    payloads = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


@pytest.mark.parametrize("body", [APHRODITE, KOBOLDCPP, APHRODITE | OLDER, KOBOLDCPP | OLDER])
def test_sillytavern_text_completion(server, body):
    body = body | SURE
    assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == " 4, 5, "
    chunks = events(server.http.post("/v1/completions", json=body | {"stream": True, "logprobs": 10}))
    assert not any(chunk.keys() & {"error", "message", "detail"} for chunk in chunks)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert "".join(choice["text"] for choice in choices) == " 4, 5, "
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [1] * len(chunks)


@pytest.mark.parametrize("body", [APHRODITE, KOBOLDCPP])
def test_sillytavern_with_its_sliders_at_their_ends(server, body):
    ends = {"top_p": 0, "tfs": 0, "typical_p": 0, "dry_base": 1, "dry_multiplier": 5, "skew": -5, "top_k": -1}
    dynamic = {"dynamic_temperature": True, "dynatemp_low": 0, "dynatemp_high": 5, "dynatemp_range": 2.5}
    more = {"eta_cutoff": 20, "epsilon_cutoff": 9, "smoothing_factor": 10, "smoothing_curve": 10, "xtc_probability": 1}
    bans = {"ban_eos_token": True, "logit_bias": {EOS: 100}, "stop": [], "max_tokens": 3, "seed": 1}
    answer = server.http.post("/v1/completions", json=body | ends | dynamic | more | bans).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", 3)


def test_sillytavern_connects_and_counts(server):
    assert server.http.get("/v1/models").json()["data"][0]["id"] == "chat"
    props = server.http.get("/props").json()
    assert ("[assistant]" in props["chat_template"], props["default_generation_settings"]) == (True, {"n_ctx": 32_768})
    by_kobold = server.http.post("/api/extra/tokencount", json={"prompt": PROMPT, "special": False}).json()
    by_aphrodite = server.http.post("/v1/tokenize", json={"model": "chat", "prompt": PROMPT}).json()
    assert (by_kobold["value"], by_kobold["ids"]) == (by_aphrodite["count"], by_aphrodite["tokens"])


@pytest.mark.parametrize("body", [CLASSIC, LITE])
def test_kobold_clients_generate(server, body):
    body = body | SURE
    assert server.http.post("/api/v1/generate", json=body).json()["results"][0]["text"] == " 4, 5, "
    streamed = server.http.post("/api/extra/generate/stream", json=body)
    assert "[DONE]" not in streamed.text
    assert "".join(event["token"] for event in events(streamed)) == " 4, 5, "


def test_lite_may_call_a_private_address_and_any_other_site_may_not(server):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Private-Network": "true"}
    origins = ("https://lite.koboldai.net", "https://other.example")
    statuses = [
        server.http.options("/api/v1/generate", headers=asking | {"Origin": each}).status_code for each in origins
    ]
    assert statuses == [200, 400]


def test_lite_connects(server):
    def get(path):
        response = server.http.get(path, headers={"Origin": "https://lite.koboldai.net"})
        assert response.headers["access-control-allow-origin"] == "*"
        return response.json() if response.is_success else response.status_code

    assert get("/api/v1/model") == {"result": "hotseat/chat"}
    assert get("/api/v1/info/version") == {"result": "1.2.5"}
    assert get("/api/v1/config/max_context_length") == {"value": 32_768}
    features = get("/api/extra/version")
    assert (features["result"], features["protected"]) == ("KoboldCpp", False)
    # From this version on, Lite leaves the chat template to the server.
    assert [int(part) for part in features["version"].split(".")] >= [1, 88]
    assert get("/api/extra/true_max_context_length") == {"value": 32_768}
    assert (get("/api/extra/preloadstory"), get("/sdapi/v1/sd-models")) == ({}, 404)


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        (CompletionRequest, {"rep_pen": 1.2, "rep_pen_range": 0}, {"repetition_penalty": 1.2, "repetition_range": 1}),
        (CompletionRequest, {"custom_token_bans": "12,34", "seed": -1}, {"banned_tokens": [12, 34], "seed": None}),
        (CompletionRequest, {"custom_token_bans": "12", "sampler_seed": 0}, {"banned_tokens": [12], "seed": 0}),
        (CompletionRequest, {"dry_sequence_breakers": '["\\n", ","]'}, {"dry_sequence_breakers": ["\n", ","]}),
        (CompletionRequest, {"dry_sequence_breakers": ":,*"}, {"dry_sequence_breakers": [":", "*"]}),
        (CompletionRequest, {"dynatemp_low": 1, "dynatemp_high": 2}, {"dynatemp_max": None}),
        (CompletionRequest, {"dynamic_temperature": True, "dynatemp_high": 2}, {"dynatemp_max": 2}),
        (CompletionRequest, {"sampler_priority": ["XTC", 0, 2]}, {"sampler_order": ["xtc", "top_k", "top_p", "min_p"]}),
        (CompletionRequest, {"sampler_priority": [5], "temperature_last": True}, {"sampler_order": ["temperature"]}),
        (CompletionRequest, {"sampler_order": [13, 2]}, {"sampler_order": ["xtc", "min_p"]}),
        (
            CompletionRequest,
            {"sampler_order": [2, 0]},
            {"sampler_order": ["dry", "no_repeat_ngram", "top_p", "min_p", "top_k"]},
        ),
        (
            GenerateRequest,
            {"rep_pen": 1.1, "repeat_penalty": 1.3},
            {"repetition_penalty": 1.3, "repetition_range": 320},
        ),
        (GenerateRequest, {"sampler_seed": 0, "dry_penalty_last_n": -1}, {"seed": None, "dry_range": 0}),
        (GenerateRequest, {"temperature": 0.5, "dynatemp_range": 1}, {"dynatemp_min": 0, "dynatemp_max": 1.5}),
        (GenerateRequest, {"dynatemp_max": 3, "dynatemp_range": 1}, {"dynatemp_min": None, "dynatemp_max": 3}),
        (GenerateRequest, {"logit_bias": {"5": -1000}, "mirostat": 2}, {"logit_bias": {5: -100}, "mirostat_mode": 2}),
    ],
)
def test_what_their_fields_mean(kind, fields, expected):
    request = kind.parse(json.dumps({"prompt": "a"} | fields).encode()).to_request()
    meant = with_defaults(request, {})
    assert {name: meant.get(name) for name in expected} == expected


def test_temperature_last():
    request = CompletionRequest.parse(json.dumps(APHRODITE).encode()).to_request()
    assert request.sampling["sampler_order"][-2:] == ["xtc", "temperature"]
