"""A loaded model that advances all its requests by one step at a time. It has no threads and does no I/O."""

import logging
import secrets
from dataclasses import dataclass

import tokenizers
import torch

from hotseat_engine.errors import ModelError, one_line, size_text
from hotseat_engine.prepared import OnProgress, Prepared, no_progress
from hotseat_engine.request import Delta, FinishReason, Request, Sample, SamplingParams, Stats
from hotseat_engine.runner import Runner
from hotseat_engine.sampler import Draw, sample
from hotseat_engine.scheduler import Chunk, Scheduler, Sequence
from hotseat_engine.text import TextStream
from hotseat_kernels import BLOCK_SIZE

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Generation:
    sequence: Sequence
    params: SamplingParams
    seed: int
    max_length: int
    text: TextStream


class Engine:
    def __init__(self, prepared: Prepared, on_progress: OnProgress = no_progress) -> None:
        """Loads the model and warms it up, or raises ModelError."""
        plan = prepared.plan
        self._prepared = prepared
        self._tokenizer = tokenizers.Tokenizer.from_str(prepared.tokenizer.definition)
        self._scheduler = Scheduler(plan.num_blocks, plan.max_num_seqs, plan.max_num_batched_tokens)
        self._generations: dict[int, _Generation] = {}
        self._generated_tokens = 0
        try:
            self._runner = Runner(prepared, on_progress)
            self._warm_up()
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise ModelError("OutOfMemory", f"Memory ran out while loading: {one_line(error)}.") from None
        logger.info(
            "Loaded on %s as %s, with the kernel back end %s. Context: %d tokens. KV cache: %d tokens in %s.",
            *(plan.device, plan.dtype, self._runner.kernels.describe(), plan.max_model_len),
            *(plan.num_blocks * BLOCK_SIZE, size_text(plan.cache_bytes)),
        )

    @property
    def backend(self) -> str:
        return self._runner.kernels.name

    @property
    def idle(self) -> bool:
        return not self._generations

    def stats(self) -> Stats:
        return self._scheduler.stats(self._generated_tokens)

    def add(self, request: Request) -> None:
        """Queues a request under an id that no unfinished one has, or raises RequestError."""
        params = request.params
        self._prepared.check(request.prompt, params)
        assert request.id not in self._generations
        sequence = Sequence(request.id, list(request.prompt))
        self._generations[request.id] = _Generation(
            sequence,
            params,
            seed=secrets.randbits(64) if params.seed is None else params.seed,
            max_length=len(request.prompt) + params.max_tokens
            if params.max_tokens
            else self._prepared.plan.max_model_len,
            text=TextStream(self._tokenizer, request.prompt, params.stop),
        )
        self._scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        """Drops a request and frees its blocks. One that has already finished is no error."""
        if generation := self._generations.pop(request_id, None):
            self._scheduler.remove(generation.sequence)

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        """A delta for each request that got a token. There may be none while a long prompt is read."""
        chunks = self._scheduler.schedule()
        if not chunks:
            return []
        try:
            logits = self._runner.run(chunks)
        except BaseException:
            # Such as Ctrl-C in a notebook. Blocks were published that never got their keys.
            self._scheduler.restart()
            raise
        ready = [self._generations[chunk.sequence_id] for chunk in chunks if chunk.is_last]
        draws = [Draw(each.params, each.seed, len(each.sequence.tokens)) for each in ready]
        return [self._accept(*pair) for pair in zip(ready, sample(logits, draws), strict=True)]

    def _accept(self, generation: _Generation, picked: Sample | None) -> Delta:
        sequence = generation.sequence
        text = ""
        reason: FinishReason | None = "error"
        if picked is not None:
            self._generated_tokens += 1
            sequence.tokens.append(picked.token)
            ended = picked.token in self._prepared.eos_tokens and not generation.params.ignore_eos
            full = len(sequence.tokens) >= generation.max_length
            text = "" if ended else generation.text.add(picked.token)
            if ended or full:
                text += generation.text.finish()
            reason = "stop" if ended or generation.text.stopped else "length" if full else None
        if reason is not None:
            self.abort(sequence.id)
        return Delta(sequence.id, picked, text, reason, sequence.num_cached or 0)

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
