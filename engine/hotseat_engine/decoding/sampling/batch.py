"""Picks the next token from each row of logits, on the host.

A row's randomness is one number, hashed from its seed and its position. So there is no generator state, and a pick
depends neither on the rest of the batch nor on preemption.
"""

import hashlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotseat_engine.api.params import GREEDY_BELOW, SamplingParams
from hotseat_engine.api.request import Sample
from hotseat_engine.decoding.sampling.chain import Chain
from hotseat_kernels.sampling import NO_TOKEN

logger = logging.getLogger(__name__)

# Sorting is slow, so top-p first looks at only this many tokens. It takes more in the rare case that they fall short.
_FIRST_CANDIDATES = 128
# `_fast_topk` folds a row of logits into a matrix with this many rows.
_FOLDS = 32

Runs = Sequence[tuple[int, int]]
"""The start and the stop of each run of token ids."""


@dataclass(frozen=True, slots=True)
class Draw:
    """How to sample one row of logits."""

    params: SamplingParams
    seed: int
    position: int
    chain: Chain | None = None
    drafts: Sequence[int] = ()
    """Draft tokens that this draw takes to be right. The draw before it in the batch has all but the last of them."""

    def uniform(self, purpose: str = "") -> float:
        digest = hashlib.blake2b(f"{self.seed}:{self.position}{purpose}".encode(), digest_size=8).digest()
        return (int.from_bytes(digest) >> 11) / 2**53


def sample(logits: Tensor, draws: Sequence[Draw], never_sampled: Runs = ()) -> list[Sample | None]:
    """One sample for each float32 row, or None if the row has NaN or no finite maximum, or its chain failed.

    It overwrites the logits that are `never_sampled`. Those still count in logprobs, which are the model's own.
    """
    wanted = (row for row, draw in enumerate(draws) if draw.params.logprobs is not None)
    logprobs = {row: exclude(finite_logprobs(logits[row]), never_sampled) for row in wanted}
    exclude(logits, never_sampled)
    groups: defaultdict[tuple[Callable[[Tensor, Sequence[Draw]], Tensor], int], list[int]] = defaultdict(list)
    for row, (draw, peak) in enumerate(zip(draws, logits.amax(-1).tolist(), strict=True)):
        if math.isfinite(peak):
            # The order of tied tokens depends on k, so rows are grouped by k to keep a pick independent of the batch.
            method = _method(draw, logits.shape[1])
            groups[method, draw.params.top_k if method is _top_k else 0].append(row)

    samples: list[Sample | None] = [None] * len(draws)
    for (method, _), rows in groups.items():
        tokens = method(logits if len(rows) == len(draws) else logits[rows], [draws[row] for row in rows])
        for row, token in zip(rows, tokens.flatten().tolist(), strict=True):
            count = draws[row].params.logprobs
            if token != NO_TOKEN:
                samples[row] = Sample(token) if count is None else _with_logprobs(logprobs[row], token, count)
    return samples


def score(logits: Tensor, tokens: Sequence[int], count: int) -> list[Sample] | None:
    """Each row's logprob for its token, with the `count` likeliest. None if a row has NaN or no finite maximum."""
    if not logits.amax(-1).isfinite().all():
        return None
    logprobs = finite_logprobs(logits)
    own = logprobs.gather(1, _column(tokens, logits, torch.int64))
    ranks = (logprobs > own).sum(-1) + 1
    values, best = logprobs.topk(min(count, logits.shape[1]))
    tops = [list(zip(*pair, strict=True)) for pair in zip(best.tolist(), values.tolist(), strict=True)]
    return [Sample(*fields) for fields in zip(tokens, own.flatten().tolist(), tops, ranks.tolist(), strict=True)]


def chained_pick(logits: NDArray[np.float32], draw: Draw) -> int:
    assert draw.chain is not None
    try:
        with draw.chain.assuming(draw.drafts):
            return draw.chain.pick(logits, draw.uniform(), draw.uniform("coin"))
    except Exception:  # This is a bug of ours, but one request's settings must not end the other requests.
        logger.exception("A request's samplers failed")
        return NO_TOKEN


def finite_logprobs(logits: Tensor) -> Tensor:
    # JSON has no minus infinity.
    return logits.log_softmax(-1).clamp_(min=-9999.0)


