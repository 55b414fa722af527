"""/rerank and /score on a real cross-encoder."""

import numpy
import pytest

from tests.support.embedders import MARCO
from tests.support.models import real

QUERY = "Where do cats sleep?"
DOCUMENTS = [
    "Shares fell on Monday.",
    "Cats sleep in warm places.",
    "",
    "Ünï 你好 [SEP] cats",
    "Cats may rest. " * 9000,
]
CHECK = {"prompt": QUERY, "near": DOCUMENTS[1], "far": DOCUMENTS[0]}
BODY = {"query": QUERY, "documents": DOCUMENTS[:2]}


def load(server, model, **settings):
    return server.http.post("/v1/model/load", json={"model": str(model), **settings})


@pytest.fixture(scope="module")
def marco(empty):
    assert load(empty, real(MARCO), served_model_name="marco", checks=[CHECK]).is_success
    assert (empty.status()["capabilities"], empty.status()["vectorSpace"]) == (["rerank"], None)
    return empty


def test_scores_are_those_of_sentence_transformers(marco):
    import torch
    from sentence_transformers import CrossEncoder

    oracle = CrossEncoder(str(real(MARCO)), device="cpu", activation_fn=torch.nn.Identity())
    logits = oracle.predict([(QUERY, each) for each in DOCUMENTS], batch_size=1)
    data = marco.http.post("/score", json={"text_1": QUERY, "text_2": DOCUMENTS}).json()["data"]
    scores = numpy.array([each["score"] for each in data])
    # Logits show the errors that a score near 0 or 1 would hide.
    assert numpy.abs(numpy.log(scores / (1 - scores)) - logits).max() < 0.002


def test_every_route_gives_the_same_scores_in_its_own_shape(marco):
    before = marco.metric("vllm:prompt_tokens_total")
    scored = marco.http.post("/v1/score", json={"queries": [QUERY] * 2, "documents": DOCUMENTS[:2]}).json()
    low, high = (each["score"] for each in scored["data"])
    assert 0 < low < 0.01 < 0.99 < high < 1
    assert scored["usage"]["total_tokens"] == marco.metric("vllm:prompt_tokens_total") - before == 27
    best = {"index": 1, "relevance_score": high}
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        answer = marco.http.post(route, json=BODY | {"model": "marco", "top_n": 9}).json()
        assert (answer["model"], answer["usage"], len(answer["results"])) == ("marco", scored["usage"], 2)
        assert answer["results"][0] == best | {"document": {"text": DOCUMENTS[1]}}
    objects = {"documents": [{"body": each} for each in DOCUMENTS[:2]], "rank_fields": ["body"]}
    answer = marco.http.post("/v1/rerank", json=BODY | objects | {"top_n": 1, "return_documents": False}).json()
    assert answer["results"] == [best]


@pytest.mark.parametrize(
    ("route", "fields", "param", "words"),
    [
        ("/rerank", {"query": None}, "query", "query is required"),
        ("/rerank", {"documents": []}, "documents", "from 1 to 2048 items"),
        ("/rerank", {"documents": ["a", {"image": "b"}]}, "documents[1]", "Document 1 has no text"),
        ("/rerank", {"documents": DOCUMENTS, "truncation": False}, "documents", "Document 4 and its query"),
        ("/rerank", {"top_n": -1}, "top_n", "greater than or equal to 0"),
        ("/score", {"text_1": "a", "documents": None, "text_2": ["a"] * 2049}, "text_2", "has 2049"),
        ("/score", {"queries": ["a"] * 3}, "queries", "one for each of the 2 documents"),
        ("/v1/completions", {"prompt": "a"}, "model", "is a reranker, and generates no text. Use /v1/rerank"),
        ("/v1/embeddings", {"input": "a"}, "model", "is a reranker, and gives no embeddings. Use /v1/rerank"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(marco, route, fields, param, words):
    response = marco.http.post(route, json=BODY | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], words in error["message"]) == (400, param, True), error


def test_checks_must_pass_and_a_generator_ranks_nothing(marco, tiny):
    for checks, words in (
        ([CHECK | {"near": CHECK["far"], "far": CHECK["near"]}], "which is no more than the"),
        ([{"prompt": "a", "expect": "b"}], "reranks, so it needs near and far"),
    ):
        response = load(marco, real(MARCO), checks=checks)
        assert (response.status_code, words in response.text) == (400, True), response.text
    assert load(marco, tiny).is_success
    marco.wait_for_log("offers no rerank, which the model before it did")
    assert "generates text, and ranks no documents" in marco.http.post("/v2/rerank", json=BODY).json()["message"]
