"""Each sampler against a plain statement of its formula, on dictionaries of token to logit."""

import itertools
import math
import random
import statistics
from collections import Counter

import numpy as np
import pytest

from hotseat_engine import SamplingParams
from hotseat_engine.api.params import _RANGES, SAMPLER_ORDER
from hotseat_engine.decoding.sampling.chain import Chain, needs_chain

VOCABULARY = 40
PIECES = [b"\n", b"a:b", b"*", *(b"w%d" % token for token in range(3, VOCABULARY))]


def softmax(logits):
    total = sum(math.exp(logit - max(logits.values())) for logit in logits.values())
    return {token: math.exp(logit - max(logits.values())) / total for token, logit in logits.items()}


def entropy(logits):
    return -sum(p * math.log(p) for p in softmax(logits).values() if p)


def ranked(logits):
    return sorted(logits, key=logits.get, reverse=True)


def only(logits, tokens):
    return {token: logits[token] for token in list(tokens) or ranked(logits)[:1]}


def at_least(logits, share):
    return only(logits, (token for token, p in softmax(logits).items() if p >= share))


def until_mass(logits, order, mass):
    shares = softmax(logits)
    sums = itertools.accumulate(shares[token] for token in order)
    return only(logits, order[: 1 + sum(total < mass for total in sums)])


def dry(logits, s, prompt, output):
    if not s.dry_multiplier:
        return logits
    context = (prompt + output)[-s.dry_range :]

    def breaks(tokens):
        return any(breaker.encode() in b"".join(PIECES[t] for t in tokens) for breaker in s.dry_sequence_breakers)

    result = dict(logits)
    for token in logits:
        lengths = [
            length
            for at in range(len(context))
            for length in range(1, at + 1)
            if context[at] == token and context[at - length : at] == context[-length:] and not breaks(context[-length:])
        ]
        if lengths and max(lengths) >= s.dry_allowed_length and not breaks([token]):
            result[token] -= s.dry_multiplier * s.dry_base ** (max(lengths) - s.dry_allowed_length)
    return result


