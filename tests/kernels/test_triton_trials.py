"""A GPU uses a Triton kernel only if it matches PyTorch there. The tests break kernels to see that this is noticed."""

import logging
import time

import pytest
import torch

from hotseat_kernels.interface import Attention, HeadNorms, Mixture, Recurrence, Rotation, Sequences, StateSlots
from hotseat_kernels.reference import ReferenceKernels
from tests.support.kernels import TRITON_DEVICE, assert_close, draw, ints, random_weight, rows

pytest.importorskip("triton")

from hotseat_kernels.triton import backend, fallback, probes
from hotseat_kernels.triton.backend import TritonKernels
from hotseat_kernels.triton.checked import CheckedKernels

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_earlier_trials(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(probes, "_TIMED_TOKENS", 2)


def floats(*shape):
    return torch.randn(shape, device=TRITON_DEVICE)


def stacked(kernels, kind, *shape):
    return kernels.pack_experts([kernels.pack(random_weight(kind, *shape)) for _ in range(2)])


def mix_experts(kernels):
    up, down = stacked(kernels, "mxfp4", 64, 32), stacked(kernels, "mxfp4", 32, 32)
    mixture = Mixture(up, down, "silu", 2, True, up_bias=floats(2, 64))
    return kernels.mix_experts(rows(kernels, 2, 32), rows(kernels, 2, 2), mixture)


def attention(kernels, latent=False):
    two, queries, norm = ints(kernels, [0, 1]), rows(kernels, 2, 2, 32), floats(16 if latent else 32)
    rotation = Rotation(two, floats(9, 16))
    if latent:
        cache = kernels.new_latent_cache(1, 16, 32)
        kernels.write_latent(cache, queries, rows(kernels, 2, 32), two, rotation, norm, 0.1)
    else:
        cache, (keys, values) = kernels.new_cache(1, 1, 32), rows(kernels, 2, 2, 32).split(1, 1)
        kernels.write_kv(cache, queries, keys, values, two, rotation, HeadNorms(norm, norm, 0.1))
    sequences = Sequences(two * 2, two[1:] * 2, two[:1], two[:1], 2)
    return kernels.attention(queries, cache, sequences, Attention(0.2, window=24, sinks=floats(2)))


def recurrent(kernels, convolves=False):
    """Two steps, of which the second goes on from the first one's state."""
    states, outs = kernels.new_states(1, 8, 4, 1, 16, 8), []
    for source in (-1, 0):
        slots = StateSlots(ints(kernels, [0, 2]), ints(kernels, [source]), ints(kernels, [-1, 0]), 2)
        if convolves:
            outs.append(kernels.convolve(rows(kernels, 2, 8), floats(4, 8), None, states, slots))
        else:
            inputs = (rows(kernels, 2, *shape) for shape in ((1, 16), (1, 16), (1, 8), (1,), (1,)))
            outs.append(kernels.recur(*inputs, Recurrence(-floats(1).abs() / 9, floats(1)), states, slots))
    return torch.cat(outs)


CALLS = {
    "activate": lambda kernels: kernels.activate(rows(kernels, 2, 8), "relu2", False),
    "gate": lambda kernels: kernels.gate(rows(kernels, 2, 1), rows(kernels, 2, 8), "sigmoid"),
    "combine": lambda kernels: kernels.combine(rows(kernels, 2, 8), 2.0, rows(kernels, 2, 8)),
    "group_norm": lambda kernels: kernels.group_norm(rows(kernels, 2, 8), floats(8), 4, 0.1),
    "linear": lambda kernels: kernels.linear(rows(kernels, 2, 32), kernels.pack(random_weight("nvfp4", 8, 32))),
    "linear_by_head": lambda kernels: kernels.linear_by_head(rows(kernels, 2, 2, 9), stacked(kernels, "float", 4, 8)),
    "mix_experts": mix_experts,
    "write_kv": attention,
    "attention": attention,
    "write_latent": lambda kernels: attention(kernels, latent=True),
    "convolve": lambda kernels: recurrent(kernels, convolves=True),
    "recur": recurrent,
}


def check(operation, caplog):
    """Makes a new back end run the operation rightly. Returns what it warned of."""
    caplog.clear()
    found = []
    for kind in (CheckedKernels, ReferenceKernels):
        draw(0)
        found.append(CALLS[operation](kind(TRITON_DEVICE, torch.float32)))
    assert_close(*found, 1e-4)
    return " ".join(record.message for record in caplog.records if record.levelno >= logging.WARNING)


def spoil(monkeypatch, operation):
    """Negates the last row of the result, or the cache of an operation that has no result."""
    right = getattr(TritonKernels(TRITON_DEVICE, torch.float32), operation)

    def wrong(*arguments):
        out = right(*arguments)
        (arguments[0].keys if out is None else out[-1]).neg_()
        return out

    monkeypatch.setattr(TritonKernels, operation, staticmethod(wrong))


@pytest.mark.parametrize("operation", CALLS)
def test_a_wrong_kernel_is_replaced_and_a_right_one_is_tried_only_once(operation, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        spoil(patch, operation)
        assert f"PyTorch runs {operation} instead" in check(operation, caplog)
    caplog.set_level(logging.INFO)
    assert not check(operation, caplog)
    assert f"for {operation} match" in caplog.text
    assert not check(operation, caplog)
    assert not caplog.records


def test_a_kernel_that_does_not_compile_is_replaced(monkeypatch, caplog):
    def refuse(*arguments):
        raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(TritonKernels, "attention", refuse)
    assert "cannot run here (RuntimeError: out of resource: shared memory)" in check("attention", caplog)


@pytest.mark.parametrize("fault", ["stores a wrong state", "is slow"])
def test_the_recurrent_kernel_reads_prompts_if_the_chunked_one(fault, monkeypatch, caplog):
    right, taken = backend.recur, []

    def faulty(inputs, rule, matrices, slots, chunked):
        taken.append(chunked)
        out = right(inputs, rule, matrices, slots, chunked)
        if chunked and fault == "is slow":
            time.sleep(0.3)
        elif chunked:
            matrices[-1] = torch.nan
        return out

    monkeypatch.setattr(backend, "recur", faulty)
    warnings = check("recur", caplog)
    assert taken[-2:] == [False, False]
    assert ("The chunked kernel for recur is not used" in warnings) == (fault != "is slow")
    assert "PyTorch runs" not in warnings


def test_a_recording_replays_a_fallback_that_waits_for_the_gpu(monkeypatch):
    spoil(monkeypatch, "mix_experts")
    kernels = CheckedKernels(TRITON_DEVICE, torch.float32)
    draw(0)
    mixture = Mixture(stacked(kernels, "float", 32, 16), stacked(kernels, "float", 16, 16), "silu", 1, True)
    x, scores = rows(kernels, 3, 16), rows(kernels, 3, 2)
    result, replay = kernels.record(lambda: kernels.mix_experts(x, scores, mixture))
    scores.neg_()
    replay()
    assert_close(result, fallback.FallbackKernels(TRITON_DEVICE, torch.float32).mix_experts(x, scores, mixture))


@pytest.mark.parametrize("kind", ["int8", "int8-zeros", "fp8", "int4", "ordered", "nvfp4", "mxfp4"])
def test_the_fallback_reads_every_packed_format_in_pieces(kind, monkeypatch):
    monkeypatch.setattr(fallback, "_PIECE_WEIGHTS", 4000)
    kinds = (TritonKernels, fallback.FallbackKernels, ReferenceKernels)
    kernels, plain, reference = (each(TRITON_DEVICE, torch.float32) for each in kinds)
    draw(0)
    weight, x, bias = random_weight(kind, 70, 160, 64), rows(kernels, 3, 160), floats(70)
    assert_close(plain.linear(x, kernels.pack(weight), bias), reference.linear(x, reference.pack(weight), bias))
