"""Activations, gates, sums and grouped norms on every back end, against the reference."""

import pytest
import torch

from tests.support.kernels import assert_close, draw, rows


@pytest.mark.parametrize("activation", ["relu2", "sigmoid", "identity"])
def test_activate(pair, activation):
    kernels, reference = pair
    rng = draw(len(activation))
    for gated, scale in ((False, 2), (True, 2), (False, 50)):
        x = rows(kernels, rng.randint(1, 9), 2 * rng.randint(1, 900), scale=scale)
        assert_close(kernels.activate(x, activation, gated), reference.activate(x, activation, gated))


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "sigmoid", "identity"])
def test_gate_by_element_and_by_row(pair, activation):
    kernels, reference = pair
    rng = draw(len(activation))
    for count, width in ((rng.randint(2, 9), rng.randint(1100, 2500)), (1, 3), (0, 8)):
        x = rows(kernels, count, width)
        for gate in (rows(kernels, count, width, scale=4), rows(kernels, count, 1, scale=4)):
            assert_close(kernels.gate(gate, x, activation), reference.gate(gate, x, activation))


@pytest.mark.parametrize(("count", "width"), [(1, 5), (7, 2051), (0, 8)])
def test_combine(pair, count, width):
    kernels, reference = pair
    draw(width)
    x, y = rows(kernels, count, width), rows(kernels, count, width + 8)[:, :width]
    before = x.clone()
    assert_close(kernels.combine(x, 0.22), reference.combine(x, 0.22))
    assert_close(kernels.combine(x, 1, y), reference.combine(x, 1, y))
    assert_close(kernels.combine(x, -2.5, y, 0.3), reference.combine(x, -2.5, y, 0.3))
    assert torch.equal(x, before)


@pytest.mark.parametrize(("count", "groups", "group"), [(1, 16, 128), (9, 3, 20), (3, 1, 1031), (2, 5, 1)])
def test_group_norm(pair, count, groups, group):
    kernels, reference = pair
    draw(group)
    x, weight = rows(kernels, count, groups * group), torch.randn(groups * group, device=kernels.device)
    x[:, :group] *= 9
    before = x.clone()
    assert_close(kernels.group_norm(x, weight, group, 0.1), reference.group_norm(x, weight, group, 0.1))
    assert torch.equal(x, before)
