"""Takes a plain request through admission, binding to a model, tokenizing and accounting."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from hotseat_server.generation.admission import AdmissionQueue, WorkerThreads
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.generation.grammar_compiler import GrammarCompiler
from hotseat_server.generation.limits import check_sequences
from hotseat_server.generation.prompts import build_prompts, choose_adapters
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.server import Metrics
from hotseat_spec.settings import ServerSettings


class Pipeline:
    def __init__(self, host: Host, metrics: Metrics, settings: Callable[[], ServerSettings]) -> None:
        self.host = host
        self.settings = settings
        self.queue = AdmissionQueue(self._max_sequences)
        self.threads = WorkerThreads()
        self.metrics = metrics
        self._grammars = GrammarCompiler()

    @asynccontextmanager
    async def generate(self, request: GenerationRequest, record: RequestRecord) -> AsyncIterator[RunningGeneration]:
        """Checks the request against the revision that will answer it, which stays loaded until the block ends."""
        with self.queue.enter(request.sequences_per_input, request.priority), self.metrics.preparing():
            grammar = await self._grammars.compile(request.guide) if request.guide else None
        checked = time.monotonic()
        async with self.host.acquire(request.model) as (model, name):
            settings, held = self.settings(), time.monotonic() - checked
            record.facts.update(model=name, revision=model.revision.id)
            if model.engine.prepared.config.pooling is not None:
                problem = f"The model {name} is an embedding model, and generates no text. Use /v1/embeddings."
                raise ApiError(400, problem, "model", "wrong_route")
            adapter_names = choose_adapters(request, model)
            adapters = set(filter(None, adapter_names))
            if adapters:
                record.facts["adapter"] = ",".join(sorted(adapters))
            keys = [model.adapters[adapter].info.key for adapter in adapters]
            check_sequences(request)
            with self.queue.enter(request.num_sequences, request.priority), model.engine.adapters.using(keys):
                with self.metrics.preparing(model):
                    prompts = await self.threads.run(
                        request.size_bytes, lambda: build_prompts(request, model, adapter_names, grammar)
                    )
                    await self.log_prompts(record, model, (prompt.tokens for prompt in prompts))
                timer = self.metrics.time_request(model, record, settings, held)
                generation = RunningGeneration(request, model, name, prompts, timer)
                try:
                    with self.metrics.adapters.track(adapters, timer):
                        yield generation
                finally:
                    timer.finish()
                    record.facts.update(
                        prompt_tokens=generation.prompt_tokens,
                        cached_tokens=generation.cached_tokens,
                        completion_tokens=generation.completion_tokens,
                        finish_reason=",".join(sorted(generation.finish_reasons)) or "abort",
                        held_seconds=round(held, 3),
                        first_token_seconds=timer.first_token_seconds and round(timer.first_token_seconds, 3),
                    )

    async def log_prompts(self, record: RequestRecord, model: LoadedModel, prompts: Iterable[list[int]]) -> None:
        if (settings := self.settings()).log_prompts:
            texts = (model.tokenizer.decode(tokens[: settings.max_log_len]) for tokens in prompts)
            record.facts["prompt"] = await asyncio.to_thread(lambda: "\n".join(texts)[: settings.max_log_len])

    def _max_sequences(self) -> float:
        """While no model serves, the gate bounds the requests that wait."""
        model = self.host.serving
        return model.engine.prepared.plan.max_num_seqs + self.settings().max_waiting_requests if model else math.inf
