"""Small random encoders, with Dense modules and prompts, give the vectors that sentence-transformers does."""

import json

import numpy
import pytest
import torch
import transformers

from hotseat_engine import LLM, RequestError
from hotseat_engine.embedding.vectors import vector_space
from hotseat_engine.loading.sources.cache import WeightCache
from tests.support.embedders import MPNET, write_pair_tokenizer, write_tiny_reranker
from tests.support.hub import FaultyHub
from tests.support.models import change_config, prepared, real, refusal, write_tiny

TEXTS = ["Cats nap.", "", "Shares fell on Monday. " * 8]
PROMPTS = {"query": "Q: ", "document": "D: "}
BOTH_WAYS = {"use_bidirectional_attention": True, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "mpnet": {},
    "modernbert": {"local_attention": 24, "mlp_bias": True, "attention_bias": True},
    "nomic_bert": {},
    "gemma3_text": BOTH_WAYS | {"sliding_window": 40, "maker": transformers.AutoModel},
}


def write_pipeline(tmp_path, family="bert", mode="mean", include_prompt=True, later=(), **options):
    """The folder as sentence-transformers saves it, and the model that it then loads from there."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    write_pair_tokenizer(write_tiny(tmp_path / "bare", family, **FAMILIES.get(family, {})), has_types=False)
    modules = [Transformer(str(tmp_path / "bare")), Pooling(48, mode, include_prompt=include_prompt), *later]
    folder = tmp_path / "model"
    SentenceTransformer(modules=modules, device="cpu", **options).save(str(folder), create_model_card=False)
    return folder, SentenceTransformer(str(folder), device="cpu")


def change_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_same_vectors(tmp_path, family):
    folder, oracle = write_pipeline(tmp_path, family)
    expected = oracle.encode(TEXTS)
    for backend in ("cpu", "reference"):
        with LLM(folder, backend=backend, device="cpu") as llm:
            assert numpy.abs(llm.embed(TEXTS) - expected).max() < 2e-4


@pytest.mark.slow
def test_the_real_mpnet():
    from sentence_transformers import SentenceTransformer

    texts = [*TEXTS, "  Ünïcode, 你好 and </s> in a text\n", "Every word counts, but only the first ones fit. " * 90]
    expected = SentenceTransformer(str(real(MPNET)), device="cpu").encode(texts, batch_size=1)
    with LLM(real(MPNET), device="cpu") as llm:
        assert (llm.embed(texts, truncate=True) * expected).sum(1).min() > 0.9999


def test_nomics_own_names_for_its_options_count(tmp_path):
    folder = write_tiny(tmp_path, "nomic_bert", rope_parameters={"rope_theta": 500.0, "rope_type": "default"})
    expected = prepared(folder).config
    own = {"n_embd": 48, "n_head": 3, "n_layer": 2, "n_inner": 72, "n_positions": 8192, "max_trained_positions": 256}
    own |= {"rotary_emb_base": 500, "rotary_emb_fraction": 1.0, "activation_function": "swiglu", "prenorm": False}
    (folder / "config.json").write_text(json.dumps({"model_type": "nomic_bert", "vocab_size": 259} | own))
    assert prepared(folder).config == expected
    assert "moe_every_n_layers" in refusal(change_config(folder, moe_every_n_layers=2))


def test_dense_modules_and_truncate_dim(tmp_path, monkeypatch):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    torch.manual_seed(0)
    later = [Dense(48, 70), Dense(70, 20, bias=False, activation_function=torch.nn.Identity()), Normalize()]
    folder, oracle = write_pipeline(tmp_path, later=later)
    space, expected = vector_space(prepared(folder)), oracle.encode(TEXTS)
    with LLM(folder) as llm:
        assert numpy.abs(llm.embed(TEXTS) - expected).max() < 1e-5
    with FaultyHub(folder) as hub:
        hub.use(monkeypatch)
        assert vector_space(prepared("org/tiny", WeightCache(tmp_path / "cache"))) == space
    Dense(48, 70).save(str(folder / "2_Dense"))
    assert vector_space(prepared(folder)) != space
    later[0].save(str(folder / "2_Dense"))
    change_json(folder / "config_sentence_transformers.json", truncate_dim=8)
    with LLM(folder) as llm:
        assert numpy.abs(llm.embed(TEXTS) - oracle.encode(TEXTS, truncate_dim=8)).max() < 1e-5
    (folder / "3_Dense/model.safetensors").unlink()
    assert "3_Dense has no model.safetensors" in refusal(folder)
    for fields, words in (
        ({"activation_function": "torch.nn.Mish"}, "activation torch.nn.Mish"),
        ({"in_features": 9}, "takes 9 numbers"),
        ({"out_features": "many"}, "out_features"),
        ({"use_residual": True}, "use_residual of Dense"),
    ):
        change_json(folder / "2_Dense/config.json", **fields)
        assert words in refusal(folder)


@pytest.mark.parametrize(("mode", "include_prompt"), [("mean", True), ("mean", False), ("cls", False)])
def test_prompts(tmp_path, mode, include_prompt):
    folder, oracle = write_pipeline(tmp_path, "bert", mode, include_prompt, prompts=PROMPTS)
    space, plain = vector_space(prepared(folder)), oracle.encode(TEXTS)
    with LLM(folder) as llm:
        assert numpy.abs(llm.embed(TEXTS) - plain).max() < 2e-4
        named = llm.embed(TEXTS, prompt_name="query")
        assert numpy.abs(named - oracle.encode(TEXTS, prompt_name="query")).max() < 2e-4
        with pytest.raises(RequestError, match="It has document, query"):
            llm.embed(TEXTS, prompt_name="passage")
    change_json(folder / "config_sentence_transformers.json", prompts={"a": "Q: "})
    assert vector_space(prepared(folder)) == space
    change_json(folder / "config_sentence_transformers.json", default_prompt_name="a")
    assert vector_space(prepared(folder)) != space
    with LLM(folder) as llm:
        assert numpy.array_equal(llm.embed(TEXTS), named)


def test_a_cross_encoder_as_sentence_transformers_saves_it(tmp_path):
    from sentence_transformers import CrossEncoder

    bare, folder = write_tiny_reranker(tmp_path / "bare", "mpnet"), str(tmp_path / "model")
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "max_length": 60}
    CrossEncoder(str(bare), device="cpu", **options).save(folder, create_model_card=False)
    expected = CrossEncoder(folder, device="cpu").predict([("Cats?", text) for text in TEXTS])
    with LLM(folder) as llm:
        assert numpy.allclose(llm.score("Cats?", TEXTS), expected, rtol=1e-3)
