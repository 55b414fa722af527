"""What layers declare, and what sharding makes of it. No weights are needed."""

import msgspec
import pytest
import torch
import transformers

from hotseat_engine.loading.formats.names import standard_name
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.sharding import Shard
from tests.support.models import LLAMA, SHAPES


def configs(family, **options):
    theirs = transformers.AutoConfig.for_model(family, **SHAPES.get(family, LLAMA) | {"vocab_size": 259} | options)
    return FAMILIES[family](theirs), theirs


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "gemma3_text", "gpt2"])
def test_a_family_declares_every_parameter_that_transformers_has(family):
    config, theirs = configs(family)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(theirs)
    declared = set()
    for weight in config.weights().values():
        declared.update([weight.stacked_name] if weight.experts else weight.names)
        declared.update(weight.bias().names if weight.has_bias else ())
    assert declared == {standard_name(name) for name, _ in model.named_parameters()}
    assert config.num_parameters() == model.num_parameters()
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=ModelConfig) == config


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_ranks_hold_each_row_and_column_once_and_only_kv_heads_more_often(ranks):
    config, _ = configs("qwen3_moe", mlp_only_layers=[0], num_key_value_heads=1)
    shards = [Shard(config, tensor_size=ranks, rank=rank) for rank in range(ranks)]
    divided = set()
    for key, weight in config.weights().items():
        if weight.row_segments:
            rows = sorted(row for shard in shards for run in shard.rows(weight) for row in run)
            # The last 32 rows of qkv are the one KV head.
            repeated = [*range(96, 128)] * (ranks - 1) if key.endswith("qkv") else []
            assert rows == sorted([*range(weight.shape[0]), *repeated])
            divided.add(key)
        if weight.column_segment:
            assert [column for shard in shards for column in shard.columns(weight)] == [*range(weight.shape[1])]
            divided.add(key)
    in_layers = {f"{layer}.{key}" for layer in (0, 1) for key in ("qkv", "out")}
    assert divided == {"embedding", "head", *in_layers, "0.up", "0.down", "1.experts_up", "1.experts_down"}
    assert [layer.mixer.state(ranks).kv_heads for layer in config.layers] == [1, 1]
