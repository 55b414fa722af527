"""NVFP4, MXFP4 and int8 with zero points on every back end, against the reference."""

import pytest

from tests.support.kernels import assert_close, draw, random_weight, rows


@pytest.mark.parametrize(
    ("kind", "inputs", "group"),
    [
        ("nvfp4", 1152, None),
        ("nvfp4", 80, None),
        ("mxfp4", 320, None),
        ("mxfp4", 96, None),
        ("int8-zeros", 301, 64),
        ("int8-zeros", 200, None),
    ],
)
def test_linear(pair, kind, inputs, group):
    kernels, reference = pair
    rng = draw(inputs)
    outputs = rng.randint(65, 140)
    weight = random_weight(kind, outputs, inputs, group)
    packed, plain = kernels.pack(weight), reference.pack(weight)
    for count in (0, 1, 3, rng.randint(17, 64), 131):
        x, bias = rows(kernels, count, inputs), rows(kernels, 1, outputs)[0] if count % 2 else None
        assert_close(kernels.linear(x, packed, bias), reference.linear(x, plain, bias), 3e-4)
