"""Takes a plain request through admission, binding to a model, tokenizing and accounting."""

import asyncio
import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, nullcontext
from typing import TypeVar

from hotseat_server.chat.messages import Conversation
from hotseat_server.generation.admission import AdmissionQueue, WorkerThreads
from hotseat_server.generation.constraints import answer_guide, calls_guide, constrain, constrains_calls
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.generation.grammar_compiler import GrammarCompiler
from hotseat_server.generation.guides import Guide
from hotseat_server.generation.limits import check_sequences
from hotseat_server.generation.prompts import Prompt, build_prompts, choose_adapters
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.generation.rerun import Binding, Rerunner, note_entry
from hotseat_server.hosting.capabilities import Capability, check_route
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.requests import Timer
from hotseat_server.metrics.server import Metrics
from hotseat_server.metrics.traces import note_generation
from hotseat_spec.settings import ServerSettings

T = TypeVar("T")
Writer = Callable[[RunningGeneration], AsyncGenerator[T, None]]
"""A dialect's part of a request. It reads the generation, and yields only what is then sent to the client."""


class Pipeline:
    def __init__(self, host: Host, metrics: Metrics, settings: Callable[[], ServerSettings]) -> None:
        self.host = host
        self.settings = settings
        self.queue = AdmissionQueue(self._max_sequences)
        self.threads = WorkerThreads()
        self.metrics = metrics
        self.rerunner = Rerunner(host, metrics)
        self._grammars = GrammarCompiler()

    async def generate(
        self, request: GenerationRequest, record: RequestRecord, write: Writer[T]
    ) -> AsyncGenerator[T, None]:
        """Yields what `write` makes of the running request. Its revision stays loaded until this generator ends.

        If the engine dies before `write` has yielded anything, `write` is called once more, for a second run.
        """
        place = self.counting(request.model, request.sequences_per_input, request.priority, record)
        with place, self.metrics.preparing(slot := self.host.find(request.model)):
            guide = answer_guide(request)
            grammar = await self._compile(guide, record) if guide else None
            # A switch waits for the requests that are bound. So the calls are compiled now, for the model that will
            # most likely answer, and are found in the cache once the request is bound.
            if constrains_calls(request) and slot.gate.model:
                await self._compile_calls(request, slot.gate.model, record)

        async def run_once(binding: Binding) -> AsyncGenerator[T, None]:
            async with (
                self._start(request, record, binding, grammar) as generation,
                aclosing(write(generation)) as outputs,
            ):
                async for output in outputs:
                    yield output

        async with aclosing(self.rerunner.run(request.model, record, run_once)) as outputs:
            async for output in outputs:
                yield output

    def counting(
        self, name: str | None, count: int, priority: int, record: RequestRecord
    ) -> AbstractContextManager[None]:
        """A place in the model's queue, for work before the request is bound. A model that is not loaded has none."""
        slot = note_entry(self.host, name, record)
        model = slot.gate.model if slot else None
        return self.queue.enter(model, count, priority, record.client) if model else nullcontext()

    def start_timer(self, binding: Binding, record: RequestRecord) -> Timer:
        binding.timer = self.metrics.time_request(
            binding.model, record, self.settings(), binding.held_seconds, first_run=binding.timer
        )
        return binding.timer

    async def log_prompts(self, record: RequestRecord, model: LoadedModel, prompts: Iterable[list[int]]) -> None:
        if (settings := self.settings()).log_prompts:
            texts = (model.tokenizer.decode(tokens[: settings.max_log_len]) for tokens in prompts)
            record.facts["prompt"] = await asyncio.to_thread(lambda: "\n".join(texts)[: settings.max_log_len])

    async def _compile(self, guide: Guide, record: RequestRecord) -> str:
        # Models take turns as clients do, so one model's new grammars do not hold up another's.
        return await self._grammars.compile(guide, f"{record.client} {record.facts.get('entry', '')}")

    async def _compile_calls(self, request: GenerationRequest, model: LoadedModel, record: RequestRecord) -> str:
        work = functools.partial(calls_guide, request, model)
        guide = await self.threads.run(request.size_bytes, work, record.client, has_template=True)
        return await self._compile(guide, record)

    @asynccontextmanager
    async def _start(
        self, request: GenerationRequest, record: RequestRecord, binding: Binding, grammar: str | None
    ) -> AsyncIterator[RunningGeneration]:
        """Checks the request against the revision that will answer it, and accounts for the run."""
        model, name = binding.model, binding.model_name
        check_route(model.engine.prepared, name, Capability.COMPLETIONS)
        adapter_names = choose_adapters(request, model)
        adapters = set(filter(None, adapter_names))
        if adapters:
            record.facts["adapter"] = ",".join(sorted(adapters))
        keys = [model.adapters[adapter].info.key for adapter in adapters]
        check_sequences(request)
        binding.admit(self.queue.enter(model, request.num_sequences, request.priority, record.client))
        with model.engine.adapters.using(keys):
            with self.metrics.preparing(model):
                calls = await self._compile_calls(request, model, record) if constrains_calls(request) else None

                def prepare() -> list[Prompt]:
                    built = build_prompts(request, model, adapter_names, grammar)
                    return [constrain(request, model, prompt, calls) for prompt in built]

                is_chat = isinstance(request.inputs[0], Conversation)
                prompts = await self.threads.run(request.size_bytes, prepare, record.client, has_template=is_chat)
                await self.log_prompts(record, model, (prompt.tokens for prompt in prompts))
            timer = self.start_timer(binding, record)
            generation = RunningGeneration(request, model, name, prompts, timer, record.client)
            try:
                with self.metrics.adapters.track(adapters, timer):
                    yield generation
            finally:
                note_generation(record, prompts[0].params, request.n, generation.reasoning_tokens)
                record.facts.update(
                    prompt_tokens=generation.prompt_tokens,
                    cached_tokens=generation.cached_tokens,
                    completion_tokens=generation.completion_tokens,
                    finish_reason=",".join(sorted(generation.finish_reasons)) or "abort",
                    held_seconds=round(binding.held_seconds, 3),
                    first_token_seconds=timer.first_token_seconds and round(timer.first_token_seconds, 3),
                )

    def _max_sequences(self, model: LoadedModel) -> int:
        return model.engine.prepared.plan.max_num_seqs + self.settings().max_waiting_requests
