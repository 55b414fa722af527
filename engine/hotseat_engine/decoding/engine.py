"""A loaded model that advances all its requests by one step at a time: schedule, run, sample, update. It does no I/O.

On a GPU, scheduling is asynchronous. A step is launched on tokens that only the device knows, and the host reads those
of the step before while it runs. A request that turns out to have ended has then cost one row too many.
"""

import itertools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.adapters.registry import AdapterRegistry
from hotseat_engine.api.errors import ModelError, size_text
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Request, Sample, Stats
from hotseat_engine.decoding.generation import Generation, await_masks
from hotseat_engine.decoding.sampling.batch import Draw, sample
from hotseat_engine.decoding.sampling.device import DevicePicks
from hotseat_engine.decoding.sampling.matcher import Matchers
from hotseat_engine.decoding.speculation import Speculator, verify
from hotseat_engine.execution.executor import Executor, OnLoss
from hotseat_engine.execution.layout import lay_out
from hotseat_engine.scheduling.cache_manager import CacheManager
from hotseat_engine.scheduling.scheduler import Scheduler
from hotseat_engine.scheduling.sequence import NO_STATE, Chunk
from hotseat_engine.spec.plan import Plan
from hotseat_engine.spec.prepared import OnProgress, Prepared, no_progress
from hotseat_engine.spec.state import blocks_for
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_kernels import BLOCK_SIZE

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _InFlightStep:
    """A step whose samples the host has yet to read."""

    requests: list[tuple[Generation, list[int]]]
    """Each with its draft tokens. A request has one row of samples, and one more for each draft token."""
    result: Callable[[], list[Sample | None]]
    on_device: Tensor | None = None