def exclude(logits: Tensor, runs: Runs) -> Tensor:
    """Sets these tokens to minus infinity in every row, in place."""
    for start, stop in runs:
        logits[..., start:stop].fill_(-math.inf)
    return logits


def top_logprobs(tokens: Sequence[int], logprobs: Sequence[float]) -> list[tuple[int, float]]:
    """Without excluded tokens, since a beam search continues with any that is listed."""
    return [(token, logprob) for token, logprob in zip(tokens, logprobs, strict=True) if logprob != -math.inf]


def _method(draw: Draw, vocab_size: int) -> Callable[[Tensor, Sequence[Draw]], Tensor]:
    params = draw.params
    if draw.chain is not None:
        return _chained
    if params.temperature < GREEDY_BELOW:
        return _greedy
    if 0 < params.top_k < vocab_size:
        return _top_k
    return _top_p if params.top_p < 1 else _unfiltered


def _chained(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    picks: list[int] = []
    for row, draw in zip(logits.cpu().numpy(), draws, strict=True):
        # A chain is slow, and no draw after a rejected draft token is used.
        is_rejected = draw.drafts and picks[-1:] != [draw.drafts[-1]]
        picks.append(NO_TOKEN if is_rejected else chained_pick(row, draw))
    return torch.tensor(picks)


def _greedy(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    return logits.argmax(-1)


def _unfiltered(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    mass = _cumulative_mass(logits, draws)
    return _pick(mass, mass[:, -1:], draws)


def _top_k(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    best, tokens = _fast_topk(logits, draws[0].params.top_k)
    mass = _cumulative_mass(best, draws)
    return tokens.gather(1, _pick(mass, mass[:, -1:] * _column([draw.params.top_p for draw in draws], logits), draws))


def _top_p(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    target_mass = _cumulative_mass(logits, draws)[:, -1:] * _column([draw.params.top_p for draw in draws], logits)
    return _top_p_among_best(logits, target_mass, draws, _FIRST_CANDIDATES)


def _top_p_among_best(logits: Tensor, target_mass: Tensor, draws: Sequence[Draw], width: int) -> Tensor:
    best, tokens = _fast_topk(logits, min(width, logits.shape[1]))
    mass = _cumulative_mass(best, draws)
    picked = tokens.gather(1, _pick(mass, target_mass, draws))
    if width < logits.shape[1] and (uncovered := (mass[:, -1] < target_mass[:, 0]).nonzero().flatten().tolist()):
        picked[uncovered] = _top_p_among_best(
            logits[uncovered], target_mass[uncovered], [draws[row] for row in uncovered], 16 * width
        )
    return picked


def _fast_topk(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Does what `topk` does slowly on a CPU. A folded row's best tokens are in the columns with the best maxima."""
    rows, width = logits.shape
    if width % _FOLDS or 4 * count * _FOLDS > width:
        return logits.topk(count)
    columns = logits.view(rows, _FOLDS, -1).amax(1).topk(count).indices
    tokens = (columns.unsqueeze(1) + torch.arange(0, width, width // _FOLDS, device=logits.device)[:, None]).flatten(1)
    best, places = logits.gather(1, tokens).topk(count)
    return best, tokens.gather(1, places)


def _cumulative_mass(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Cumulative sums of the probabilities after temperature, scaled so that the best token has 1."""
    temperatures = _column([draw.params.temperature for draw in draws], logits, torch.float32)
    return (logits - logits.amax(-1, keepdim=True)).div_(temperatures).exp_().cumsum(-1, dtype=torch.float64)


def _pick(mass: Tensor, target_mass: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Draws an index from the shortest prefix of each row that holds the target mass."""
    last = torch.searchsorted(mass, target_mass.contiguous()).clamp_(max=mass.shape[1] - 1)
    target = mass.gather(1, last) * _column([draw.uniform() for draw in draws], mass)
    return torch.searchsorted(mass, target, right=True).minimum(last)


def _column(values: Sequence[float], like: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=like.device).unsqueeze(1)


def _with_logprobs(logprobs: Tensor, token: int, count: int) -> Sample:
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    return Sample(token, float(logprobs[token]), top_logprobs(tokens.tolist(), values.tolist()))
