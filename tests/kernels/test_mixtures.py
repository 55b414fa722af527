"""The options of a mixture of experts on every back end, against the reference."""

import pytest
import torch

from hotseat_kernels.interface import Mixture
from tests.support.kernels import assert_close, draw, random_weight, rows

WIDTH, INNER = 96, 32
BIASES = {"up_bias": True, "down_bias": True}
GROUPED = {"sigmoid": True, "choice_bias": True, "scales": True, "groups": 3, "top_groups": 2}
# The format, the experts, top-k, the rows and the options. Tensors that are set to True are drawn at random.
CASES = {
    "gpt-oss": ("mxfp4", 4, 2, 9, {"activation": "clamped_swiglu", "limit": 0.7, **BIASES}),
    "deepseek": ("nvfp4", 12, 3, 5, GROUPED),
    "groups without a bias": ("float", 12, 3, 5, {"sigmoid": True, "groups": 4, "top_groups": 1}),
    "nemotron": ("int8-zeros", 5, 2, 3, {"activation": "relu2", "gated": False, "sigmoid": True, "choice_bias": True}),
    "gemma": ("float", 3, 2, 40, {"activation": "gelu_tanh", "scales": True, "renormalize": False}),
    "llama": ("float", 4, 2, 7, {"sigmoid": True, "weights_inputs": True, "renormalize": False, **BIASES}),
    "many": ("float", 512, 22, 1, {"sigmoid": True, "choice_bias": True, "activation": "relu2", "gated": False}),
}


@pytest.mark.parametrize("name", CASES)
def test_mixture(pair, name):
    kernels, _ = pair
    kind, experts, top_k, tokens, options = CASES[name]
    draw(tokens)
    outputs = INNER * (2 if options.get("gated", True) else 1)
    shapes = {"up_bias": (experts, outputs), "down_bias": (experts, WIDTH), "choice_bias": experts, "scales": experts}
    options = {"activation": "silu", "top_k": top_k, "renormalize": True} | options
    options |= {key: torch.randn(shape, device=kernels.device) / 2 for key, shape in shapes.items() if key in options}
    # Packing is slow, so many experts repeat a few matrices.
    distinct = min(experts, 13)
    weights = [
        [random_weight(kind, *shape, 32) for _ in range(distinct)] for shape in ((outputs, WIDTH), (WIDTH, INNER))
    ]
    x, scores = rows(kernels, tokens + 2, WIDTH), torch.randn(tokens + 2, experts + 3, device=kernels.device)[:, 3:]
    # In one row every expert and every group ties, unless there is a bias.
    scores[-2] = 0.5
    x[-1] = scores[-1] = torch.nan

    def mix(each):
        halves = ([*map(each.pack, half)] for half in weights)
        up, down = (each.pack_experts([half[at % distinct] for at in range(experts)]) for half in halves)
        return each.mix_experts(x, scores, Mixture(up, down, **options))

    actual, expected = map(mix, pair)
    assert_close(actual[:-1], expected[:-1], 3e-4)


def test_a_row_whose_sigmoids_all_round_to_zero_gets_nothing(pair):
    kernels, _ = pair
    draw(0)
    up, down = (
        kernels.pack_experts([kernels.pack(random_weight("float", *shape))] * 3)
        for shape in ((2 * INNER, WIDTH), (WIDTH, INNER))
    )
    scores = torch.full((1, 3), -200.0, device=kernels.device)
    out = kernels.mix_experts(rows(kernels, 1, WIDTH), scores, Mixture(up, down, "silu", 2, True, sigmoid=True))
    assert_close(out, torch.zeros_like(out))
