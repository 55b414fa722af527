"""A loaded model that advances all its requests by one step at a time. It does no I/O."""

import logging
import time
from concurrent import futures

import torch
from torch import Tensor

from hotseat_engine.errors import ModelError, RequestError, one_line, size_text
from hotseat_engine.generation import Generation
from hotseat_engine.prepared import OnProgress, Prepared, no_progress
from hotseat_engine.request import Delta, Request, Stats
from hotseat_engine.runner import Runner
from hotseat_engine.sampling.batch import sample, score
from hotseat_engine.sampling.matcher import Matchers
from hotseat_engine.scheduler import Chunk, Scheduler
from hotseat_engine.tokenizer import Tokenizer
from hotseat_kernels import BLOCK_SIZE

logger = logging.getLogger(__name__)

# A step waits this long for the tokens that a grammar allows. A request whose grammar takes longer sits it out.
_MASK_SECONDS = 0.005
_IDLE_SECONDS = 0.02


class Engine:
    def __init__(self, prepared: Prepared, on_progress: OnProgress = no_progress) -> None:
        """Loads the model and warms it up, or raises ModelError."""
        plan = prepared.plan
        self._prepared = prepared
        self.tokenizer = Tokenizer(prepared.tokenizer, plan.max_model_len)
        self._matchers = Matchers(self.tokenizer, prepared.config.vocab_size, prepared.eos_tokens)
        self._scheduler = Scheduler(plan.num_blocks, plan.max_num_seqs, plan.max_num_batched_tokens)
        self._generations: dict[int, Generation] = {}
        try:
            self._runner = Runner(prepared, on_progress)
            self._warm_up()
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise ModelError("OutOfMemory", f"Memory ran out while loading: {one_line(error)}.") from None
        logger.info(
            "Loaded on %s as %s, with the kernel back end %s. Context: %d tokens. KV cache: %d tokens in %s.",
            *(plan.device, "int8" if plan.int8 else plan.dtype, self._runner.kernels.describe(), plan.max_model_len),
            *(plan.num_blocks * BLOCK_SIZE, size_text(plan.cache_bytes)),
        )

    @property
    def backend(self) -> str:
        return self._runner.kernels.name

    @property
    def idle(self) -> bool:
        return not self._generations

    def stats(self) -> Stats:
        return self._scheduler.stats()

    def add(self, request: Request) -> None:
        """Queues a request under an id that no unfinished one has, or raises RequestError."""
        self._prepared.check(request.prompt, request.params)
        assert request.id not in self._generations
        generation = self._generations[request.id] = Generation(request, self._prepared, self.tokenizer, self._matchers)
        self._scheduler.add(generation.sequence)

    def abort(self, request_id: int) -> None:
        """Drops a request and frees its blocks. One that has already finished is no error."""
        if generation := self._generations.pop(request_id, None):
            self._scheduler.remove(generation.sequence)
            if generation.matcher is not None:
                generation.matcher.allowed.cancel()

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        """A delta for each new token. There may be none while a long prompt is read or a grammar is compiled."""
        deltas = self._await_grammars()
        self._guess()
        began, chunks = time.monotonic(), self._scheduler.schedule()
        if not chunks:
            return deltas
        try:
            logits = self._runner.run(chunks)
        except BaseException:
            # Such as Ctrl-C in a notebook. Blocks were published that never got their keys.
            self._scheduler.restart()
            raise
        ready = []
        for chunk in chunks:
            generation = self._generations[chunk.sequence_id]
            generation.note_step(began)
            if chunk.scored:
                deltas += self._score(generation, chunk.scored, logits[: len(chunk.scored)])
                logits = logits[len(chunk.scored) :]
            if chunk.is_last:
                ready.append(generation)
        deltas += self._sample(ready, logits[: len(ready)])
        logits = logits[len(ready) :]
        for chunk in chunks:
            if chunk.guess:
                deltas += self._check_guess(self._generations[chunk.sequence_id], chunk.guess, logits)
                logits = logits[len(chunk.guess) :]
        for delta in deltas:
            self._scheduler.counts.generated_tokens += delta.sample is not None
            if delta.finish_reason:
                self.abort(delta.request_id)
        return deltas

    def _sample(self, generations: list[Generation], logits: Tensor) -> list[Delta]:
        deltas = []
        for generation, picked in zip(generations, sample(logits, [each.draw() for each in generations]), strict=True):
            if not generation.finished:
                deltas += [generation.fail()] if picked is None else generation.accept(picked, self._scheduler)
        return deltas

    def _guess(self) -> None:
        """Shares out the rows that a step can take on at little cost, since it is waiting for memory anyway."""
        running = self._scheduler.running
        if running and (most := (self._prepared.plan.speculative_tokens + 1) // len(running) - 1) > 0:
            for sequence in running:
                self._generations[sequence.id].guess(most)

    def _check_guess(self, generation: Generation, guess: tuple[int, ...], logits: Tensor) -> list[Delta]:
        """For as long as the token just sampled is the one that was guessed, the next row of logits is the true one."""
        assert generation.lookup is not None
        deltas, right, sequence = [], 0, generation.sequence
        while right < len(guess) and not generation.finished and sequence.tokens[-1] == guess[right]:
            deltas += self._sample([generation], logits[right : right + 1])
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

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Runs a prompt and a decode step, which compiles GPU kernels and shows weights that are not numbers."""
        plan = self._prepared.plan
        # Triton has one attention kernel for up to a block of queries, and another for more.
        length = min(2 * BLOCK_SIZE, plan.max_model_len)
        blocks = list(range(-(-length // BLOCK_SIZE)))
        tokens = [index % self._prepared.config.vocab_size for index in range(length)]
        for start, end in ((0, length - 1), (length - 1, length)):
            if not self._runner.run([Chunk(0, start, tokens[start:end], blocks, True)]).isfinite().all():
                raise ModelError(
                    "BadWeights",
                    f"The model's output is not a number. Its weights are corrupt, or overflow {plan.dtype}.",
                )
