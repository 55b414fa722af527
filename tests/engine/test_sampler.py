import itertools
import math
import random
from collections import Counter

import pytest
import torch

from hotseat_engine import RequestError, SamplingParams
from hotseat_engine.decoding.sampling.batch import Draw, sample


def by_the_formula(logits, temperature=1.0, top_k=0, top_p=1.0):
    ranked = sorted(enumerate(logits), key=lambda pair: -pair[1])[: top_k if top_k > 0 else None]
    weights = [(token, math.exp(logit / temperature)) for token, logit in ranked]
    total, kept, so_far = sum(weight for _, weight in weights), {}, 0
    for token, weight in weights:
        if not kept or so_far < top_p * total:
            kept[token] = weight
            so_far += weight
    return {token: weight / so_far for token, weight in kept.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.4},
        {"top_k": 5},
        {"top_k": 10**6},
        {"top_p": 0.5},
        {"top_p": 0.0},
        {"top_p": 0.9, "temperature": 5.0},  # more tokens than top-p looks at first
        {"top_k": 20, "top_p": 0.7, "temperature": 0.8},
    ],
    ids=str,
)
def test_tokens_follow_the_formula(settings):
    logits, count = torch.randn(300, generator=torch.Generator().manual_seed(0)) * 2, 8000
    expected, params = by_the_formula(logits.tolist(), **settings), SamplingParams(**settings)
    drawn = Counter(
        each.token for each in sample(logits.repeat(count, 1), [Draw(params, 7, at) for at in range(count)])
    )
    assert drawn.keys() <= expected.keys()
    for token, share in expected.items():
        assert abs(drawn[token] - count * share) <= 4.5 * math.sqrt(count * share * (1 - share)) + 2


def test_a_pick_does_not_depend_on_the_rest_of_the_batch():
    rng = random.Random(0)
    logits = torch.randn(60, 3000, generator=torch.Generator().manual_seed(1)) * 3
    choices = {"temperature": [0, 0.7, 3], "top_k": [0, 3, 500], "top_p": [1, 0.9], "logprobs": [None, 2]}
    draws = [Draw(SamplingParams(**{k: rng.choice(v) for k, v in choices.items()}), row, 5) for row in range(60)]
    assert sample(logits, draws) == [sample(row[None], [draw])[0] for row, draw in zip(logits, draws, strict=True)]


@pytest.mark.parametrize("settings", [{"top_k": 40, "top_p": 0.9}, {"top_p": 0.5}, {"top_p": 0.99}], ids=str)
def test_a_large_vocabulary_with_ties_is_sampled_by_the_formula_and_whatever_the_batch(settings):
    logits = (torch.randn(40, 32_768, generator=torch.Generator().manual_seed(2)) * 16).round() / 4
    draws = [Draw(SamplingParams(**settings), row, 0) for row in range(39)] + [Draw(SamplingParams(top_k=900), 0, 0)]
    picks = sample(logits, draws)
    assert picks == [sample(row[None], [draw])[0] for row, draw in zip(logits, draws, strict=True)]
    for row, draw, pick in zip(logits[:5].tolist(), draws, picks, strict=False):
        shares = by_the_formula(row, **settings)
        sums = zip(shares, itertools.accumulate(shares.values()), strict=True)
        assert row[pick.token] == row[next(token for token, total in sums if total > draw.uniform())]


def test_logprobs_are_the_models_own_and_finite():
    logits = torch.tensor([[math.log(0.25), math.log(0.75), -math.inf]])
    (picked,) = sample(logits, [Draw(SamplingParams(temperature=0.1, top_k=1, logprobs=20), 0, 0)])
    assert (picked.token, picked.logprob) == (1, pytest.approx(math.log(0.75)))
    assert picked.top_logprobs == [(1, picked.logprob), (0, pytest.approx(math.log(0.25))), (2, -9999)]


@pytest.mark.parametrize("temperature", [0, 1e-300, 1, 1e6])
def test_a_row_of_nan_spoils_no_other(temperature):
    logits = torch.tensor([[0.0, torch.nan], [0.0, 1.0], [torch.inf, 0.0]])
    picks = sample(logits, [Draw(SamplingParams(temperature=temperature, top_p=0.1), 0, 0)] * 3)
    assert [pick is None for pick in picks] == [True, False, True]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("temperature", value) for value in (-1, math.nan, math.inf)),
        *(("top_p", value) for value in (1.1, math.nan)),
        *(("stop", value) for value in ("text", [""], ["a"] * 1000)),
        *(("max_tokens", value) for value in (-1, 1.5, 2**70)),
        ("top_k", 2**70),
        ("seed", 2**64),
        ("logprobs", 21),
        ("repetition_penalty", 0),
        ("mirostat_mode", 3),
        ("logit_bias", {1: math.nan}),
        ("token_ban_ranges", [([1], -1, 2)]),
        ("banned_sequences", [[]]),
        ("sampler_order", ["top_k", "top_k"]),
    ],
)
def test_a_bad_parameter_is_named(field, value):
    with pytest.raises(RequestError, match=f"^{field} must be") as raised:
        SamplingParams(**{field: value})
    assert raised.value.param == field
