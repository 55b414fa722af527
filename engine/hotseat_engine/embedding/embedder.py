"""A loaded embedding model. Each step reads as many whole texts as fit, laid end to end with no padding."""

import logging
import time
from collections import Counter

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor

from hotseat_engine.api.errors import ModelError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta, Request, Stats
from hotseat_engine.execution.executor import Executor, OnLoss
from hotseat_engine.execution.layout import lay_out
from hotseat_engine.scheduling.sequence import NO_STATE, Chunk, Sequence
from hotseat_engine.scheduling.waiting import Load, WaitingQueue
from hotseat_engine.spec.prepared import OnProgress, Prepared, no_progress
from hotseat_engine.spec.state import blocks_for
from hotseat_engine.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Embedder:
    """Has the methods of an Engine. Each request gets one delta, which holds its vector."""

    def __init__(
        self, prepared: Prepared, on_progress: OnProgress = no_progress, on_loss: OnLoss | None = None
    ) -> None:
        """Loads the model and warms it up, or raises ModelError."""
        assert prepared.config.pooling is not None
        self._pooling = prepared.config.pooling
        self._executor = Executor(prepared, on_progress, on_loss)
        self.prepared = replace(prepared, plan=self._executor.plan)
        plan = self.prepared.plan
        self.tokenizer = Tokenizer(prepared.tokenizer, plan.max_model_len)
        self._waiting = WaitingQueue()
        # The waiting texts and their times of arrival, by request id.
        self._texts: dict[int, tuple[Sequence, float]] = {}
        self._counts = Stats()
        # A first text warms the model up, and is not counted.
        self.add(Request(0, [0, 0], SamplingParams()))
        if self.step()[0].embedding is None:
            problem = f"The model's output is not a number. Its weights are corrupt, or overflow {plan.dtype}."
            raise ModelError("BadWeights", problem)
        self._counts = Stats()
        logger.info(
            "Loaded on %s as %s, with the kernel back end %s. It embeds up to %d tokens in %d dimensions.",
            plan.device,
            plan.weights,
            self._executor.kernels.describe(),
            plan.max_model_len,
            prepared.config.hidden_size,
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
        self._texts[request.id] = text, time.monotonic()

    def abort(self, request_id: int) -> None:
        if request_id in self._texts:
            self._waiting.remove(self._texts.pop(request_id)[0])

    def park(self) -> int:
        return self._executor.park()

    def wake(self) -> int:
        return self._executor.wake()

    def settle(self) -> bool:
        return self._executor.settle()

    def close(self) -> None:
        self._executor.close()

    @torch.inference_mode()
    def step(self) -> list[Delta]:
        began, (chunks, arrivals) = time.monotonic(), self._next_texts()
        if not chunks:
            return []
        states = self._executor.run(lay_out(chunks, self.prepared.config.vocab_size))
        vectors = self._pool(states.float(), [len(chunk.scored) for chunk in chunks]).cpu()
        self._counts.step_tokens = sum(len(chunk.tokens) for chunk in chunks)
        self._counts.prompt_tokens += self._counts.step_tokens
        deltas = []
        finite = vectors.isfinite().all(1).tolist()
        for chunk, arrived, vector, is_finite in zip(chunks, arrivals, vectors.numpy(), finite, strict=True):
            waited = began - arrived
            done = Delta(chunk.sequence_id, None, "", "stop", 0, queue_seconds=waited, embedding=vector.tobytes())
            deltas.append(done if is_finite else Delta.failure(chunk.sequence_id, None))
        return deltas

    def _next_texts(self) -> tuple[list[Chunk], list[float]]:
        plan, chunks, arrivals, tokens, blocks = self.prepared.plan, list[Chunk](), [], 0, 0
        groups, source = len(plan.cache.groups), NO_STATE if plan.cache.recurrent else None
        load: Load = Counter()
        while text := self._waiting.first(load):
            length = text.length
            own = range(blocks, blocks + blocks_for(length))
            tokens, blocks = tokens + length, own.stop
            has_room = tokens <= plan.max_num_batched_tokens and (blocks <= plan.num_blocks or not groups)
            if chunks and (not has_room or len(chunks) == plan.max_num_seqs):
                break
            wanted = {"first": range(1), "last": range(length - 1, length)}.get(self._pooling.mode, range(length))
            tables = [[*own]] * groups
            chunks.append(
                Chunk(
                    sequence_id=text.id, start=0, tokens=text.tokens, blocks=tables, state_source=source, scored=wanted
                )
            )
            arrivals.append(self._texts.pop(text.id)[1])
            self._waiting.remove(text)
            self._waiting.end_turn(text)
            load[text.priority, text.client] += 1
        return chunks, arrivals

    def _pool(self, states: Tensor, counts: list[int]) -> Tensor:
        if len(states) > len(counts):
            reduce = torch.amax if self._pooling.mode == "max" else torch.mean
            states = torch.stack([reduce(text, 0) for text in states.split_with_sizes(counts)])
        return F.normalize(states) if self._pooling.normalize else states
