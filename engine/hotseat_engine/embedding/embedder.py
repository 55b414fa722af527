"""A loaded embedding model or reranker. Each step reads as many whole texts as fit, end to end with no padding."""

import logging
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.api.errors import ModelError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Request, Stats
from hotseat_engine.execution.executor import Executor, OnLoss
from hotseat_engine.execution.layout import Step, lay_out
from hotseat_engine.loading.weight_loader import WeightLoader
from hotseat_engine.loading.weights import CheckpointWeights
from hotseat_engine.models.pooled_head import PooledHead
from hotseat_engine.scheduling.sequence import NO_STATE, Chunk, Sequence
from hotseat_engine.scheduling.waiting import Load, WaitingQueue
from hotseat_engine.spec.prepared import OnProgress, Prepared, no_progress
from hotseat_engine.spec.sharding import Shard
from hotseat_engine.spec.stamps import unchanged
from hotseat_engine.spec.state import blocks_for
from hotseat_engine.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class _Text(NamedTuple):
    sequence: Sequence
    arrived: float
    start: int
    """`SamplingParams.text_start`."""


class Embedder:
    """Has the methods of an Engine. Each request gets one delta, which holds its vector or its logit."""

    def __init__(
        self, prepared: Prepared, on_progress: OnProgress = no_progress, on_loss: OnLoss | None = None
    ) -> None:
        """Loads the model and warms it up, or raises ModelError."""
        assert prepared.config.pooling is not None
        self._pooling = prepared.config.pooling
        self._executor = Executor(prepared, on_progress, on_loss)
        self._head = self._load_head(prepared) if self._pooling.dense or self._pooling.answer_tokens else None
        self.prepared = replace(prepared, plan=self._executor.plan)
        plan = self.prepared.plan
        self.tokenizer = Tokenizer(prepared.tokenizer, plan.max_model_len)
        self._waiting = WaitingQueue()
        # The waiting texts, by request id.
        self._texts: dict[int, _Text] = {}
        self._counts = Stats()
        # A first text warms the model up, and is not counted.
        self.add(Request(0, [0, 0], SamplingParams()))
        if self.step()[0].embedding is None:
            problem = f"The model's output is not a number. Its weights are corrupt, or overflow {plan.dtype}."
            raise ModelError("BadWeights", problem)
        self._counts = Stats()
        job = f"embeds up to {plan.max_model_len} tokens in {prepared.config.vector_size} dimensions"
        logger.info(
            "Loaded on %s as %s, with the kernel back end %s. It %s.",
            plan.device,
            plan.weights,
            self._executor.kernels.describe(),
            f"reranks pairs of up to {plan.max_model_len} tokens" if self._pooling.reranks else job,
        )

    @property
    def backend(self) -> str:
        return self._executor.kernels.name

    @property
    def idle(self) -> bool:
        return not self._waiting

    def stats(self) -> Stats:
        return replace(self._counts, waiting=len(self._waiting))

    def add(self, request: Request) -> None:
        """Queues a request, or raises RequestError."""
        self.prepared.check(request.prompt, request.params)
        self._waiting.add(text := Sequence(request.id, request.prompt, request.params.priority, request.client))
        self._texts[request.id] = _Text(text, time.monotonic(), request.params.text_start)

    def abort(self, request_id: int) -> None:
        if request_id in self._texts:
            self._waiting.remove(self._texts.pop(request_id).sequence)

    def park(self) -> int:
        return self._executor.park(head=self._head)

    def wake(self) -> int:
        return self._executor.wake()

    def settle(self) -> bool:
        return self._executor.settle()

    def close(self) -> None:
        self._executor.close()

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        began, (chunks, texts) = time.monotonic(), self._next_texts()
        if not chunks:
            return []
        states = self._executor.run(self._lay_out(chunks, texts))
        vectors = self._pool(states.float(), [len(chunk.scored) for chunk in chunks]).cpu()
        self._counts.step_tokens = sum(len(chunk.tokens) for chunk in chunks)
        self._counts.prompt_tokens += self._counts.step_tokens
        deltas = []
        finite = vectors.isfinite().all(1).tolist()
        for chunk, text, vector, is_finite in zip(chunks, texts, vectors.numpy(), finite, strict=True):
            waited = began - text.arrived
            done = Delta(chunk.sequence_id, None, "", "stop", 0, queue_seconds=waited, embedding=vector.tobytes())
            deltas.append(done if is_finite else Delta.failure(chunk.sequence_id, None))
        return deltas

    def _load_head(self, prepared: Prepared) -> PooledHead:
        config, kernels = prepared.config, self._executor.kernels
        with unchanged(prepared.file_stamps):
            stored = CheckpointWeights(Path(prepared.folder), config)
            with closing(WeightLoader(stored, kernels, Shard(config), False, lambda count: None)) as weights:
                return PooledHead(config, weights, kernels)

    def _lay_out(self, chunks: list[Chunk], texts: list[_Text]) -> Step:
        config = self.prepared.config
        step = lay_out(chunks, config.vocab_size)
        if config.positions is not None and config.positions.token_types > 1:
            # The table of positions has a second half, to which the second token type was added.
            for first, chunk, text in zip(step.query_starts, chunks, texts, strict=False):
                if 0 < text.start < (length := len(chunk.tokens)):
                    shifted = range(config.max_positions + text.start, config.max_positions + length)
                    step.positions[first + text.start : first + length] = shifted
        return step

    def _next_texts(self) -> tuple[list[Chunk], list[_Text]]:
        plan, chunks, texts, tokens, blocks = self.prepared.plan, list[Chunk](), [], 0, 0
        groups, source = len(plan.cache.groups), NO_STATE if plan.cache.recurrent else None
        load: Load = Counter()
        while text := self._waiting.first(load):
            length = text.length
            own = range(blocks, blocks + blocks_for(length))
            tokens, blocks = tokens + length, own.stop
            has_room = tokens <= plan.max_num_batched_tokens and (blocks <= plan.num_blocks or not groups)
            if chunks and (not has_room or len(chunks) == plan.max_num_seqs):
                break
            texts.append(self._texts.pop(text.id))
            pooled = range(0 if self._pooling.reranks else min(texts[-1].start, length - 1), length)
            wanted = {"first": pooled[:1], "last": pooled[-1:]}.get(self._pooling.mode, pooled)
            tables = [[*own]] * groups
            chunks.append(
                Chunk(
                    sequence_id=text.id, start=0, tokens=text.tokens, blocks=tables, state_source=source, scored=wanted
                )
            )
            self._waiting.remove(text)
            self._waiting.end_turn(text)
            load[text.priority, text.client] += 1
        return chunks, texts

    def _pool(self, states: Tensor, counts: list[int]) -> Tensor:
        if len(states) > len(counts):
            reduce = torch.amax if self._pooling.mode == "max" else torch.mean
            states = torch.stack([reduce(text, 0) for text in states.split_with_sizes(counts)])
        vectors = states if self._head is None else self._head.forward(states)
        return (F.normalize(vectors) if self._pooling.normalize else vectors)[:, : self._pooling.dimensions]
