"""/v1/embeddings through the official client, and what keeps one embedding model from replacing another."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from hotseat_engine import LLM, RequestError
from tests.support.embedders import MINI, write_tiny_embedder
from tests.support.models import real

TEXTS = ["A cat sits on the mat.", "", "  Ünïcode, 你好 and [SEP] in a text\n", "Shares fell on Monday. " * 30, "Yes"]
TOO_LONG = "Every word counts, but only the first ones fit. " * 9000
CHECK = {"prompt": "A kitten sleeps.", "near": "A cat is napping.", "far": "Shares fell on Monday."}


def load(server, model, **settings):
    return server.http.post("/v1/model/load", json={"model": str(model), **settings})


@pytest.fixture(scope="module")
def mini(empty):
    assert load(empty, real(MINI), served_model_name="mini", checks=[CHECK]).is_success
    return empty


def embed(server, texts, **fields):
    answer = server.openai.embeddings.create(model="mini", input=texts, **fields)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return numpy.array([each.embedding for each in answer.data])


def test_vectors_are_those_of_sentence_transformers(mini):
    from sentence_transformers import SentenceTransformer

    texts = [*TEXTS, TOO_LONG]
    expected = SentenceTransformer(str(real(MINI)), device="cpu").encode(texts)
    found = embed(mini, texts, extra_body={"truncate_prompt_tokens": -1})
    cosines = (found * expected).sum(1)
    print(f"The least cosine is {cosines.min():.7f}")
    assert cosines.min() > 0.9999
    assert numpy.allclose(numpy.linalg.norm(found, axis=1), 1, atol=1e-5)


def test_the_vector_space_has_the_id_that_earlier_releases_stored(mini):
    assert mini.status()["vectorSpace"] == "1c3109da9375c6e2"


def test_every_form_of_input_and_output_gives_the_same_vector(mini):
    together = embed(mini, TEXTS)
    with ThreadPoolExecutor() as threads:
        apart = numpy.concatenate(list(threads.map(lambda text: embed(mini, text), TEXTS)))
    assert numpy.allclose(apart, together, atol=1e-5)
    assert numpy.array_equal(embed(mini, TEXTS, encoding_format="float"), together)
    ids = mini.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
    assert numpy.allclose([*embed(mini, ids), *embed(mini, [ids, ids])], together[0], atol=1e-5)
    short = together[:, :32]
    assert numpy.allclose(embed(mini, TEXTS, dimensions=32), short / numpy.linalg.norm(short, axis=1)[:, None])
    answer = mini.http.post("/v1/embeddings", json={"input": [ids, ids], "encoding_format": None}).json()
    assert answer["usage"] == {"prompt_tokens": 2 * len(ids), "total_tokens": 2 * len(ids)}
    assert (answer["model"], answer["system_fingerprint"]) == ("mini", mini.status()["serving"]["id"])


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": None}, "input", "input is required"),
        ({"input": []}, "input", "empty"),
        ({"input": ["a", 1]}, "input", "must be a string or a list of token ids"),
        ({"input": [[1], [100_257]]}, "input", "Input 1 cannot be embedded. Token id 100257"),
        ({"input": ["a", "a " * 255]}, "input", "takes 256 tokens, but the text has 257. truncate_prompt_tokens"),
        ({"input": ["a"] * 2049}, "input", "may have 2048 inputs"),
        ({"dimensions": 385}, "dimensions", "from 1 to this model's 384"),
        ({"dimensions": 0}, "dimensions", "from 1 to this model's 384"),
        ({"prompt_name": "query"}, "prompt_name", "no prompt named 'query'. It has none"),
        ({"encoding_format": "int8"}, "encoding_format", "'float' or 'base64'"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(mini, fields, param, words):
    response = mini.http.post("/v1/embeddings", json={"input": "a"} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], words in error["message"]) == (400, param, True), error


def test_an_embedder_generates_nothing_and_takes_no_adapter(mini, tmp_path):
    body = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], "stream": True}
    for route in ("/v1/completions", "/v1/chat/completions", "/api/v1/generate", "/api/extra/generate/stream"):
        response = mini.http.post(route, json=body)
        assert (response.status_code, "Use /v1/embeddings" in response.text) == (400, True)
    assert "take no adapters" in mini.http.post("/v1/lora/load", json={"name": "a", "path": str(tmp_path)}).text


def test_only_other_vectors_need_permission_and_checks_must_pass(mini, tiny, tmp_path):
    first, second = write_tiny_embedder(tmp_path / "first"), write_tiny_embedder(tmp_path / "second", seed=1)
    backwards = CHECK | {"near": CHECK["far"], "far": CHECK["near"]}
    for model, settings, words in (
        (first, {}, "set rollout.allowEmbeddingChange"),
        (real(MINI), {"checks": [backwards]}, "which is no more than its"),
        (real(MINI), {"checks": [{"prompt": "a", "expect": "b"}]}, "needs near and far"),
        (tiny, {"checks": [CHECK]}, "needs expect"),
    ):
        response = load(mini, model, **settings)
        assert (response.status_code, words in response.text) == (400, True), response.text
    assert embed(mini, "a").shape == (1, 384)

    assert load(mini, first, allow_embedding_change=True).is_success
    assert load(mini, shutil.copytree(first, tmp_path / "moved"), max_num_seqs=3).is_success
    assert load(mini, tiny).is_success
    shutil.copyfile(second / "model.safetensors", first / "model.safetensors")
    assert "gives other vectors" in load(mini, first).text


def test_the_library_embeds(tmp_path):
    with LLM(write_tiny_embedder(tmp_path)) as llm:
        whole = llm.embed(["ab", [97, 98], "c" * 256])
        assert (whole.shape, whole.dtype, llm.embed([]).shape) == ((3, 48), numpy.float32, (0, 48))
        assert numpy.allclose(whole[0], whole[1], atol=1e-5)
        assert numpy.allclose(llm.embed(["c" * 256 + "d"], dimensions=5, truncate=True), whole[2:, :5], atol=1e-5)
        with pytest.raises(RequestError, match="Use embed"):
            llm.generate(["a"])
