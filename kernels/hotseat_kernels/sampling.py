"""The definition of sampling on a device. It has no generator: a row's randomness is one of its settings."""

import torch
from torch import Tensor

SETTINGS = ("temperature", "top_k", "top_p", "min_p", "uniform")
"""The float32 columns of a row's settings, in the order that they apply. Temperature 0 is greedy; top_k 0 is off."""

NO_TOKEN = -1
"""The result for a row that holds NaN, or whose best logit is not finite."""


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """Filters keep or drop tied tokens together. `uniform` then picks among the kept tokens, in order of id."""
    temperature, top_k, top_p, min_p, uniform = settings.double().T.unsqueeze(2)
    peak = logits.amax(-1, keepdim=True)
    weights = ((logits.double() - peak) / temperature.where(temperature > 0, 1)).exp().nan_to_num(0)
    ranked = weights.sort(descending=True).values
    last = (top_k.where(top_k > 0, torch.inf).clamp(max=logits.shape[1]) - 1).long()
    mass = ranked.where(ranked >= ranked.gather(1, last), 0).cumsum(-1)
    last = last.minimum(torch.searchsorted(mass, mass[:, -1:] * top_p))
    mass = weights.where(weights >= ranked.gather(1, last).maximum(min_p), 0).cumsum(-1)
    drawn = torch.searchsorted(mass, mass[:, -1:] * uniform, right=True)
    tokens = drawn.where(temperature > 0, logits.argmax(-1, keepdim=True))
    return tokens.where(peak.isfinite(), NO_TOKEN).flatten().int()
