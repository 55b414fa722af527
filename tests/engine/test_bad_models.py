"""Each way that a model can be unusable gives its cause, and all but bad numbers do so before loading."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hotseat_engine import LLM, ModelError
from hotseat_engine.loading.machine import find_machine
from hotseat_engine.loading.sources.locate import model_name
from tests.support.adapters import write_lora
from tests.support.models import change_config, change_weights, check_tiny, prepared, refusal, write_pooling, write_tiny

WEIGHTS = "model.safetensors"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_sources_that_hold_no_model(folder):
    assert refusal(folder / "nope") == f"ModelNotFound: The model folder {folder}/nope does not exist. Check the path."
    assert "it has no config.json" in refusal(folder.parent)
    assert "is a file" in refusal(folder / WEIGHTS)
    assert "/mnt/claims/weights/llama does not exist" in refusal("pvc://weights/llama")
    assert "is not a hub id, a folder, pvc://" in refusal("ftp://weights/llama")


def test_a_model_is_named_after_its_folder_or_hub_id(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert {
        model_name(source) for source in (f"{folder}/", ".", "../model", "pvc://claim/a/model/", "s3://bucket/a/model/")
    } == {"model"}
    assert model_name("org/name") == "org/name"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        *((WEIGHTS, slice(size), "BadWeights: The weights file .* is truncated or corrupt") for size in (0, 100, -1)),
        (WEIGHTS, None, "has no model.safetensors"),
        ("config.json", slice(50), "BadConfig: .*config.json cannot be read"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("generation_config.json", b'{"eos_token_id": "x"}', "eos_token_id in .* must be"),
        ("tokenizer.json", slice(50), "BadTokenizer: The tokenizer in .*/tokenizer.json cannot be loaded"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer_config.json", b"", "tokenizer_config.json is empty"),
        ("generation_config.json", b'{"suppress_tokens": 5}', "suppress_tokens in .* must be"),
    ],
)
def test_damaged_files(folder, name, content, expected):
    whole = (folder / name).read_bytes()
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(whole[content] if isinstance(content, slice) else content)
    assert re.search(expected, refusal(folder))


@pytest.mark.parametrize("embeds", [False, True])
def test_each_file_that_a_clone_or_a_copy_left_unfinished_is_named(tmp_path, embeds):
    folder = write_tiny(tmp_path / "model", shard_size="100KB")
    if embeds:
        (write_pooling(folder, {}) / "chat_template.jinja").unlink()
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json"):
            (folder / name).write_text("{}")
    for file in [path for path in folder.rglob("*") if path.is_file()]:
        kept = file.rename(tmp_path / "kept")
        file.write_bytes(LFS_POINTER)
        assert f"{file} is a Git LFS pointer" in refusal(folder)
        file.unlink()
        file.symlink_to("../../blobs/1234")
        assert f"{file} is a link to ../../blobs/1234, which does not exist" in refusal(folder)
        kept.replace(file)
    for unread in ("tokenizer.model", "pytorch_model.bin", "consolidated.safetensors"):
        (folder / unread).write_bytes(LFS_POINTER)
    assert prepared(folder).config.family == "llama"
    (tmp_path / "snapshots/c0ffee").mkdir(parents=True)
    assert f"give a snapshot, such as {tmp_path}/snapshots/c0ffee" in refusal(tmp_path)


def test_a_broken_link_is_named_rather_than_a_pickle_that_is_not_allowed(folder):
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    (folder / WEIGHTS).symlink_to("gone")
    assert f"{WEIGHTS} is a link to gone" in refusal(folder)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapters_unfinished_files_are_named_too(tiny, tmp_path, name):
    llm, file = LLM(tiny, device="cpu"), write_lora(tmp_path / "lora", tiny) / name
    file.write_bytes(LFS_POINTER)
    with pytest.raises(ModelError, match=f"{name} is a Git LFS pointer"):
        llm.load_adapter("a", file.parent)
    file.unlink()
    file.symlink_to("gone")
    with pytest.raises(ModelError, match=f"{name} is a link to gone"):
        llm.load_adapter("a", file.parent)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model_type": "llama9"}, "UnsupportedModel: The model's type is 'llama9', which transformers"),
        ({"model_type": None}, "has no model_type"),
        ({"is_causal": False}, "bidirectional attention to generate with"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "qwen2", "dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 2}, "chunked_attention layers"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "that no model can have"),
        ({"model_type": "bert", "position_embedding_type": "alibi"}, "alibi position embeddings"),
        ({"hidden_act": "relu"}, "the activation relu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE scaling"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "the head of LlamaForSequenceClassification"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"num_key_value_heads": 4}, "that no model can have"),
        ({"num_hidden_layers": 3}, "lack the tensor layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "but config.json says 1 layers"),
        ({"intermediate_size": 80}, "do not fit config.json, which needs [80, 48]"),
    ],
)
def test_configs_that_we_cannot_follow(folder, fields, expected):
    assert expected in refusal(change_config(folder, **fields))


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_weights_load_only_when_allowed_and_only_as_tensors(folder, tiny, is_zip):
    weights, pickle = load_file(tiny / WEIGHTS), folder / "pytorch_model.bin"
    (folder / WEIGHTS).unlink()
    torch.save(weights, pickle, _use_new_zipfile_serialization=is_zip)
    assert "set model.allowPickle" in refusal(folder)
    check_tiny(folder, oracle=tiny, lengths=[5], allow_pickle=True)
    torch.save(weights | {"where": folder}, pickle, _use_new_zipfile_serialization=is_zip)
    assert "holds more than tensors" in refusal(folder, allow_pickle=True)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(write_tiny(tmp_path, shard_size="20KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert refusal(tmp_path) == f"BadWeights: The weights file {shard} cannot be read: No such file or directory."


def test_settings_that_the_model_cannot_meet(folder):
    assert refusal(folder, max_model_len=257) == "BadConfig: maxModelLen is 257, but the model's limit is 256."
    assert "no Jinja template, and no file that can be read" in refusal(folder, chat_template="nope.jinja")


def test_weights_that_are_not_floats_or_not_numbers(folder):
    change_weights(folder, lambda weights: weights["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan))
    with pytest.raises(ModelError, match="output is not a number"):
        LLM(folder)
    change_weights(folder, lambda weights: weights.update({"lm_head.weight": weights["lm_head.weight"].char()}))
    assert "lm_head.weight is I8" in refusal(folder)


def test_a_gpu_that_was_promised_and_is_not_there_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert find_machine("auto").gpu_bytes is find_machine("cpu", require_gpu=True).gpu_bytes is None
    for device, require_gpu in (("cuda", False), ("auto", True)):
        with pytest.raises(ModelError, match=r"set engine\.device to cpu"):
            find_machine(device, require_gpu)
