"""Which of a source's files are fetched, and tokenizers that come from elsewhere or from SentencePiece."""

import json
import shutil

import pytest
import sentencepiece

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.generation_config import eos_tokens
from hotseat_engine.loading.prepare import fetch_remote
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.download import FetchJob
from tests.support.hub import FaultyHub
from tests.support.models import EOS, change_config, prepared, refusal, write_pooling

TEXT = "the quick brown fox jumps over the lazy dog and the cat"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def hub(folder, monkeypatch):
    with FaultyHub(folder) as hub:
        yield hub.use(monkeypatch)


@pytest.fixture
def cache(tmp_path):
    return WeightCache(tmp_path / "cache")


def test_code_and_pickles_are_fetched_only_when_allowed(hub, cache):
    del hub.files["model.safetensors"]
    hub.files |= {"pytorch_model.bin": b"no pickle", "own.py": b"#", "training_args.bin": b"."}
    assert "set model.allowPickle" in refusal("org/tiny", cache=cache)
    assert not {"pytorch_model.bin", "own.py"} & set(hub.downloaded)
    assert "is corrupt" in refusal("org/tiny", cache=cache, allow_pickle=True, trust_remote_code=True)
    assert ("own.py" in hub.downloaded, "training_args.bin" in hub.downloaded) == (True, False)


def test_other_copies_of_the_weights_are_not_fetched_and_every_template_is(hub, cache):
    weights, shard = hub.files.pop("model.safetensors"), "model-00001-of-00001.safetensors"
    del hub.files["chat_template.jinja"]
    hub.files |= {
        shard: weights,
        "model.safetensors.index.json": json.dumps({"weight_map": {"lm_head.weight": shard}}).encode(),
        "chat_template.json": b'{"chat_template": "processor"}',
        "additional_chat_templates/tool_use.jinja": b"tools",
        "tekken.json": b"{}",
    }
    wanted = set(hub.files)
    unwanted = ("consolidated.safetensors", "params.json", "original/config.json", "original/model.safetensors")
    hub.files |= dict.fromkeys((*unwanted, "metal/model.bin"), b"{}")
    tokenizer = prepared("org/tiny", cache, allow_pickle=True).tokenizer
    assert (tokenizer.chat_template, tokenizer.tool_template) == ("processor", "tools")
    assert hub.files.keys() & hub.downloaded == wanted


@pytest.mark.parametrize("name", [None, "tokenizer.json", "tekken.json", "tiktoken.model"])
def test_a_bad_tokenizer_fails_before_the_weights_are_fetched(hub, cache, name):
    del hub.files["tokenizer.json"]
    hub.files |= {name: b"{}"} if name else {}
    assert refusal("org/tiny", cache=cache).startswith("BadTokenizer")
    assert (name or "config.json") in hub.downloaded
    assert "model.safetensors" not in hub.downloaded


def test_a_fingerprint_that_left_out_the_processors_template_still_pins_its_folder(s3, folder, cache, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    source, job = s3.upload(folder, "pinned"), FetchJob(cache=cache)
    _, earlier = fetch_remote(source, None, None, job)
    (folder / "chat_template.json").write_text('{"chat_template": "processor"}')
    s3.upload(folder, "pinned")
    shutil.rmtree(cache.root / "models")
    assert fetch_remote(source, None, earlier, job)[1] == earlier != fetch_remote(source, None, None, job)[1]


def test_a_tokenizer_from_the_hub_comes_without_its_model_and_outlasts_an_outage(hub, folder, cache):
    del hub.files["config.json"]
    hub.files["chat_template.jinja"] = b"{{ 'other' }}"
    (folder / "tokenizer.json").unlink()
    for hub.refusal in (None, (418, "")):
        assert prepared(folder, cache, tokenizer="org/tiny").tokenizer.chat_template == "{{ 'other' }}"
    assert "model.safetensors" not in hub.downloaded
    assert "nope does not exist" in refusal(folder, tokenizer=str(folder / "nope"))


def test_an_embedding_models_pooling_comes_from_s3(s3, folder, cache, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    s3.upload(write_pooling(folder, {"pooling_mode": "max"}) / "1_Pooling", "e/1_Pooling")
    shutil.rmtree(folder / "1_Pooling")
    assert prepared(s3.upload(folder, "e"), cache).config.pooling.mode == "max"


def test_sentencepiece_spaces_several_ends_and_a_padded_vocabulary(folder):
    pytest.importorskip("google.protobuf")
    for name in ("tokenizer.json", "chat_template.jinja"):
        (folder / name).unlink()
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 70, "normalization_rule_name": "identity", "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT]), model_writer=file, **options)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, 200]}))
    pieces, llm = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")), LLM(folder, device="cpu")
    assert llm.tokenizer.encode(TEXT) == pieces.encode(TEXT, add_bos=True)
    for end in (pieces.eos_id(), 200):
        said = [*pieces.encode("quick fox dog"), end]
        bans = [([other for other in range(259) if other != token], at, 1) for at, token in enumerate(said)]
        (completion,) = llm.generate(["the"], SamplingParams(token_ban_ranges=bans, max_tokens=30, logprobs=1))
        assert (completion.text, completion.finish_reason) == (" quick fox dog", "stop")
    # 150 has a row in the model and no text.
    assert llm.tokenizer.token_bytes(150) == b""


def test_the_ends_of_a_multimodal_model_are_those_of_its_text(folder):
    (folder / "generation_config.json").unlink()
    change_config(folder, "eos_token_id", text_config={"eos_token_id": [1, 106]})
    assert eos_tokens(open_checkpoint(folder)) == {1, 106}
