"""One request inside the engine: its sequence, its samplers and what it has put out."""

import json
import secrets
import time
from collections.abc import Iterable
from concurrent import futures

from torch import Tensor

from hotseat_engine.adapters.registry import Adapter
from hotseat_engine.api.errors import RequestError, one_line
from hotseat_engine.api.request import Delta, FinishReason, Request, Sample
from hotseat_engine.decoding.output import OutputProcessor
from hotseat_engine.decoding.sampling.batch import Draw, score
from hotseat_engine.decoding.sampling.chain import Chain, needs_chain
from hotseat_engine.decoding.sampling.matcher import Matcher, Matchers
from hotseat_engine.decoding.sampling.phrases import Phrases
from hotseat_engine.scheduling.sequence import Sequence
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.tokenization.tokenizer import Tokenizer

# Banned strings may leave the model nothing to say. A request gets this many rewinds, and some more for each token.
_REWINDS = 256
_REWINDS_PER_TOKEN = 16
# A step waits this long for the masks of grammars. A request whose mask takes longer sits the step out.
_MASK_SECONDS = 0.005
_IDLE_SECONDS = 0.02
# A request fails when it has waited this long for one mask.
_MAX_MASK_SECONDS = 120


class Generation:
    def __init__(
        self, request: Request, prepared: Prepared, tokenizer: Tokenizer, matchers: Matchers, adapter: Adapter
    ) -> None:
        params, config = request.params, prepared.config
        # A soft prompt's tokens are numbered on from the vocabulary's.
        prompt = [*range(config.vocab_size, config.vocab_size + adapter.soft_tokens), *request.prompt]
        self.params = params
        self.finished = False
        self.sequence = Sequence(request.id, prompt, params.priority, request.client, adapter=adapter.number)
        self.matcher = None if params.grammar is None else Matcher(matchers, params.grammar)
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self._tokenizer = tokenizer
        self._prompt_length, self._soft_tokens = len(prompt), adapter.soft_tokens
        self._output = OutputProcessor(prepared, tokenizer, request.prompt, params, adapter.soft_tokens)
        self._threshold = config.long_rope_threshold
        self._fit_to_length()
        self._chain = None
        if needs_chain(params):
            self._chain = Chain(params, self.sequence.tokens, self._output.end_tokens, tokenizer.token_bytes)
        self._phrases = Phrases(params.banned_strings) if params.banned_strings else None
        # A grammar's mask for a draft token is not known in time, and a rewind would undo what a proposer has read.
        self.allows_drafts = self.matcher is None and self._phrases is None
        self.allows_async = self.matcher is None and (self._chain is None or not self._chain.needs_host)
        """Its next step can start before the host knows its last token."""
        self._was_rewound = False
        # Tokens that are held back because a banned string may be starting.
        self._held: list[Sample] = []
        self._rewinds = 0
        self._prompt_samples = None
        if params.prompt_logprobs is not None:
            self._prompt_samples = [Sample(request.prompt[0])]
            self.sequence.to_score = range(adapter.soft_tokens, len(prompt) - 1)
        self._arrived = time.monotonic()
        self._queue_seconds: float | None = None

    def note_step(self, began: float) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = began - self._arrived

    def score(self, positions: range, logits: Tensor) -> list[Delta]:
        """Records the logprobs of the prompt's tokens after these positions. Returns a failure or nothing."""
        assert self._prompt_samples is not None
        following = self.sequence.tokens[positions.start + 1 : positions.stop + 1]
        if (samples := score(logits, following, self.params.prompt_logprobs or 0)) is None:
            return [self.fail()]
        self._prompt_samples += samples
        self.sequence.to_score = self.sequence.to_score[len(samples) :]
        return []

    def draws(self, drafts: list[int]) -> list[Draw]:
        """What to sample the next token with, and then the token after each draft token."""
        if self._chain is not None and self.matcher is not None:
            self._chain.allowed = self.matcher.allowed.result()
        # After a rewind, the same random number would favour the neighbours of the token that it picked before.
        seed, length = self._seed + (self._rewinds << 64), len(self.sequence.tokens)
        return [Draw(self.params, seed, length + at, self._chain, drafts[:at]) for at in range(len(drafts) + 1)]

    def extend(self, samples: list[Sample | None]) -> list[Delta]:
        """Appends sampled tokens until one ends the request. None stands for a row that could not be sampled."""
        deltas = []
        for sample in samples:
            deltas += [self.fail()] if sample is None else self._append(sample)
            if self.finished:
                break
        return deltas

    def take_stale_cache(self) -> bool:
        """Whether the latest tokens made the sequence's keys wrong, so that the caller must now recompute it.

        That happens when a banned string is taken back, and when the sequence outgrows long RoPE's threshold.
        """
        sequence, threshold = self.sequence, self._threshold
        if self._was_rewound or (threshold and not sequence.long_rope and len(sequence.tokens) > threshold):
            self._was_rewound = False
            self._fit_to_length()
            return True
        return False

    def fail(self, error: RequestError | None = None) -> Delta:
        """Ends the request. With no `error`, the fault is the model's."""
        self.finished = True
        return Delta.failure(self.sequence.id, error)

    def _append(self, picked: Sample) -> list[Delta]:
        """The deltas that the token lets out. There is one, unless a banned string may be starting."""
        if self._output.max_tokens == 0:
            return [self._delta(None, "", "length")]
        self.sequence.tokens.append(picked.token)
        self._held.append(picked)
        safe = len(self._held)
        if self._phrases is not None:
            pieces = [self._visible_bytes(sample.token) for sample in self._held]
            if (start := self._phrases.find(pieces)) is not None:
                return self._rewind(start)
            is_last = len(self.sequence.tokens) - self._prompt_length >= self._output.max_tokens
            if not is_last and picked.token not in self._output.end_tokens:
                safe = self._phrases.count_safe(pieces)
        deltas = []
        for sample in self._held[:safe]:
            deltas.append(self._delta(sample, self._output.add(sample.token), self._output.finish_reason))
            if self.finished:
                return deltas
        del self._held[:safe]
        if self.matcher is not None:
            self.matcher.accept(picked.token)
        return deltas

    def _visible_bytes(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.special_ids else self._tokenizer.token_bytes(token)

    def _rewind(self, start: int) -> list[Delta]:
        """Takes back the held tokens from `start` on, and bans the first of them at its position."""
        assert self._chain is not None
        tokens, count = self.sequence.tokens, len(self._held) - start
        self._rewinds += 1
        if self._rewinds > _REWINDS + _REWINDS_PER_TOKEN * (len(tokens) - self._prompt_length):
            return [self.fail(RequestError("The banned strings leave the model no way to go on.", "banned_strings"))]
        self._chain.reject(len(tokens) - count, self._held[start].token)
        del self._held[start:], tokens[-count:]
        self._was_rewound = True
        if self.matcher is not None:
            # The matcher has not seen the newest token.
            self.matcher.take_back(count - 1)
        return []

    def _fit_to_length(self) -> None:
        """Sets what depends on the side of long RoPE's threshold that the sequence is on."""
        sequence, threshold = self.sequence, self._threshold
        sequence.long_rope = bool(threshold and len(sequence.tokens) > threshold)
        sequence.limit = self._prompt_length + self._output.max_tokens
        if threshold and not sequence.long_rope:
            sequence.limit = min(sequence.limit, threshold + 1)
        sequence.salt = json.dumps([self.params.cache_salt, self.params.adapter, sequence.long_rope])

    def _delta(self, sample: Sample | None, text: str, reason: FinishReason | None) -> Delta:
        self.finished = reason is not None
        prompt_samples, self._prompt_samples = self._prompt_samples, None
        return Delta(
            request_id=self.sequence.id,
            sample=sample,
            text=text,
            finish_reason=reason,
            cached_tokens=max((self.sequence.num_cached or 0) - self._soft_tokens, 0),
            stop_reason=self._output.stop_reason,
            prompt_samples=prompt_samples,
            queue_seconds=self._queue_seconds or 0.0,
        )


def await_masks(generations: Iterable[Generation], is_idle: bool) -> list[Delta]:
    """Pauses the requests whose masks are not ready, and returns a failure for each whose grammar has failed.

    Matchers work out the masks on other threads, so that a slow grammar does not hold up a step. An engine that
    `is_idle` had nothing else to compute, so it waits longer and does not spin.
    """
    masks = {each.matcher.allowed: each for each in generations if each.matcher is not None}
    if not masks:
        return []
    futures.wait([mask for mask, each in masks.items() if not each.sequence.paused], _MASK_SECONDS)
    if is_idle:
        futures.wait([mask for mask in masks if not mask.done()], _IDLE_SECONDS, futures.FIRST_COMPLETED)
    failures = []
    for mask, generation in masks.items():
        generation.sequence.paused = not mask.done()
        if generation.sequence.paused:
            if generation.matcher is not None and generation.matcher.waiting.tick() > _MAX_MASK_SECONDS:
                problem = RequestError(f"The grammar gave no next token within {_MAX_MASK_SECONDS} s.", "grammar")
                failures.append(generation.fail(problem))
        elif error := mask.exception():
            problem = RequestError(f"The grammar cannot be followed: {one_line(error)}.", "grammar")
            failures.append(generation.fail(problem))
    return failures
