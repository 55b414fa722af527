"""What the files of sentence-transformers say of an embedding model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.spec.pooling import Pooling
from hotseat_engine.tokenization.tokenizer import Tokenizer
from tests.support.models import change_weights, prepared, refusal, write_pooling, write_tiny

TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize(
    ("fields", "mode"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "first"),
        ({"pooling_mode_max_tokens": True, "word_embedding_dimension": 48}, "max"),
        ({"pooling_mode": "lasttoken", "include_prompt": True}, "last"),
        ({"pooling_mode": ["mean"]}, "mean"),
    ],
)
def test_pooling_in_its_old_and_new_forms(folder, fields, mode):
    assert prepared(write_pooling(folder, fields)).config.pooling == Pooling(mode=mode, normalize=False)


def test_a_decoder_embeds_with_no_head_and_its_own_limit_and_case(folder):
    change_weights(write_pooling(folder, {}, "Normalize"), lambda weights: weights.pop("lm_head.weight"))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 100, "do_lower_case": true}')
    model = prepared(folder)
    assert (model.config.pooling.normalize, model.config.causal, model.plan.max_model_len) == (True, True, 100)
    assert Tokenizer(model.tokenizer, 100).encode("Hi") == list(b"hi")


def test_what_would_give_other_vectors_is_refused(folder):
    assert "Pooling + Normalize + Dense" in refusal(write_pooling(folder, {}, "Normalize", "Dense"))
    assert "weightedmean pooling" in refusal(write_pooling(folder, {"pooling_mode": "weightedmean"}))
    assert "cls + max pooling" in refusal(write_pooling(folder, {"pooling_mode": ["cls", "max"]}))
    (folder / "1_Pooling/config.json").unlink()
    assert "1_Pooling/config.json cannot be read" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("config_sentence_transformers.json", {"truncate_dim": 1.5}, "truncate_dim"),
        ("config_sentence_transformers.json", {"truncate_dim": True}, "truncate_dim"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "config_sentence_transformers.json is not valid"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type SparseEncoder"),
        ("sentence_bert_config.json", {"max_seq_length": "40"}, "max_seq_length"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "is_causal"),
        ("sentence_bert_config.json", {"processor_kwargs": {"add_eos_token": True}}, "add_eos_token"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"modality_config": {"text": TEXT, "message": TEXT}}, "modality_config"),
        ("1_Pooling/config.json", {"pooling_mode": "mean", "layer": -2}, "pooling option layer"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_saved_options_that_change_the_vectors_are_refused_by_name(folder, name, fields, expected):
    (write_pooling(folder, {}, "Normalize") / "2_Normalize").mkdir()
    (folder / name).write_text(json.dumps(fields))
    assert expected in refusal(folder)


@pytest.mark.parametrize("count", [8, 8.0, "8"])
def test_a_count_in_any_spelling_is_read_and_a_default_prompt_that_is_missing_is_told(folder, count, caplog):
    fields = {"truncate_dim": count, "prompts": {"query": "Q: "}, "default_prompt_name": "Query"}
    (write_pooling(folder, {}) / "config_sentence_transformers.json").write_text(json.dumps(fields))
    assert prepared(folder).config.pooling == Pooling(mode="mean", prompts={"query": "Q: "}, dimensions=8)
    assert "has no prompt 'Query'" in caplog.text


def test_the_model_must_be_in_the_folder_itself(folder):
    modules = write_pooling(folder, {}) / "modules.json"
    modules.write_text(modules.read_text().replace('"path": ""', '"path": "0_Transformer"'))
    assert "inner folder 0_Transformer" in refusal(folder)


def test_the_usual_options_are_taken(folder):
    usual = {"transformer_task": "feature-extraction", "modality_config": {"text": TEXT}, "query_expansion": None}
    loader = {"tokenizer_args": {"model_max_length": 50}, "model_args": {"torch_dtype": "float16"}}
    (write_pooling(folder, {}) / "sentence_bert_config.json").write_text(json.dumps(usual | loader))
    assert prepared(folder).plan.max_model_len == 50


def test_a_bare_roberta_takes_the_mean_and_its_positions_start_after_the_padding(tmp_path):
    folder = write_tiny(tmp_path, "xlm-roberta")
    stored, config = load_file(folder / "model.safetensors"), prepared(folder).config
    assert (config.pooling, config.max_positions) == (Pooling(mode="mean", normalize=False), 254)
    expected = (
        stored["embeddings.position_embeddings.weight"][2:] + stored["embeddings.token_type_embeddings.weight"][0]
    )
    assert torch.equal(CheckpointWeights(folder, config).read(config.weights()["positions"]), expected)
