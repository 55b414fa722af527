"""A loaded model that advances all its requests by one step at a time. It does no I/O.

On a GPU it runs ahead: a step is launched on tokens that only the device knows, and the host reads those of the step
before while it runs. A request that turns out to have ended has then cost one row too many.
"""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.adapters.loaded import SOFT_PROMPT
from hotseat_engine.adapters.numbers import Adapter, AdapterNumbers
from hotseat_engine.api.errors import ModelError, RequestError, one_line, size_text
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Request, Sample, Stats
from hotseat_engine.decoding.generation import Generation
from hotseat_engine.decoding.sampling.batch import Draw, sample, score
from hotseat_engine.decoding.sampling.device import DevicePicks
from hotseat_engine.decoding.sampling.matcher import Matchers
from hotseat_engine.execution.executor import OnLoss, Team
from hotseat_engine.execution.layout import lay_out
from hotseat_engine.scheduling.scheduler import Chunk, Scheduler
from hotseat_engine.spec.prepared import OnProgress, Prepared, no_progress
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_kernels import BLOCK_SIZE

logger = logging.getLogger(__name__)

# A step waits this long for the tokens that a grammar allows. A request whose grammar takes longer sits it out.
_MASK_SECONDS = 0.005
_IDLE_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class _Flight:
    """Tokens that are being sampled."""

    generations: list[Generation]
    result: Callable[[], list[Sample | None]]
    on_device: Tensor | None = None