def penalties(logits, s, prompt, output):
    window, result = (prompt + output)[-s.repetition_range :], {}
    for token, logit in logits.items():
        r = s.repetition_penalty if token in window else 1
        if token not in window[len(window) // 2 :]:
            r = 1 + (r - 1) * s.repetition_slope
        present = token in (window if s.repetition_range else output)
        lowered = logit / r if logit > 0 else logit * r
        result[token] = lowered - s.frequency_penalty * output.count(token) - s.presence_penalty * present
    return result


def no_repeat_ngram(logits, s, prompt, output):
    size, context = s.no_repeat_ngram_size, prompt + output
    seen = [context[at : at + size] for at in range(len(context) - size + 1)] if size else []
    return only(logits, (token for token in logits if [*context, token][-size:] not in seen))


def temperature(logits, s, *_):
    t = s.temperature
    if (s.dynatemp_min or s.dynatemp_max) and len(logits) > 1:
        t = s.dynatemp_min + (s.dynatemp_max - s.dynatemp_min) * (
            (entropy(logits) / math.log(len(logits))) ** s.dynatemp_exponent
        )
    return {token: logit / t for token, logit in logits.items()} if t else only(logits, [])


def top_nsigma(logits, s, *_):
    threshold = max(logits.values()) - s.nsigma * statistics.pstdev(logits.values())
    return only(logits, (token for token in logits if logits[token] >= threshold)) if s.nsigma else logits


def tfs(logits, s, *_):
    order, p = ranked(logits), sorted(softmax(logits).values(), reverse=True)
    d = [abs(p[i] - 2 * p[i + 1] + p[i + 2]) for i in range(len(p) - 2)]
    over = [j for j in range(len(d)) if sum(d[: j + 1]) / sum(d) > s.tfs]
    return only(logits, order[: over[0] + 1]) if over and s.tfs < 1 else logits


def typical_p(logits, s, *_):
    shares, h = softmax(logits), entropy(logits)
    order = sorted(logits, key=lambda token: abs(-math.log(shares[token] or 1e-300) - h))
    return until_mass(logits, order, s.typical_p) if s.typical_p < 1 else logits


def quadratic(logits, s, *_):
    f, c, top = s.smoothing_factor, s.smoothing_curve, max(logits.values())
    curved = {t: top - f * (3 - c) / 2 * (v - top) ** 2 + f * (c - 1) / 2 * (v - top) ** 3 for t, v in logits.items()}
    return curved if f else logits


def xtc(logits, s, *_):
    likely = [token for token in ranked(logits) if softmax(logits)[token] >= s.xtc_threshold]
    return only(logits, logits.keys() - likely[:-1]) if s.xtc_probability > COIN else logits


def eta_cutoff(logits, s, *_):
    eta = s.eta_cutoff * 1e-4
    return at_least(logits, min(eta, math.sqrt(eta) * math.exp(-entropy(logits))))


COIN = 0.3
FORMULAS = {
    "top_k": lambda logits, s, *_: only(logits, ranked(logits)[: s.top_k or None]),
    "top_p": lambda logits, s, *_: until_mass(logits, ranked(logits), s.top_p) if s.top_p < 1 else logits,
    "top_a": lambda logits, s, *_: at_least(logits, s.top_a * max(softmax(logits).values()) ** 2),
    "min_p": lambda logits, s, *_: at_least(logits, s.min_p * max(softmax(logits).values())),
    "epsilon_cutoff": lambda logits, s, *_: at_least(logits, s.epsilon_cutoff * 1e-4),
    **{each.__name__: each for each in (dry, penalties, no_repeat_ngram, temperature, top_nsigma, tfs)},
    **{each.__name__: each for each in (typical_p, quadratic, xtc, eta_cutoff)},
}
SETTINGS = [
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 2, "dry_base": 1.1, "dry_allowed_length": 1, "dry_range": 20, "dry_sequence_breakers": ["3w4"]},
    {"repetition_penalty": 1.3},
    {"repetition_penalty": 1.3, "repetition_range": 4, "repetition_slope": 0.4, "presence_penalty": 0.5},
    {"frequency_penalty": 0.7, "presence_penalty": -0.3},
    *({"no_repeat_ngram_size": size} for size in (1, 2, 4)),
    *({"temperature": value} for value in (0, 0.6)),
    {"dynatemp_min": 0.3, "dynatemp_max": 1.8, "dynatemp_exponent": 1.5},
    {"nsigma": 1.5},
    {"top_k": 7},
    *({"top_p": value} for value in (0, 0.8)),
    {"top_a": 0.3},
    {"min_p": 0.1},
    *({"tfs": value} for value in (0, 0.95)),
    {"eta_cutoff": 200},
    *({"epsilon_cutoff": value} for value in (90, 10**5)),
    {"typical_p": 0.6},
    {"smoothing_factor": 0.3},
    {"smoothing_factor": 0.2, "smoothing_curve": 1.5},
    {"xtc_probability": 0.5, "xtc_threshold": 0.05},
]


def case(rng):
    logits = np.array([rng.gauss(0, 2) for _ in range(VOCABULARY)], np.float32)
    context = rng.choices(range(6), [1, 1, 1, 10, 10, 10], k=rng.randint(2, 50))
    cut = rng.randint(1, len(context))
    return logits, context[:cut], context[cut:]


def chain_at(params, prompt, output, end_tokens=()):
    tokens = list(prompt)
    chain = Chain(params, tokens, end_tokens, PIECES.__getitem__)
    tokens += output
    return chain


def left(chain, logits):
    candidates = chain.candidates(logits, COIN)
    return dict(zip(candidates.tokens.tolist(), candidates.logits.tolist(), strict=True))


def expected(params, logits, prompt, output):
    result = dict(enumerate(logits.tolist()))
    for name in dict.fromkeys([*params.sampler_order, *SAMPLER_ORDER]):
        result = FORMULAS[name](result, params, prompt, output)
    return result


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_sampler_follows_its_formula(settings):
    rng, params, changed = random.Random(0), SamplingParams(**settings), 0
    for _ in range(15):
        logits, prompt, output = case(rng)
        wanted = expected(params, logits, prompt, output)
        assert left(chain_at(params, prompt, output), logits) == pytest.approx(wanted)
        changed += wanted != dict(enumerate(logits.tolist()))
    assert changed


def test_samplers_run_in_the_order_that_is_asked_for():
    rng, mattered = random.Random(1), 0
    for _ in range(100):
        settings = {name: value for each in rng.sample(SETTINGS, 4) for name, value in each.items()}
        params = SamplingParams(**settings, sampler_order=rng.sample(SAMPLER_ORDER, rng.randint(5, 15)))
        logits, prompt, output = case(rng)
        wanted = expected(params, logits, prompt, output)
        assert left(chain_at(params, prompt, output), logits) == pytest.approx(wanted)
        mattered += wanted != expected(SamplingParams(**settings), logits, prompt, output)
    assert mattered > 30


