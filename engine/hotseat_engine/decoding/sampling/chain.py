"""One request's bans and samplers, in the order that it asked for. They work on its own row, on the host.

Biases, bans and penalties can also be given as edits to a few logits, which a GPU applies before it samples.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotseat_engine.api.params import SAMPLER_ORDER, SamplingParams
from hotseat_engine.decoding.sampling.samplers import (
    SAMPLERS,
    Candidates,
    Changes,
    Context,
    count_penalties,
    repetition_factors,
)

_BATCHED = ("temperature", "top_k", "top_p")
_ON_DEVICE = ("penalties", *_BATCHED, "min_p")
# This is finite, so that a token can still be drawn if a grammar allows only banned ones.
_BAN_BIAS = -1e30
_BEFORE_MIROSTAT = ("dry", "penalties", "temperature")
# Mirostat 1 fits Zipf's law to this many of the likeliest tokens.
_ZIPF_TOKENS = 100


def needs_chain(params: SamplingParams) -> bool:
    """False if the batched path does all that the request asks for."""
    samplers = _samplers_in_use(params)
    bans = (params.banned_tokens, params.token_ban_ranges, params.banned_sequences, params.banned_strings)
    others = (params.grammar, params.logit_bias, params.min_tokens, params.skew, params.mirostat_mode)
    dynamic = params.dynatemp_min or params.dynatemp_max
    return samplers != [name for name in _BATCHED if name in samplers] or any((*bans, *others, dynamic))


class Edits(NamedTuple):
    """Changes to one row of logits, in the order that they apply."""

    before: list[Changes]
    """Biases and bans, which are added."""
    scaled: list[Changes]
    """The repetition penalty, which divides positive logits and multiplies negative ones."""
    after: list[Changes]
    """The frequency and presence penalties, which are added."""


class Chain:
    def __init__(
        self,
        params: SamplingParams,
        tokens: list[int],
        end_tokens: Collection[int],
        token_bytes: Callable[[int], bytes],
    ) -> None:
        """`tokens` starts as the prompt. The caller appends each pick to that list, and may take the last ones back."""
        self.allowed: NDArray[np.bool_] | None = None
        """What a grammar allows next. It overrules the bans if they leave nothing."""
        self._params, self._tokens, self._token_bytes = params, tokens, token_bytes
        self._prompt_length = len(tokens)
        samplers = _samplers_in_use(params)
        self._samplers = [SAMPLERS[name][0] for name in samplers]
        rare = (params.skew, params.mirostat_mode, params.dynatemp_min, params.dynatemp_max, params.banned_strings)
        self.needs_host = any(rare) or samplers != [name for name in _ON_DEVICE if name in samplers]
        """If false, applying `edits` and `allowed` and then calling the kernels' sampler does all that is asked for."""
        self._history = np.array(tokens, np.int64)
        self._biased = np.array(list(params.logit_bias), np.int64)
        self._biases = np.array(list(params.logit_bias.values()), np.float64)
        ranges = (*params.token_ban_ranges, (list(end_tokens), 0, params.min_tokens), (params.banned_tokens, 0, 2**63))
        self._bans = [(np.array(ids, np.int64), range(start, start + length)) for ids, start, length in ranges if ids]
        self._mask: tuple[list[bool], NDArray[np.bool_] | None] = [False] * len(self._bans), None
        self._rejected: defaultdict[int, list[int]] = defaultdict(list)
        # Mirostat's bound on surprise at each position of the output, so that a rewind finds it again.
        self._bounds = [2 * params.mirostat_tau]

    def reject(self, position: int, token: int) -> None:
        """Bans a token at the position of `tokens` that it was taken back from."""
        self._rejected = defaultdict(list, {at: ids for at, ids in self._rejected.items() if at <= position})
        self._rejected[position].append(token)

    @contextlib.contextmanager
    def assuming(self, drafts: Sequence[int]) -> Iterator[None]:
        """Within this block, penalties and bans see the draft tokens as part of the output."""
        length = len(self._tokens)
        self._tokens.extend(drafts)
        try:
            yield
        finally:
            del self._tokens[length:]
            self._history = self._history[:length]

    def candidates(self, logits: NDArray[np.float32], coin: float) -> Candidates:
        """Applies the bans and the samplers, and returns what is left to draw from. The best logit must be finite."""
        possible = logits > -np.inf
        # A grammar that allows only impossible tokens is obeyed all the same.
        if self.allowed is not None:
            possible = both if (both := possible & self.allowed).any() else self.allowed
        tokens = np.flatnonzero(possible)
        candidates = Candidates(tokens, logits[tokens].astype(np.float64).clip(min=-1e30))
        candidates.add(self._biased, self._biases)
        if (permitted := self._permitted(len(logits))) is not None:
            candidates.keep(permitted[candidates.tokens])
        if banned := self._banned_here():
            candidates.drop(np.array(banned))
        context = Context(self._params, self._tokens, self._prompt_length, self._token_bytes, coin)
        for sampler in self._samplers:
            sampler(candidates, context)
        if self._params.mirostat_mode:
            self._limit_surprise(candidates, len(logits))
        return candidates

    def pick(self, logits: NDArray[np.float32], uniform: float, coin: float) -> int:
        params, candidates = self._params, self.candidates(logits, coin)
        logprobs = candidates.logprobs()
        mass = np.exp(logprobs).cumsum()
        # Raising the running sum to a power is the same as taking the root of the draw.
        target = min(uniform ** math.exp(-params.skew) * mass[-1], np.nextafter(mass[-1], 0))
        index = np.searchsorted(mass, target, side="right")
        if params.mirostat_mode:
            del self._bounds[self._output_length + 1 :]
            surprise = -logprobs[index] / math.log(2)
            self._bounds.append(self._bounds[-1] - params.mirostat_eta * (surprise - params.mirostat_tau))
        return int(candidates.tokens[index])

    def edits(self, drafts: Sequence[int] = ()) -> Edits:
        """This runs for every row of every step, so it makes no numpy call for what the request does not use."""
        if drafts:
            with self.assuming(drafts):
                return self.edits()
        if new := self._tokens[len(self._history) :]:
            self._history = np.concatenate((self._history, new))
        before = [(self._biased, self._biases)] if len(self._biased) else []
        bans = [ids for ids, positions in self._bans if self._output_length in positions]
        if here := self._banned_here():
            bans.append(np.array(here, np.int64))
        if bans:
            banned = np.unique(np.concatenate(bans))
            before.append((banned, np.full(len(banned), _BAN_BIAS)))
        params, history = self._params, self._history
        scaled = [repetition_factors(params, history)] if params.repetition_penalty != 1 else []
        return Edits(before, scaled, [*count_penalties(params, history, self._prompt_length)])

    @property
    def _output_length(self) -> int:
        return len(self._tokens) - self._prompt_length

    def _permitted(self, vocab_size: int) -> NDArray[np.bool_] | None:
        """A mask of the tokens that are not banned. Bans may be long, so it is rebuilt only when one starts or ends."""
        active = [self._output_length in positions for _, positions in self._bans]
        if active != self._mask[0]:
            permitted = np.ones(vocab_size, np.bool_)
            for ids, _ in itertools.compress(self._bans, active):
                permitted[ids] = False
            self._mask = active, permitted
        return self._mask[1]

    def _banned_here(self) -> list[int]:
        """Tokens that would complete a banned sequence, or that were taken back from this position."""
        tokens = self._tokens
        completing = [
            each[-1]
            for each in self._params.banned_sequences
            if len(each) == 1 or tokens[1 - len(each) :] == list(each[:-1])
        ]
        return [*completing, *self._rejected.get(len(tokens), ())]

    def _limit_surprise(self, candidates: Candidates, vocab_size: int) -> None:
        """Mirostat's truncation."""
        bound = self._bounds[self._output_length] * math.log(2)
        if self._params.mirostat_mode == 2:
            candidates.keep(-candidates.logprobs() <= bound)
            return
        drops = -np.diff(np.sort(candidates.logits)[::-1][:_ZIPF_TOKENS])
        spans = np.log1p(1 / np.arange(1, len(drops) + 1))
        if drops.any():
            exponent = float((spans * drops).sum() / (spans * spans).sum())
            excess = exponent - 1 or 1e-9
            log_count = (math.log(excess / -math.expm1(-excess * math.log(vocab_size))) + bound) / exponent
            candidates.keep_best(max(int(math.exp(min(log_count, 30))), 1))


def _samplers_in_use(params: SamplingParams) -> list[str]:
    order = _BEFORE_MIROSTAT if params.mirostat_mode else dict.fromkeys((*params.sampler_order, *SAMPLER_ORDER))
    return [name for name in order if SAMPLERS[name][1](params)]
