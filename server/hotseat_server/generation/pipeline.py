"""The one path from a request to its tokens, which each API translates to and from."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager

from msgspec.structs import replace

from hotseat_engine.api.errors import RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta
from hotseat_server.generation.admission import Queue, Threads
from hotseat_server.generation.ask import Ask, Prompt
from hotseat_server.generation.beams import search_beams
from hotseat_server.generation.guides import Grammars
from hotseat_server.hosting.host import Host
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.body import SMALL_BODY_BYTES
from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.requests import Timer
from hotseat_server.metrics.server import Metrics
from hotseat_spec.settings import ServerSettings


class Run:
    """A request that is bound to a revision. Prompt p has the choices from p * n on."""

    def __init__(self, ask: Ask, served: LoadedModel, name: str, prompts: list[Prompt], timer: Timer) -> None:
        self.served = served
        self.name = name
        """The model's name to answer under."""
        self.prompts = prompts
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        self.completion_tokens = 0
        self.finish_reasons: set[str] = set()
        self._ask, self._timer = ask, timer
        self._cached: dict[int, int] = {}

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    async def deltas(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Each token with its choice's index."""
        ask = self._ask
        if ask.use_beam_search and self.prompts[0].params.max_tokens != 0:
            source = self._beams()
        else:
            source = self._sequences() if ask.width == ask.n else self._best()
        async with aclosing(source):
            async for pair in source:
                yield pair

    async def _submit(self, work: list[tuple[list[int], SamplingParams]]) -> AsyncGenerator[tuple[int, Delta], None]:
        async with aclosing(self.served.engine.generate(work)) as deltas:
            async for index, delta in deltas:
                if delta.refusal is not None:
                    raise self._ask.renamed(RequestError(*delta.refusal))
                if delta.finish_reason == "error":
                    raise ApiError(500, "The model's output for this request is not a number.", code="model_error")
                yield index, delta

    def _count(self, prompt: int, sequence: int, delta: Delta) -> None:
        # A prompt counts once, as its first sequence met it.
        self._cached[prompt] = min(self._cached.get(prompt, delta.cached_tokens), delta.cached_tokens)
        self.completion_tokens += delta.sample is not None
        self._timer.count(sequence, len(self.prompts[prompt].tokens), delta)
        if delta.finish_reason:
            self.finish_reasons.add(delta.finish_reason)

    async def _sequences(self, **changes: int) -> AsyncGenerator[tuple[int, Delta], None]:
        def nth(params: SamplingParams, number: int) -> SamplingParams:
            seeds = {"seed": (params.seed + number) % 2**64} if number and params.seed is not None else {}
            return replace(params, **seeds, **changes) if seeds or changes else params

        width = self._ask.width
        work = [(prompt.tokens, nth(prompt.params, number)) for prompt in self.prompts for number in range(width)]
        async with aclosing(self._submit(work)) as deltas:
            async for index, delta in deltas:
                self._count(index // width, index, delta)
                yield index, delta

    async def _best(self) -> AsyncGenerator[tuple[int, Delta], None]:
        """Of each prompt's sequences, the n with the highest logprob per token."""

        def mean_logprob(deltas: list[Delta]) -> float:
            return sum(delta.sample.logprob or 0 for delta in deltas if delta.sample) / len(deltas)

        n, width = self._ask.n, self._ask.width
        outputs: list[list[Delta]] = [[] for _ in range(len(self.prompts) * width)]
        async with aclosing(self._sequences(logprobs=self.prompts[0].params.logprobs or 0)) as deltas:
            async for index, delta in deltas:
                outputs[index].append(delta)
        for prompt in range(len(self.prompts)):
            ranked = sorted(outputs[prompt * width : (prompt + 1) * width], key=mean_logprob, reverse=True)
            for rank, output in enumerate(ranked[:n]):
                for delta in output:
                    yield prompt * n + rank, delta

    async def _beams(self) -> AsyncGenerator[tuple[int, Delta], None]:
        ask = self._ask
        for number, prompt in enumerate(self.prompts):
            beams = await search_beams(self._submit, self.served, prompt, ask.width, ask.length_penalty)
            for rank in range(ask.n):
                for delta in beams[rank % len(beams)]:
                    self._count(number, number * ask.n + rank, delta)
                    yield number * ask.n + rank, delta


class Pipeline:
    def __init__(self, models: Host, metrics: Metrics, settings: Callable[[], ServerSettings]) -> None:
        self.models = models
        self.settings = settings
        self.queue = Queue(self._most_sequences)
        self.threads = Threads()
        self.metrics = metrics
        self._grammars = Grammars()

    @asynccontextmanager
    async def run(self, ask: Ask, record: RequestRecord) -> AsyncIterator[Run]:
        """The request, checked against the revision that will answer it. That stays loaded until the block ends."""
        priority = ask.priority or 0
        with self.queue.enter(ask.width, priority):
            guide = await self.threads.run(ask, ask.guide) if ask.size > SMALL_BODY_BYTES else ask.guide()
            grammar = await self._grammars.translate(guide) if guide else None
        checked = time.monotonic()
        async with self.models.acquire(ask.model) as (served, name):
            settings, held = self.settings(), time.monotonic() - checked
            record.facts.update(model=name, revision=served.revision.id)
            if served.engine.prepared.config.pooling is not None:
                problem = f"The model {name} is an embedding model, and generates no text. Use /v1/embeddings."
                raise ApiError(400, problem, "model", "wrong_route")
            adapters = ask.choose_adapters(served)
            record.facts.update({"adapter": ",".join(sorted(adapters))} if adapters else {})
            keys = [served.adapters[adapter].info.key for adapter in adapters]
            with self.queue.enter(ask.count_sequences(), priority), served.engine.adapters.using(keys):
                prompts = await self.threads.run(ask, lambda: ask.prompts(served, grammar))
                await self.log_prompts(record, served, (prompt.tokens for prompt in prompts))
                timer = self.metrics.time_request(record, settings, held)
                run = Run(ask, served, name, prompts, timer)
                try:
                    with self.metrics.adapters.track(adapters, timer):
                        yield run
                finally:
                    timer.finish()
                    record.facts.update(
                        prompt_tokens=run.prompt_tokens,
                        cached_tokens=run.cached_tokens,
                        completion_tokens=run.completion_tokens,
                        finish_reason=",".join(sorted(run.finish_reasons)) or "abort",
                        held_seconds=round(held, 3),
                        first_token_seconds=timer.first_token_seconds and round(timer.first_token_seconds, 3),
                    )

    async def log_prompts(self, record: RequestRecord, served: LoadedModel, prompts: Iterable[list[int]]) -> None:
        if (settings := self.settings()).log_prompts:
            texts = (served.tokenizer.decode(tokens[: settings.max_log_len]) for tokens in prompts)
            record.facts["prompt"] = await asyncio.to_thread(lambda: "\n".join(texts)[: settings.max_log_len])

    def _most_sequences(self) -> float:
        """While no model serves, it is the gate that bounds what waits."""
        served = self.models.serving
        return served.engine.prepared.plan.max_num_seqs + self.settings().max_waiting_requests if served else math.inf
