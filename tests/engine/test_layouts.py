"""How the tensors of a checkpoint become the rows of a weight, and what becomes of tensors that nothing reads."""

import pytest
import torch
from msgspec.structs import asdict, replace
from safetensors.torch import save_file

from hotseat_engine.loading.model_config import read_config
from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.sharding import Shard
from hotseat_engine.spec.weights import Segment, WeightSpec, linear
from tests.support.models import write_tiny


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


@pytest.fixture
def checkpoint(llama, tmp_path):
    def of(tensors, *weights):
        class Config(ModelConfig, frozen=True):
            def weights(self):
                return {weight.key: weight for weight in weights}

        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
        return CheckpointWeights(tmp_path, Config(**asdict(read_config(llama))))

    return of


def test_interleaved_segments_beside_a_tensor_that_serves_twice(checkpoint):
    queries, gates, keys = torch.randn(4, 3, 8), torch.randn(4, 2, 8), torch.randn(2, 3, 8)
    segments = [Segment(4, 3), Segment(4, 2), Segment(2, 3), Segment(2, 3)]
    weight = linear("qkv", ["q", "k", "k"], outputs=segments, inputs=8)
    weight = replace(weight, segments_per_name=(2, 1, 1), interleave=4, has_bias=True)
    matrices = {"q": torch.cat([queries, gates], 1).flatten(0, 1), "k": keys.flatten(0, 1)}
    tensors = {f"{name}.weight": each for name, each in matrices.items()}
    stored = checkpoint(tensors | {f"{name}.bias": each[:, 0] for name, each in matrices.items()}, weight)
    assert torch.equal(stored.read(weight), torch.cat([each.flatten(0, 1) for each in (queries, gates, keys, keys)]))
    second_half = torch.cat([each.chunk(2)[1].flatten(0, 1) for each in (queries, gates, keys, keys)])
    rows = Shard(stored.config, tensor_size=2, rank=1).rows(weight)
    assert torch.equal(stored.read(weight, rows), second_half)
    assert torch.equal(stored.read(weight.bias(), rows), second_half[:, 0])


@pytest.mark.parametrize("transposed", [True, False])
def test_stacked_experts_either_way_round_though_one_matrix_is_square(checkpoint, transposed):
    stacked = {"experts": 3, "stacked_transposed": True}
    down = replace(linear("down", ["d"], outputs=4, inputs=Segment(4)), stacked_name="down", **stacked)
    up = linear("up", ["g", "u"], outputs=[Segment(4)] * 2, inputs=4)
    up = replace(up, stacked_name="up", interleave=4, has_bias=True, **stacked)
    tensors = {"up": torch.randn(3, 8, 4), "down": torch.randn(3, 4, 4)}
    bias = torch.randn(3, 8)
    saved = {name: each.mT if transposed else each for name, each in tensors.items()}
    stored, order = checkpoint(saved | {"up_bias": bias}, down, up), [0, 2, 4, 6, 1, 3, 5, 7]
    assert torch.equal(stored.read(up, expert=1), tensors["up"][1, order])
    assert torch.equal(stored.read(up.bias(), expert=2), bias[2, order])
    assert torch.equal(stored.read(down, columns=range(2, 4), expert=2), tensors["down"][2, :, 2:])


def test_axes_of_size_one_do_not_count(checkpoint):
    convolution, scalar = WeightSpec(key="c", shape=(6, 4), names=("c",)), WeightSpec(key="s", shape=(1,), names=("s",))
    tensors = {"c": torch.randn(6, 1, 4), "s": torch.tensor(2.0)}
    stored = checkpoint(tensors, convolution, scalar)
    assert torch.equal(stored.read(convolution, [range(2, 5)]), tensors["c"][2:5, 0])
    assert stored.read(scalar).tolist() == [2]