def test_xtc_acts_with_its_probability():
    logits = np.array([2, 1.9, 0], np.float32)
    kept = [left(chain_at(SamplingParams(xtc_probability=p), [1], []), logits).keys() for p in (COIN, COIN + 0.01)]
    assert kept == [{0, 1, 2}, {1, 2}]


@pytest.mark.parametrize("skew", [-1, 0, 0.7])
def test_the_draw_follows_the_running_sum_raised_by_skew(skew):
    logits, chain = np.array([0, 1, -np.inf, 0.5, -1], np.float32), chain_at(SamplingParams(skew=skew), [1], [])
    sums = [0, *(total ** math.exp(skew) for total in itertools.accumulate(softmax(dict(enumerate(logits))).values()))]
    drawn = Counter(chain.pick(logits, (step + 0.5) / 500, COIN) for step in range(500))
    assert [drawn[token] / 500 for token in range(5)] == pytest.approx(np.diff(sums), abs=0.003)


@pytest.mark.parametrize("mode", [1, 2])
def test_mirostat_follows_its_formula(mode):
    rng, tokens, tau, eta = random.Random(2), [1], 2.5, 0.3
    params = SamplingParams(mirostat_mode=mode, mirostat_tau=tau, mirostat_eta=eta, temperature=0.8, top_k=1)
    chain, mu, surprises = Chain(params, tokens, (), PIECES.__getitem__), 2 * tau, []
    for _ in range(200):
        logits = case(rng)[0]
        scaled = temperature(dict(enumerate(logits.tolist())), params)
        p = sorted(softmax(scaled).values(), reverse=True)
        t = [math.log((i + 2) / (i + 1)) for i in range(len(p) - 1)]
        s = sum(t[i] * math.log(p[i] / p[i + 1]) for i in range(len(t))) / sum(each**2 for each in t)
        k = ((s - 1) * 2**mu / (1 - VOCABULARY ** (1 - s))) ** (1 / s)
        wanted = only(scaled, ranked(scaled)[: int(k)]) if mode == 1 else at_least(scaled, 2**-mu)
        assert left(chain, logits) == pytest.approx(wanted)
        tokens.append(chain.pick(logits, rng.random(), COIN))
        surprises.append(-math.log2(softmax(wanted)[tokens[-1]]))
        mu -= eta * (surprises[-1] - tau)
    assert statistics.mean(surprises) == pytest.approx(tau, abs=0.15)


def test_bias_and_bans_come_first():
    params = SamplingParams(
        temperature=0.5,
        logit_bias={0: 3},
        banned_tokens=[1],
        token_ban_ranges=[([2], 1, 2)],
        banned_sequences=[[7, 7, 3]],
        min_tokens=1,
    )
    kept = [left(chain_at(params, [9], [7] * count, [4]), np.zeros(5, np.float32)) for count in range(4)]
    assert kept == [{0: 6, 2: 0, 3: 0}, {0: 6, 3: 0, 4: 0}, {0: 6, 4: 0}, {0: 6, 2: 0, 4: 0}]


@pytest.mark.filterwarnings("error")
def test_no_settings_at_the_ends_of_their_ranges_overflow_or_leave_nothing():
    rng = random.Random(3)
    fields = [name for name in _RANGES if name not in ("min_tokens", "max_tokens")]
    for _ in range(1500):
        settings = {name: rng.choice(_RANGES[name]) for name in rng.sample(fields, rng.randint(1, 20))}
        banned = rng.choice([[], list(range(VOCABULARY))])
        params = SamplingParams(**settings, banned_tokens=banned, sampler_order=rng.sample(SAMPLER_ORDER, 15))
        logits, prompt, _ = case(rng)
        logits[rng.randrange(VOCABULARY)] = -np.inf
        tokens = rng.choice([prompt, [3] * 300])
        chain = Chain(params, tokens, (), PIECES.__getitem__)
        for uniform in (0.0, 0.5, 1 - 2**-53):
            tokens.append(chain.pick(logits, uniform, COIN))
            assert logits[tokens[-1]] > -np.inf, settings


def test_a_request_that_uses_none_gets_no_chain():
    assert not needs_chain(SamplingParams(temperature=0.7, top_k=5, top_p=0.9, stop=["a"], sampler_order=["dry"]))
    assert needs_chain(SamplingParams(temperature=0.7, top_p=0.9, sampler_order=["top_p"]))
    assert all(
        needs_chain(SamplingParams(**each)) for each in SETTINGS if not each.keys() & {"temperature", "top_k", "top_p"}
    )
