"""The samplers that a chain is made of. Each changes the logits of the candidates, or drops some, but never all."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotseat_engine.api.params import GREEDY_BELOW, SamplingParams

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Changes = tuple[Ints, Floats]
"""Token ids, and an amount or a factor for each."""

_DRY_MAX_EXPONENT = 32
_DRY_MAX_PENALTY = 1e30


@dataclass(slots=True)
class Candidates:
    """The tokens that may still be drawn, and their logits."""

    tokens: Ints
    """Ascending."""
    logits: Floats
    """Finite."""

    def logprobs(self) -> Floats:
        shifted: Floats = self.logits - self.logits.max()
        return shifted - math.log(np.exp(shifted).sum())

    def probabilities(self) -> Floats:
        return np.exp(self.logprobs())

    def entropy(self) -> float:
        logprobs = self.logprobs()
        return float(-(np.exp(logprobs) * logprobs).sum())

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        """Keeps the wanted tokens, or the best token if none is wanted."""
        kept = wanted if wanted.any() else [self.logits.argmax()]
        self.tokens, self.logits = self.tokens[kept], self.logits[kept]

    def keep_best(self, count: int) -> None:
        """Keeps the `count` best tokens, and any that tie with the last of them."""
        if count < len(self.logits):
            self.keep(self.logits >= np.partition(self.logits, -count)[-count])

    def find(self, tokens: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """The indices of those tokens that are candidates, and a mask over `tokens` that says which are."""
        places = np.searchsorted(self.tokens, tokens).clip(max=len(self.tokens) - 1)
        present = self.tokens[places] == tokens
        return places[present], present

    def add(self, tokens: Ints, amounts: Floats) -> None:
        """Adds to these tokens' logits. No token may be listed twice."""
        places, present = self.find(tokens)
        self.logits[places] += amounts[present]

    def drop(self, tokens: Ints) -> None:
        wanted = np.ones(len(self.tokens), np.bool_)
        wanted[self.find(tokens)[0]] = False
        self.keep(wanted)


@dataclass(frozen=True, slots=True)
class Context:
    """What a sampler may know besides the candidates."""

    params: SamplingParams
    tokens: list[int]
    """The prompt and the output so far."""
    prompt_length: int
    token_bytes: Callable[[int], bytes]
    coin: float
    """A random number in [0, 1) for XTC, independent of the one that draws the token."""


def dry(candidates: Candidates, context: Context) -> None:
    params, token_bytes = context.params, context.token_bytes
    window = context.tokens[-params.dry_range :]
    tokens, lengths = _repeats(np.array(window), params.dry_allowed_length + _DRY_MAX_EXPONENT)
    breakers = [breaker.encode() for breaker in params.dry_sequence_breakers]

    def breaks(text: bytes) -> bool:
        return any(breaker in text for breaker in breakers)

    unbroken, suffix, longest = 0, b"", lengths.max(initial=0)
    while unbroken < longest and not breaks(suffix := token_bytes(window[-1 - unbroken]) + suffix):
        unbroken += 1
    lengths = lengths.clip(max=unbroken)
    penalized = np.flatnonzero(lengths >= max(params.dry_allowed_length, 1))
    penalized = penalized[[not breaks(token_bytes(token)) for token in tokens[penalized].tolist()]]
    penalties = params.dry_multiplier * float(params.dry_base) ** (lengths[penalized] - params.dry_allowed_length)
    candidates.add(tokens[penalized], -penalties.clip(max=_DRY_MAX_PENALTY))


def penalties(candidates: Candidates, context: Context) -> None:
    history = np.array(context.tokens)
    tokens, factors = repetition_factors(context.params, history)
    places, present = candidates.find(tokens)
    logits, factors = candidates.logits[places], factors[present]
    candidates.logits[places] = np.where(logits > 0, logits / factors, logits * factors)
    for changes in count_penalties(context.params, history, context.prompt_length):
        candidates.add(*changes)


