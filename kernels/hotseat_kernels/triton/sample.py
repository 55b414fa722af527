# mypy: disable-error-code="import-untyped"
"""Sampling with no sort. A program takes a row, and top-k and top-p each become a threshold that it bisects for.

The first pass keeps the best logit of each column of the tile. Those fit in registers and mostly include all that a
filter keeps. So after a search among them, the whole row is read only once more, to confirm it.
"""

import torch
import triton.language as tl
from torch import Tensor

from hotseat_kernels.sampling import NO_TOKEN, SETTINGS
from hotseat_kernels.triton.launch import await_inputs, ceil_div, inline, kernel, next_power_of_2


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    if logits.data_ptr() % 16:
        # A slice of rows can be misaligned, and Triton would then compile the kernel again in the middle of serving.
        logits = logits.clone()
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    tile = min(max(next_power_of_2(vocab_size) // 4, 32), 8192)
    _sample[(rows,)](
        tokens,
        logits,
        settings,
        logits.stride(0),
        VOCAB=vocab_size,
        SETTINGS=len(SETTINGS),
        NO_TOKEN=NO_TOKEN,
        TILE=tile,
        TILES=next_power_of_2(ceil_div(vocab_size, tile)),
        num_warps=max(tile // 512, 1),
    )
    return tokens


@inline
def _load(row: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    token = first + tl.arange(0, TILE)
    return tl.load(row + token, token < VOCAB, other=float("-inf"))


@inline
def _weights(logits: tl.tensor, wanted: tl.tensor, peak: tl.tensor, inv_temp: tl.tensor) -> tl.tensor:
    """Unnormalized probabilities of the wanted tokens. `inv_temp` is 1 / temperature, and with 0 each counts as 1."""
    return tl.where(wanted, tl.exp((tl.where(wanted, logits, peak) - peak) * inv_temp), 0.0)


@inline
def _find_threshold(
    row: tl.tensor,
    best: tl.tensor,
    low: tl.tensor,
    goal: tl.tensor,
    peak: tl.tensor,
    inv_temp: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The highest logit such that the tokens at or above it weigh `goal` together, or `low` if that is higher."""
    for whole_row in tl.static_range(2):
        high, pivot = peak, low
        while low < high:
            if whole_row:
                weights = tl.full([TILE], 0.0, tl.float32)
                above, below = tl.full([TILE], float("inf"), tl.float32), tl.full([TILE], float("-inf"), tl.float32)
                for first in range(0, VOCAB, TILE):
                    logits = _load(row, first, VOCAB, TILE)
                    weights += _weights(logits, logits > pivot, peak, inv_temp)
                    above = tl.where(logits > pivot, tl.minimum(above, logits), above)
                    below = tl.where(logits > pivot, below, tl.maximum(below, logits))
            else:
                weights = _weights(best, best > pivot, peak, inv_temp)
                above, below = tl.where(best > pivot, best, float("inf")), tl.where(best > pivot, float("-inf"), best)
            # Each bound moves to the nearest logit in the row, so the two bounds end up equal.
            if tl.sum(weights, 0) >= goal:
                low = tl.min(above, 0)
            else:
                high = tl.max(below, 0)
            pivot = low / 2 + high / 2
            pivot = tl.where(pivot < high, pivot, low)
    return low


@kernel("settings")
def _sample(
    tokens: tl.tensor,
    all_logits: tl.tensor,
    settings: tl.tensor,
    stride: int,
    VOCAB: tl.constexpr,
    SETTINGS: tl.constexpr,
    NO_TOKEN: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row, own = all_logits + tl.program_id(0).to(tl.int64) * stride, settings + tl.program_id(0) * SETTINGS
    temperature, top_k, top_p, min_p = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    column = tl.arange(0, TILE)
    best, best_token = tl.full([TILE], float("-inf"), tl.float32), column
    for first in range(0, VOCAB, TILE):
        logits = _load(row, first, VOCAB, TILE)
        logits = tl.where(logits == logits, logits, float("inf"))
        best, best_token = tl.maximum(best, logits), tl.where(logits > best, first + column, best_token)
    peak = tl.max(best, 0)
    token = tl.min(tl.where(best == peak, best_token, VOCAB), 0)

    if tl.abs(peak) == float("inf"):
        token = NO_TOKEN
    elif temperature > 0:
        # A token below this logit has a negligible weight in float32.
        min_logit, inv_temp = peak - 80 * temperature, 1 / temperature
        if (top_k > 0) & (top_k < VOCAB):
            min_logit = _find_threshold(row, best, min_logit, top_k, peak, 0.0, VOCAB, TILE)
        if top_p < 1:
            weights = tl.full([TILE], 0.0, tl.float32)
            for first in range(0, VOCAB, TILE):
                logits = _load(row, first, VOCAB, TILE)
                weights += _weights(logits, logits >= min_logit, peak, inv_temp)
            min_logit = _find_threshold(row, best, min_logit, top_p * tl.sum(weights, 0), peak, inv_temp, VOCAB, TILE)
        if min_p > 0:
            min_logit = tl.maximum(min_logit, peak + tl.log(min_p) * temperature)

        tiles, masses = tl.arange(0, TILES), tl.full([TILES], 0.0, tl.float32)
        for first in range(0, VOCAB, TILE):
            logits = _load(row, first, VOCAB, TILE)
            masses = tl.where(
                tiles == first // TILE, tl.sum(_weights(logits, logits >= min_logit, peak, inv_temp), 0), masses
            )
        tile, rest = _draw(masses, tl.load(own + 4) * tl.sum(masses, 0))
        logits = _load(row, tile * TILE, VOCAB, TILE)
        within, rest = _draw(_weights(logits, logits >= min_logit, peak, inv_temp), rest)
        token = tile * TILE + within
    tl.store(tokens + tl.program_id(0), token)


@inline
def _draw(weights: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The index at which the cumulative sum passes `target`, and what is left of `target` there.

    However the sums are rounded, the weight at that index is not zero.
    """
    place, before = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    first = tl.min(tl.where(weights > 0, place, weights.shape[0] - 1), 0)
    found = tl.max(tl.where((weights > 0) & (before <= target), place, first), 0)
    return found, target - tl.sum(tl.where(place == found, before, 0.0), 0)
