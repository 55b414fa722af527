"""The names that PEFT gives the modules of a multimodal hybrid. Each family's own tests compare the maths with PEFT."""

import pytest
import torch

from hotseat_engine import ModelError
from hotseat_engine.adapters.read import read_adapter
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_spec.settings import AdapterSettings
from tests.support.adapters import write_adapter
from tests.support.hybrids import QWEN3_5_MOE
from tests.support.models import prepared

LAYER = "model.language_model.layers.0."
TOWER = {"model.visual.blocks.0.attn.qkv": (24, 8)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return prepared(QWEN3_5_MOE.write(tmp_path_factory.mktemp("hybrid")).folder)


@pytest.fixture
def read(model, tmp_path):
    def read(shapes):
        """Takes the outputs and the inputs of each module that the adapter changes, and gives the adapter's key."""
        tensors = {}
        for module, (outputs, inputs) in shapes.items():
            tensors[f"base_model.model.{module}.lora_A.weight"] = torch.ones(2, inputs)
            tensors[f"base_model.model.{module}.lora_B.weight"] = torch.ones(outputs, 2)
        adapter = AdapterSettings(name="a", source=str(write_adapter(tmp_path, tensors, peft_type="LORA", r=2)))
        return read_adapter(adapter, model, WeightCache(tmp_path / "cache"))[0].key

    return read


def test_each_wrapper_of_the_text_model_gives_the_same_adapter_and_a_tower_changes_nothing(read):
    shapes = {"layers.0.linear_attn.in_proj_z": (144, 48), "layers.2.mlp.shared_expert.down_proj": (48, 40)}
    wrappers = ("model.language_model.", "language_model.model.", "model.")
    adapters = [{wrapper + module: shape for module, shape in shapes.items()} for wrapper in wrappers]
    (key,) = {read(adapter) for adapter in (*adapters, adapters[0] | TOWER)}
    assert key != read({LAYER + "linear_attn.in_proj_z": (144, 48)})


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        (TOWER, "no LoRA weights for the modules that text passes through"),
        ({LAYER + "linear_attn.conv1d": (208, 4)}, "linear_attn.conv1d, which takes no adapter"),
        ({LAYER + "mlp.experts": (48, 48)}, "It changes experts"),
        ({LAYER + "self_attn.o_proj": (48, 128)}, "layers.0.self_attn.o_proj, which is no linear layer of this model"),
        ({prefix + "linear_attn.in_proj_b": (6, 48) for prefix in (LAYER, "model.layers.0.")}, "twice"),
    ],
)
def test_what_takes_no_adapter_is_refused_by_name(read, shapes, words):
    with pytest.raises(ModelError, match=words):
        read(shapes)
