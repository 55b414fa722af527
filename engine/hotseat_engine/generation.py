"""One request inside the engine: its sequence, its samplers and what it has put out."""

import secrets
import time
from dataclasses import replace

from hotseat_engine.errors import RequestError
from hotseat_engine.lookup import Lookup
from hotseat_engine.output import Output
from hotseat_engine.prepared import Prepared
from hotseat_engine.request import Delta, FinishReason, Request, Sample
from hotseat_engine.sampling.batch import Draw
from hotseat_engine.sampling.chain import Chain, needs_chain
from hotseat_engine.sampling.matcher import Matcher, Matchers
from hotseat_engine.sampling.phrases import Phrases
from hotseat_engine.scheduler import Scheduler, Sequence
from hotseat_engine.tokenizer import Tokenizer

# Banned strings may leave the model nothing to say. A request gets this many rewinds, and some more for each token.
_REWINDS = 256
_REWINDS_PER_TOKEN = 16


class Generation:
    def __init__(self, request: Request, prepared: Prepared, tokenizer: Tokenizer, matchers: Matchers) -> None:
        params, prompt = request.params, request.prompt
        self.params = params
        self.finished = False
        self.sequence = Sequence(request.id, list(prompt), priority=params.priority, salt=params.cache_salt)
        self.matcher = None if params.grammar is None else Matcher(matchers, params.grammar)
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self._tokenizer = tokenizer
        self._prompt_length = len(prompt)
        self._output = Output(prepared, tokenizer, prompt, params)
        self._chain = None
        if needs_chain(params):
            self._chain = Chain(params, self.sequence.tokens, self._output.end_tokens, tokenizer.token_bytes)
        self._phrases = Phrases(params.banned_strings) if params.banned_strings else None
        # A grammar's next tokens are not known in time, and a rewind would take back what was guessed from.
        self.lookup = Lookup() if self.matcher is None and self._phrases is None else None
        self._held: list[Sample] = []
        self._rewinds = 0
        self._prompt_samples = None
        if params.prompt_logprobs is not None:
            self._prompt_samples = [Sample(prompt[0])]
            self.sequence.to_score = range(len(prompt) - 1)
        self._arrived = time.monotonic()
        self._queue_seconds: float | None = None

    def note_step(self, began: float) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = began - self._arrived

    def add_scores(self, samples: list[Sample]) -> None:
        assert self._prompt_samples is not None
        self._prompt_samples += samples
        self.sequence.to_score = self.sequence.to_score[len(samples) :]

    def guess(self, most: int) -> None:
        sequence = self.sequence
        room = self._output.max_tokens - (len(sequence.tokens) - self._prompt_length) - 1
        if self.lookup is not None and sequence.num_computed >= self._prompt_length and room > 0:
            sequence.guess = self.lookup.guess(sequence.tokens, min(most, room))

    def draw(self) -> Draw:
        if self._chain is not None and self.matcher is not None:
            self._chain.allowed = self.matcher.allowed.result()
        # After a rewind, the same number would favour the neighbours of the token that it picked before.
        return Draw(self.params, self._seed + (self._rewinds << 64), len(self.sequence.tokens), self._chain)

    def accept(self, picked: Sample, scheduler: Scheduler) -> list[Delta]:
        """The deltas that the token lets out. There is one, unless a banned string may be starting."""
        if self._output.max_tokens == 0:
            return [self._delta(None, "", "length")]
        self.sequence.tokens.append(picked.token)
        self._held.append(picked)
        safe = len(self._held)
        if self._phrases is not None:
            pieces = [self._visible_bytes(sample.token) for sample in self._held]
            if (start := self._phrases.find(pieces)) is not None:
                return self._rewind(start, scheduler)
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

    def fail(self, error: RequestError | None = None) -> Delta:
        """With no error, it is the model that failed."""
        self.finished = True
        return Delta.failure(self.sequence.id, error)

    def _visible_bytes(self, token: int) -> bytes:
        return b"" if token in self._tokenizer.special_ids else self._tokenizer.token_bytes(token)

    def _rewind(self, start: int, scheduler: Scheduler) -> list[Delta]:
        """Takes back the held tokens from `start` on, and submits the rest again. The prefix cache has most of it."""
        assert self._chain is not None
        tokens, count = self.sequence.tokens, len(self._held) - start
        self._rewinds += 1
        if self._rewinds > _REWINDS + _REWINDS_PER_TOKEN * (len(tokens) - self._prompt_length):
            return [self.fail(RequestError("The banned strings leave the model no way to go on.", "banned_strings"))]
        self._chain.reject(len(tokens) - count, self._held[start].token)
        scheduler.remove(self.sequence)
        del self._held[start:], tokens[-count:]
        self.sequence = replace(self.sequence, hashes=[])
        scheduler.add(self.sequence)
        if self.matcher is not None:
            # It has not seen the newest token.
            self.matcher.take_back(count - 1)
        return []

    def _delta(self, sample: Sample | None, text: str, reason: FinishReason | None) -> Delta:
        self.finished = reason is not None
        prompt_samples, self._prompt_samples = self._prompt_samples, None
        sequence, waited = self.sequence, self._queue_seconds or 0.0
        return Delta(
            sequence.id,
            sample,
            text,
            reason,
            sequence.num_cached or 0,
            self._output.stop_reason,
            prompt_samples,
            waited,
        )