class Engine:
    def __init__(
        self, prepared: Prepared, on_progress: OnProgress = no_progress, on_loss: OnLoss | None = None
    ) -> None:
        """Loads the model and warms it up, or raises ModelError."""
        self._executor = Executor(prepared, on_progress, on_loss)
        plan = self._executor.plan
        self.prepared = replace(prepared, plan=plan)
        """Its plan has the cache and the context that there turned out to be room for."""
        self._long_rope_start = prepared.plan.max_model_len
        self.tokenizer = Tokenizer(prepared.tokenizer, plan.max_model_len)
        self._matchers = Matchers(self.tokenizer, prepared.config.vocab_size, prepared.eos_tokens)
        self._cache = CacheManager(plan.cache)
        self._scheduler = Scheduler(self._cache, plan.max_num_seqs, plan.max_num_batched_tokens)
        self._speculator = Speculator(plan.speculative_tokens)
        self._adapters = AdapterRegistry(self._executor.put_adapter)
        self._generations: dict[int, Generation] = {}
        self._in_flight: _InFlightStep | None = None
        try:
            self._warm_up()
        except BaseException:
            self.close()
            raise
        if plan.max_model_len < prepared.plan.max_model_len:
            logger.warning("The GPU's memory limits the context to %d tokens.", plan.max_model_len)
        logger.info(
            "Loaded on %s as %s, with the kernel back end %s. Context: %d tokens. KV cache: %s in %s.",
            plan.device if plan.ranks == 1 else f"{plan.ranks} {plan.device} ranks",
            plan.weights,
            self._executor.kernels.describe(),
            plan.max_model_len,
            _describe_cache(plan),
            size_text(plan.cache_bytes),
        )

    @property
    def backend(self) -> str:
        return self._executor.kernels.name

    @property
    def idle(self) -> bool:
        return not self._generations

    def stats(self) -> Stats:
        drafted, accepted = self._speculator.num_drafted, self._speculator.num_accepted
        return replace(self._scheduler.stats(), draft_tokens=drafted, accepted_tokens=accepted)

    def add(self, request: Request) -> None:
        """Queues a request under an id that no unfinished one has, or raises RequestError."""
        prepared, adapter = self.prepared, self._adapters.find(request.params.adapter)
        prepared.check(request.prompt, request.params, adapter.soft_tokens)
        assert request.id not in self._generations
        generation = Generation(request, prepared, self.tokenizer, self._matchers, adapter)
        self._generations[request.id] = generation
        self._scheduler.add(generation.sequence)
        if generation.allows_drafts:
            self._speculator.add(generation.sequence)

    def abort(self, request_id: int) -> None:
        """Drops a request and frees its blocks. One that has already finished is no error."""
        if generation := self._generations.pop(request_id, None):
            generation.finished = True
            self._scheduler.remove(generation.sequence)
            self._speculator.remove(generation.sequence)
            if generation.matcher is not None:
                generation.matcher.allowed.cancel()
            if generation.params.adapter in self._adapters.retired:
                self._release_adapters()

    def load_adapter(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        """`key` is a hash of the adapter's content, and LoadedAdapters says what the tensors are. Raises ModelError."""
        self._adapters.load(key, tensors)

    def unload_adapter(self, key: str) -> None:
        """Requests that use the adapter run to their end."""
        self._adapters.retire(key)
        self._release_adapters()

    def park(self, keeps_cache: bool = True) -> int:
        """Frees the device's memory of an idle engine, and keeps its weights, adapters and prefix cache on the host.

        Until `wake`, only `stats` and `close` may be called. Both return the size of the host's copy, or raise
        ModelError, after which the engine can only be closed.
        """
        assert self.idle
        # With async scheduling, the last request may have left a step behind.
        self._take_in_flight()
        if not keeps_cache:
            self._cache.clear()
        return self._executor.park(self._cache.cached())

    def wake(self) -> int:
        return self._executor.wake()

    def settle(self) -> bool:
        """For idle time after `wake`. Does a small part of what restores full speed, and says whether more is left."""
        return self._executor.settle()

    def close(self) -> None:
        """Lets go of the model, and ends its other ranks."""
        self._executor.close()

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        """A delta for each new token. There may be none while a long prompt is read or a grammar is compiled."""
        try:
            deltas = self._finish(await_masks(self._generations.values(), is_idle=not self._scheduler.num_scheduled))
            return deltas + self._finish(self._step())
        except BaseException:
            # After an interruption such as Ctrl-C, the prefix cache has blocks that never got their keys.
            self._take_in_flight()
            self._scheduler.restart()
            raise

    def _step(self) -> list[Delta]:
        if not (chunks := self._schedule()):
            return self._update()
        logits = self._run(chunks)
        # An asynchronous step is read only now, while the device has work. Penalties need its tokens for sampling.
        deltas = self._update()
        deltas += self._sample(chunks, logits)
        return deltas if self._leave_in_flight() else deltas + self._update()

    def _schedule(self) -> list[Chunk]:
        # A proposer needs the latest tokens, which the host lacks while a step is in flight.
        drafts = {} if self._in_flight else self._speculator.propose(self._scheduler.running)
        began, chunks = time.monotonic(), self._scheduler.schedule(drafts)
        for chunk in chunks:
            self._generations[chunk.sequence_id].note_step(began)
        return chunks

    def _run(self, chunks: list[Chunk]) -> Tensor:
        step = lay_out(chunks, self.prepared.config.vocab_size, self._long_rope_start)
        return self._executor.run(step, self._in_flight.on_device if self._in_flight else None)

    def _sample(self, chunks: list[Chunk], logits: Tensor) -> list[Delta]:
        """Scores the prompts that ask for it, and starts to sample all other rows in one batch. Returns failures."""
        failures, requests, draws = [], [], []
        for chunk in chunks:
            generation = self._generations[chunk.sequence_id]
            if chunk.scored:
                failures += generation.score(chunk.scored, logits[: len(chunk.scored)])
                logits = logits[len(chunk.scored) :]
            if chunk.num_sampled:
                requests.append((generation, drafts := chunk.drafts))
                draws += generation.draws(drafts)
        if draws and self.prepared.plan.async_scheduling:
            picks = DevicePicks(self._executor.kernels, logits, draws, self.prepared.never_sampled)
            self._in_flight = _InFlightStep(requests, picks.result, picks.tokens)
        elif draws:
            self._in_flight = _InFlightStep(requests, lambda: sample(logits, draws, self.prepared.never_sampled))
        return failures

    def _update(self) -> list[Delta]:
        """Reads the samples of the step in flight, if there is one, and gives each request its own."""
        if (step := self._take_in_flight()) is None:
            return []
        deltas, samples = [], iter(step.result())
        for generation, drafts in step.requests:
            own = verify(drafts, list(itertools.islice(samples, 1 + len(drafts))))
            if generation.finished:
                continue
            sequence, length = generation.sequence, len(generation.sequence.tokens)
            deltas += generation.extend(own)
            if drafts:
                self._scheduler.confirm(sequence)
                self._speculator.observe(sequence, len(drafts), max(len(sequence.tokens) - length - 1, 0))
            if not generation.finished and generation.take_stale_cache():
                self._scheduler.recompute(sequence)
        return deltas

    def _leave_in_flight(self) -> bool:
        """Whether the next step can start before the host has read this one. If so, marks its tokens as pending."""
        step = self._in_flight
        if step is None or step.on_device is None or self._speculator.drafts_per_sequence(len(self._scheduler.running)):
            return False
        if any(drafts or not generation.allows_async for generation, drafts in step.requests):
            return False
        for row, (generation, _) in enumerate(step.requests):
            generation.sequence.pending = row
        return True

    def _take_in_flight(self) -> _InFlightStep | None:
        step, self._in_flight = self._in_flight, None
        for generation, _ in step.requests if step else ():
            generation.sequence.pending = None
        return step

    def _finish(self, deltas: list[Delta]) -> list[Delta]:
        """Counts the deltas' tokens, and drops the requests that they end."""
        for delta in deltas:
            self._scheduler.counts.generated_tokens += delta.sample is not None
            if delta.finish_reason:
                self.abort(delta.request_id)
        return deltas

    def _release_adapters(self) -> None:
        self._adapters.release({each.params.adapter for each in self._generations.values()})

    @torch.inference_mode()
    def _warm_up(self) -> None:
        """Runs a prompt and a decode step and samples, which also shows weights that are not numbers."""
        plan, vocab_size = self.prepared.plan, self.prepared.config.vocab_size
        length = min(2 * BLOCK_SIZE, plan.max_model_len)
        blocks = [list(range(blocks_for(length)))] * len(plan.cache.groups)
        tokens = [index % vocab_size for index in range(length)]
        for start, end in ((0, length - 1), (length - 1, length)):
            chunk = Chunk(sequence_id=0, start=start, tokens=tokens[start:end], blocks=blocks, num_sampled=1)
            if plan.cache.recurrent:
                chunk.state_source, chunk.state_targets = 0 if start else NO_STATE, {end - start - 1: 0}
            logits = self._run([chunk])
            if not logits.isfinite().all():
                problem = f"The model's output is not a number. Its weights are corrupt, or overflow {plan.dtype}."
                raise ModelError("BadWeights", problem)
        if plan.async_scheduling:
            DevicePicks(self._executor.kernels, logits, [Draw(SamplingParams(logprobs=1), 0, 0)]).result()


def _describe_cache(plan: Plan) -> str:
    parts = [f"{plan.num_blocks * BLOCK_SIZE} tokens"] if plan.cache.groups else []
    if plan.cache.recurrent:
        running = min(plan.max_num_seqs, plan.cache.max_sequences)
        parts.append(f"{plan.cache.num_slots} recurrent states (sequences at once: {running})")
    return " and ".join(parts)
