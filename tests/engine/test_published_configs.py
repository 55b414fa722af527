"""Reads the config.json of much-deployed models. They are other people's files, so they lie beside the repository."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from hotseat_engine import ModelError
from hotseat_engine.loading.model_config import read_config, transformers_config
from tests.support.families import Variant
from tests.support.hybrids import QWEN_VISION, long_memory

CONFIGS = Path(os.environ.get("HOTSEAT_TEST_CONFIGS") or Path(__file__).parents[3] / "shared/models/configs")
REFUSED = {
    "DeepSeek-V4-Flash": "deepseek_v4 has sparse attention with an indexer",
    "GLM-5": "glm_moe_dsa has sparse attention with an indexer",
}
READ = sorted({path.parent.name for path in CONFIGS.glob("*/config.json")} - set(REFUSED))

pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason=f"{CONFIGS} is absent")


def count(*modules):
    """The numbers that a checkpoint stores for them: parameters, once if tied, and such buffers as a router's bias."""
    stored = {id(each): each for module in modules for each in module.state_dict(keep_vars=True).values()}
    return sum(each.numel() for each in stored.values())


def count_in_transformers(folder):
    config = transformers_config(json.loads((folder / "config.json").read_text()))
    if config.model_type in ("bert", "xlm-roberta"):
        return count_of_encoder(config)
    has_towers = config.get_text_config() is not config
    maker = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
    model = maker.from_config(config)
    return count(model.get_decoder(), model.get_output_embeddings())


def count_of_encoder(config):
    if config.architectures[0].endswith("Classification"):
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        model = transformers.AutoModel.from_config(config, add_pooling_layer=False)
    # The first token type is added to the positions while loading, and RoBERTa's positions start after the padding's.
    unused_positions = 0 if config.model_type == "bert" else config.pad_token_id + 1
    return (
        count(model) - count(model.base_model.embeddings.token_type_embeddings) - unused_positions * config.hidden_size
    )


def test_the_folder_has_the_models_that_were_counted():
    assert len(READ) >= 37


@pytest.mark.parametrize("name", REFUSED)
def test_refused_by_name(name):
    with pytest.raises(ModelError, match=REFUSED[name]):
        read_config(CONFIGS / name)


@pytest.mark.parametrize("name", READ)
def test_read_natively(name):
    assert read_config(CONFIGS / name).native


@pytest.mark.slow
@pytest.mark.parametrize("name", READ)
def test_the_text_model_has_as_many_parameters_as_in_transformers(name):
    with torch.device("meta"):
        expected = count_in_transformers(CONFIGS / name)
    assert read_config(CONFIGS / name).num_parameters() == expected


SHRUNK = [
    name for name in READ if name.startswith(("Qwen3.", "Qwen3-VL", "NVIDIA", "granite", "gpt-oss", "Deep", "Kimi"))
]
WIDTHS = ("intermediate_size", "moe_intermediate_size", "moe_latent_size", "q_lora_rank", "shared_intermediate_size")
SMALL = dict.fromkeys((*WIDTHS, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 32) | {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_num_heads": 16,
    "mamba_n_heads": 2,
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "ME*M",
    "vision_config": QWEN_VISION,
}


def shrunk(fields):
    """Fewer layers and heads, and narrower MLPs. The sizes of heads, the routing and all the options stay."""
    dropped = ("quantization_config", "auto_map", "vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")
    small = {name: SMALL.get(name, value) for name, value in fields.items() if name not in dropped}
    if "text_config" in small:
        small["text_config"] = shrunk(small["text_config"])
    if "layer_types" in small:
        small["layer_types"] = small["layer_types"][: small["num_hidden_layers"]]
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


@pytest.mark.slow
@pytest.mark.parametrize("name", SHRUNK)
def test_shrunk_it_matches_transformers(tmp_path, name):
    fields = shrunk(json.loads((CONFIGS / name / "config.json").read_text()))
    published = {"model_type": fields.pop("model_type")}
    model_type = transformers_config(fields | published).model_type
    variant = Variant(model_type, fields, published_fields=published, adjust=long_memory, original_format=False)
    variant.write(tmp_path).check_chunks_and_prefix_hit()