def repetition_factors(params: SamplingParams, history: Ints) -> Changes:
    """The repetition penalty of each token in the window. A token may be listed again, with the same factor."""
    window = history[-params.repetition_range :] if params.repetition_penalty != 1 else history[:0]
    if params.repetition_slope == 1:
        return window, np.full(len(window), params.repetition_penalty, np.float64)
    weakened = max(1 + (params.repetition_penalty - 1) * params.repetition_slope, 1e-6)
    return window, np.where(np.isin(window, window[len(window) // 2 :]), float(params.repetition_penalty), weakened)


def count_penalties(params: SamplingParams, history: Ints, prompt_length: int) -> Iterator[Changes]:
    """The frequency and presence penalties, to be added to the logits. Neither lists a token twice."""
    if params.frequency_penalty:
        output, counts = np.unique(history[prompt_length:], return_counts=True)
        yield output, -params.frequency_penalty * counts.astype(np.float64)
    if params.presence_penalty:
        present = np.unique(history[-params.repetition_range or prompt_length :])
        yield present, np.full(len(present), -params.presence_penalty, np.float64)


def no_repeat_ngram(candidates: Candidates, context: Context) -> None:
    tokens, start = np.array(context.tokens), context.params.no_repeat_ngram_size - 1
    if start:
        tokens, lengths = _repeats(tokens, start)
        tokens = tokens[lengths == start]
    candidates.drop(tokens)


def temperature(candidates: Candidates, context: Context) -> None:
    params = context.params
    value = params.temperature
    if (params.dynatemp_min or params.dynatemp_max) and len(candidates.tokens) > 1:
        spread = max(candidates.entropy() / math.log(len(candidates.tokens)), 1e-12)
        value = params.dynatemp_min + (params.dynatemp_max - params.dynatemp_min) * spread**params.dynatemp_exponent
    if value < GREEDY_BELOW:
        candidates.keep(np.zeros(len(candidates.tokens), np.bool_))
    else:
        candidates.logits /= value


def top_nsigma(candidates: Candidates, context: Context) -> None:
    logits = candidates.logits
    candidates.keep(logits >= logits.max() - context.params.nsigma * logits.std())


def top_k(candidates: Candidates, context: Context) -> None:
    candidates.keep_best(context.params.top_k)


def top_p(candidates: Candidates, context: Context) -> None:
    mass = np.sort(candidates.probabilities())[::-1].cumsum()
    candidates.keep_best(int(np.searchsorted(mass, context.params.top_p)) + 1)


def top_a(candidates: Candidates, context: Context) -> None:
    probabilities = candidates.probabilities()
    candidates.keep(probabilities >= context.params.top_a * probabilities.max() ** 2)


def min_p(candidates: Candidates, context: Context) -> None:
    candidates.keep(candidates.logits >= candidates.logits.max() + math.log(context.params.min_p))


def tfs(candidates: Candidates, context: Context) -> None:
    curvature = np.abs(np.diff(np.sort(candidates.probabilities())[::-1], 2)).cumsum()
    if len(curvature) and curvature[-1] > 0:
        candidates.keep_best(int(np.searchsorted(curvature, context.params.tfs * curvature[-1], side="right")) + 1)


def eta_cutoff(candidates: Candidates, context: Context) -> None:
    eta = context.params.eta_cutoff * 1e-4
    candidates.keep(candidates.probabilities() >= min(eta, math.sqrt(eta) * math.exp(-candidates.entropy())))


def epsilon_cutoff(candidates: Candidates, context: Context) -> None:
    candidates.keep(candidates.probabilities() >= context.params.epsilon_cutoff * 1e-4)


def typical_p(candidates: Candidates, context: Context) -> None:
    logprobs = candidates.logprobs()
    distances = np.abs(logprobs + candidates.entropy())
    order = distances.argsort()
    last = min(int(np.searchsorted(np.exp(logprobs[order]).cumsum(), context.params.typical_p)), len(order) - 1)
    candidates.keep(distances <= distances[order[last]])


def quadratic(candidates: Candidates, context: Context) -> None:
    factor, curve, peak = context.params.smoothing_factor, context.params.smoothing_curve, candidates.logits.max()
    gaps = candidates.logits - peak
    candidates.logits = peak + factor / 2 * gaps * gaps * ((curve - 1) * gaps - (3 - curve))


def xtc(candidates: Candidates, context: Context) -> None:
    if context.coin < context.params.xtc_probability:
        likely = candidates.probabilities() >= context.params.xtc_threshold
        if likely.any():
            candidates.keep(candidates.logits <= candidates.logits[likely].min())


def _repeats(tokens: Ints, longest: int) -> tuple[Ints, Ints]:
    """Each token that earlier followed a suffix of `tokens`, and that suffix's greatest length, up to `longest`."""
    lengths = np.zeros(len(tokens), np.int64)
    next_positions = np.arange(1, len(tokens))
    for length in range(1, min(longest, len(tokens) - 1) + 1):
        next_positions = next_positions[next_positions >= length]
        next_positions = next_positions[tokens[next_positions - length] == tokens[-length]]
        if not len(next_positions):
            break
        lengths[next_positions] = length
    found = np.flatnonzero(lengths)
    found = found[np.argsort(-lengths[found])]
    distinct, firsts = np.unique(tokens[found], return_index=True)
    return distinct, lengths[found[firsts]]


Sampler = Callable[[Candidates, Context], None]

SAMPLERS: Mapping[str, tuple[Sampler, Callable[[SamplingParams], object]]] = {
    "dry": (dry, lambda p: p.dry_multiplier),
    "penalties": (penalties, lambda p: p.repetition_penalty != 1 or p.frequency_penalty or p.presence_penalty),
    "no_repeat_ngram": (no_repeat_ngram, lambda p: p.no_repeat_ngram_size),
    "temperature": (temperature, lambda p: p.temperature != 1 or p.dynatemp_min or p.dynatemp_max),
    "top_nsigma": (top_nsigma, lambda p: p.nsigma),
    "top_k": (top_k, lambda p: p.top_k > 0),
    "top_p": (top_p, lambda p: p.top_p < 1),
    "top_a": (top_a, lambda p: p.top_a),
    "min_p": (min_p, lambda p: p.min_p),
    "tfs": (tfs, lambda p: p.tfs < 1),
    "eta_cutoff": (eta_cutoff, lambda p: p.eta_cutoff),
    "epsilon_cutoff": (epsilon_cutoff, lambda p: p.epsilon_cutoff),
    "typical_p": (typical_p, lambda p: p.typical_p < 1),
    "quadratic": (quadratic, lambda p: p.smoothing_factor),
    "xtc": (xtc, lambda p: p.xtc_probability and p.xtc_threshold <= 0.5),
}
"""By name, each sampler and a test of whether a request uses it."""
