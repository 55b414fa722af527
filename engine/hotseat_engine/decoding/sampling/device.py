"""Samples on the device, so that the next step can start before the host has seen this one's tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hotseat_engine.api.params import GREEDY_BELOW
from hotseat_engine.api.request import Sample
from hotseat_engine.decoding.sampling.batch import Draw, Runs, chained_pick, exclude, finite_logprobs, top_logprobs
from hotseat_engine.decoding.sampling.samplers import Changes
from hotseat_engine.execution.transfer import Download, upload
from hotseat_kernels.interface import Kernels
from hotseat_kernels.sampling import NO_TOKEN

# The largest float32 below 1.
_ALMOST_ONE = 1 - 2**-24


class DevicePicks:
    """The samples of one step. Making it only queues work, and all that the host needs comes back in one copy.

    That includes the whole row of a request whose samplers the device lacks, which the host then picks from.
    """

    def __init__(self, kernels: Kernels, logits: Tensor, draws: Sequence[Draw], never_sampled: Runs = ()) -> None:
        """Overwrites the logits."""
        self._draws, self._device, self._never_sampled = draws, logits.device, never_sampled
        self._host_rows = [row for row, draw in enumerate(draws) if draw.chain is not None and draw.chain.needs_host]
        self._logprob_rows = [row for row, draw in enumerate(draws) if draw.params.logprobs is not None]
        wanted = [logits.index_select(0, self._upload(self._host_rows))] if self._host_rows else []
        if self._logprob_rows:
            logprob_rows = self._upload(self._logprob_rows)
            logprobs = exclude(finite_logprobs(logits.index_select(0, logprob_rows)), never_sampled)
        exclude(logits, never_sampled)
        self._apply_chains(logits)
        self.tokens = kernels.sample(logits, upload(np.array([*map(_settings, draws)], np.float32), self._device))
        if self._logprob_rows:
            own = logprobs.gather(1, self.tokens.index_select(0, logprob_rows).clamp_(min=0).long().unsqueeze(1))
            values, best = logprobs.topk(min(max(draw.params.logprobs or 0 for draw in draws), logits.shape[1]))
            wanted += [own, values, best.int()]
        self._download = Download([self.tokens, *wanted])

    def result(self) -> list[Sample | None]:
        """Waits for the device. None stands for a row with NaN or no finite maximum, or whose chain failed."""
        picked, *rest = self._download.wait()
        tokens: list[int] = picked.tolist()
        own_logprobs = {}
        for row, logits in zip(self._host_rows, rest.pop(0) if self._host_rows else (), strict=True):
            if tokens[row] != NO_TOKEN:
                logprobs = finite_logprobs(shared := torch.from_numpy(logits))
                tokens[row] = chained_pick(exclude(shared, self._never_sampled).numpy(), self._draws[row])
                own_logprobs[row] = float(logprobs[tokens[row]])
        samples = [None if token == NO_TOKEN else Sample(token) for token in tokens]
        for row, (own,), values, best in zip(self._logprob_rows, *(each.tolist() for each in rest), strict=False):
            top = top_logprobs(best, values)[: self._draws[row].params.logprobs]
            samples[row] = samples[row] and Sample(tokens[row], own_logprobs.get(row, own), top)
        return samples

    def _apply_chains(self, logits: Tensor) -> None:
        chains = {row: draw.chain for row, draw in enumerate(self._draws) if draw.chain and not draw.chain.needs_host}
        if not chains:
            return
        edits, flat = {row: chain.edits(self._draws[row].drafts) for row, chain in chains.items()}, logits.view(-1)
        if before := self._flatten({row: each.before for row, each in edits.items()}, logits.shape[1]):
            flat.index_add_(0, *before)
        if scaled := self._flatten({row: each.scaled for row, each in edits.items()}, logits.shape[1]):
            places, factors = scaled
            values = flat.index_select(0, places)
            flat.index_copy_(0, places, torch.where(values > 0, values / factors, values * factors))
        if after := self._flatten({row: each.after for row, each in edits.items()}, logits.shape[1]):
            flat.index_add_(0, *after)
        if masks := {row: chain.allowed for row, chain in chains.items() if chain.allowed is not None}:
            rows, allowed = self._upload([*masks]), upload(np.stack([*masks.values()]), self._device)
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(~allowed, -torch.inf))

    def _flatten(self, changes: dict[int, list[Changes]], vocab_size: int) -> tuple[Tensor, Tensor] | None:
        """The changes of all rows, as indices into the flattened logits and an amount for each."""
        if not (listed := [(row, *each) for row, own in changes.items() for each in own]):
            return None
        owners, all_tokens, all_amounts = zip(*listed, strict=True)
        tokens = np.concatenate(all_tokens)
        # A soft prompt's token ids are past the vocabulary, and have no logits.
        if not (real := tokens < vocab_size).any():
            return None
        rows = np.repeat(owners, [*map(len, all_tokens)])
        amounts = np.concatenate(all_amounts, dtype=np.float32)
        return upload((rows * vocab_size + tokens)[real], self._device), upload(amounts[real], self._device)

    def _upload(self, rows: list[int]) -> Tensor:
        return upload(np.array(rows, np.int64), self._device)


def _settings(draw: Draw) -> tuple[float, ...]:
    params = draw.params
    if params.temperature < GREEDY_BELOW:
        return (0, 0, 1, 0, 0)
    return (params.temperature, max(params.top_k, 0), params.top_p, params.min_p, min(draw.uniform(), _ALMOST_ONE))