class Engine:
    def __init__(
        self, prepared: Prepared, on_progress: OnProgress = no_progress, on_loss: OnLoss | None = None
    ) -> None:
        """Loads the model and warms it up, or raises ModelError."""
        self._team = Team(prepared, on_progress, on_loss)
        plan = self._team.plan
        self.prepared = replace(prepared, plan=plan)
        """With the cache and the context that there turned out to be room for."""
        self._far_start = prepared.plan.max_model_len
        self.tokenizer = Tokenizer(prepared.tokenizer, plan.max_model_len)
        self._matchers = Matchers(self.tokenizer, prepared.config.vocab_size, prepared.eos_tokens)
        self._scheduler = Scheduler(plan.num_blocks, plan.max_num_seqs, plan.max_num_batched_tokens)
        self._adapters = AdapterNumbers()
        self._generations: dict[int, Generation] = {}
        self._flight: _Flight | None = None
        try:
            self._warm_up()
        except BaseException:
            self.close()
            raise
        if plan.max_model_len < prepared.plan.max_model_len:
            logger.warning("The GPU's memory limits the context to %d tokens.", plan.max_model_len)
        logger.info(
            "Loaded on %s as %s, with the kernel back end %s. Context: %d tokens. KV cache: %d tokens in %s.",
            plan.device if plan.ranks == 1 else f"{plan.ranks} {plan.device} ranks",
            *(plan.weights, self._team.kernels.describe(), plan.max_model_len),
            *(plan.num_blocks * BLOCK_SIZE, size_text(plan.cache_bytes)),
        )

    @property
    def backend(self) -> str:
        return self._team.kernels.name

    @property
    def idle(self) -> bool:
        return not self._generations

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def add(self, request: Request) -> None:
        """Queues a request under an id that no unfinished one has, or raises RequestError."""
        prepared, adapter = self.prepared, self._adapters.find(request.params.adapter)
        prepared.check(request.prompt, request.params, adapter.soft_tokens)
        assert request.id not in self._generations
        generation = Generation(request, prepared, self.tokenizer, self._matchers, adapter)
        self._generations[request.id] = generation
        self._scheduler.add(generation.sequence)

    def abort(self, request_id: int) -> None:
        """Drops a request and frees its blocks. One that has already finished is no error."""
        if generation := self._generations.pop(request_id, None):
            generation.finished = True
            self._scheduler.remove(generation.sequence)
            if generation.matcher is not None:
                generation.matcher.allowed.cancel()
            if generation.params.adapter in self._adapters.retired:
                self._release_adapters()

    def load_adapter(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        """`key` is a hash of its content, and LoadedAdapters says what the tensors are. Raises ModelError."""
        if not self._adapters.revive(key):
            adapter = Adapter(self._adapters.free_number(), len(tensors.get(SOFT_PROMPT, ())))
            self._team.put_adapter(adapter.number, tensors)
            self._adapters.offer(key, adapter)

    def unload_adapter(self, key: str) -> None:
        """Requests that use it run to their end."""
        self._adapters.retire(key)
        self._release_adapters()

    def close(self) -> None:
        """Lets go of the model, and ends its other ranks."""
        self._team.close()

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        """A delta for each new token. There may be none while a long prompt is read or a grammar is compiled."""
        try:
            deltas = self._await_grammars() + self._advance()
        except BaseException:
            # Such as Ctrl-C in a notebook. Blocks were published that never got their keys.
            self._land()
            self._scheduler.restart()
            raise
        for delta in deltas:
            self._scheduler.counts.generated_tokens += delta.sample is not None
            if delta.finish_reason:
                self.abort(delta.request_id)
        return deltas

    def _advance(self) -> list[Delta]:
        began, chunks = time.monotonic(), self._schedule()
        if not chunks:
            return self._collect()
        step = lay_out(chunks, self.prepared.config.vocab_size, self._far_start)
        logits = self._team.run(step, self._flight.on_device if self._flight else None)
        # Only now, so that the device has work meanwhile. Penalties need these tokens before the next are sampled.
        deltas, ready = self._collect(), []
        for chunk in chunks:
            generation = self._generations[chunk.sequence_id]
            generation.note_step(began)
            if chunk.scored:
                deltas += self._score(generation, chunk.scored, logits[: len(chunk.scored)])
                logits = logits[len(chunk.scored) :]
            if chunk.is_last:
                ready.append(generation)
        self._sample(ready, logits[: len(ready)])
        needs_tokens = self._guess_length() or any(chunk.guess for chunk in chunks)
        if self.prepared.plan.runs_ahead and not needs_tokens and all(each.runs_ahead for each in ready):
            for row, generation in enumerate(ready):
                generation.sequence.pending = row
            return deltas
        deltas += self._collect()
        logits = logits[len(ready) :]
        for chunk in chunks:
            if chunk.guess:
                deltas += self._check_guess(self._generations[chunk.sequence_id], chunk.guess, logits)
                logits = logits[len(chunk.guess) :]
        return deltas

    def _schedule(self) -> list[Chunk]:
        rope = self.prepared.config.rope
        for generation in self._generations.values() if rope and rope.threshold else ():
            generation.pass_threshold(self._scheduler)
        if self._flight is None and (most := self._guess_length()):
            for sequence in self._scheduler.running:
                self._generations[sequence.id].guess(most)
        return self._scheduler.schedule()

    def _sample(self, generations: list[Generation], logits: Tensor) -> None:
        draws = [each.draw() for each in generations]
        if draws and self.prepared.plan.runs_ahead:
            picks = DevicePicks(self._team.kernels, logits, draws)
            self._flight = _Flight(generations, picks.result, picks.tokens)
        elif draws:
            self._flight = _Flight(generations, lambda: sample(logits, draws))

    def _land(self) -> _Flight | None:
        flight, self._flight = self._flight, None
        for generation in flight.generations if flight else ():
            generation.sequence.pending = None
        return flight

    def _collect(self) -> list[Delta]:
        deltas = []
        if flight := self._land():
            for generation, picked in zip(flight.generations, flight.result(), strict=True):
                if not generation.finished:
                    deltas += [generation.fail()] if picked is None else generation.accept(picked, self._scheduler)
        return deltas

    def _guess_length(self) -> int:
        """Shares out the rows that a step can take on at little cost, since it is waiting for memory anyway."""
        return max((self.prepared.plan.speculative_tokens + 1) // max(len(self._scheduler.running), 1) - 1, 0)

    def _check_guess(self, generation: Generation, guess: tuple[int, ...], logits: Tensor) -> list[Delta]:
        """For as long as the token just sampled is the one that was guessed, the next row of logits is the true one."""
        assert generation.lookup is not None
        deltas, right, sequence = [], 0, generation.sequence
        while right < len(guess) and not generation.finished and sequence.tokens[-1] == guess[right]:
            self._sample([generation], logits[right : right + 1])
            deltas += self._collect()
            right += 1
        self._scheduler.confirm(sequence)
        self._scheduler.counts.guessed_tokens += len(guess)
        self._scheduler.counts.right_guesses += right
        generation.lookup.learn(len(guess), right, len(sequence.tokens))
        return deltas

    def _score(self, generation: Generation, positions: range, logits: Tensor) -> list[Delta]:
        following = generation.sequence.tokens[positions.start + 1 : positions.stop + 1]
        if (samples := score(logits, following, generation.params.prompt_logprobs or 0)) is None:
            return [generation.fail()]
        generation.add_scores(samples)
        return []

    def _await_grammars(self) -> list[Delta]:
        """Pauses the requests whose next tokens are not known yet, and fails those whose grammar has."""
        bound = {each.matcher.allowed: each for each in self._generations.values() if each.matcher is not None}
        if not bound:
            return []
        futures.wait([allowed for allowed, each in bound.items() if not each.sequence.paused], _MASK_SECONDS)
        if not self._scheduler.num_scheduled:
            futures.wait([allowed for allowed in bound if not allowed.done()], _IDLE_SECONDS, futures.FIRST_COMPLETED)
        failures = []
        for allowed, generation in bound.items():
            generation.sequence.paused = not allowed.done()
            if not generation.sequence.paused and (error := allowed.exception()):
                problem = RequestError(f"The grammar cannot be followed: {one_line(error)}.", "grammar")
                failures.append(generation.fail(problem))
                self.abort(generation.sequence.id)
        return failures

    def _release_adapters(self) -> None:
        for number in self._adapters.release({each.params.adapter for each in self._generations.values()}):
            self._team.put_adapter(number, {})

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Runs a prompt and a decode step and samples, which also shows weights that are not numbers."""
        plan, vocab_size = self.prepared.plan, self.prepared.config.vocab_size
        length = min(2 * BLOCK_SIZE, plan.max_model_len)
        blocks = list(range(-(-length // BLOCK_SIZE)))
        tokens = [index % vocab_size for index in range(length)]
        for start, end in ((0, length - 1), (length - 1, length)):
            logits = self._team.run(lay_out([Chunk(0, start, tokens[start:end], blocks, True)], vocab_size, 0))
            if not logits.isfinite().all():
                raise ModelError(
                    "BadWeights",
                    f"The model's output is not a number. Its weights are corrupt, or overflow {plan.dtype}.",
                )
        if plan.runs_ahead:
            DevicePicks(self._team.kernels, logits, [Draw(SamplingParams(logprobs=1), 0, 0)]).result()
