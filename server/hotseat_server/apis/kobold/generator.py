"""Runs each Kobold generation as a job that other requests can read or abort, and keeps the figures of the latest."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec
from fastapi import Request

from hotseat_engine.process.client import EngineGone
from hotseat_server.apis.kobold.jobs import KoboldJob, KoboldJobs
from hotseat_server.apis.kobold.requests import GenerateRequest
from hotseat_server.apis.kobold.results import KoboldResult
from hotseat_server.apis.kobold.soft_prompts import SoftPrompts
from hotseat_server.generation.events import Finish
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.http.errors import as_api_error
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.reply import Json

# These are KoboldCpp's codes for why a generation ended.
_NONE_YET, _OUT_OF_TOKENS, _EOS_TOKEN, _CUSTOM_STOP = -1, 0, 1, 2


class KoboldGenerator:
    def __init__(self, pipeline: Pipeline, soft_prompts: SoftPrompts) -> None:
        self.jobs = KoboldJobs()
        self._pipeline, self._soft_prompts = pipeline, soft_prompts
        self._started = time.monotonic()
        self._total = 0
        self._latest = {"last_process": 0.0, "last_eval": 0.0, "last_input_count": 0, "last_token_count": 0}
        self._latest |= {"last_seed": -1, "stop_reason": _NONE_YET}

    def performance(self) -> Json:
        load = len(self._pipeline.queue)
        uptime = round(time.monotonic() - self._started, 1)
        return self._latest | {"total_gens": self._total, "queue": load, "idle": int(not load), "uptime": uptime}

    async def answer(self, http: Request, body: GenerateRequest, *, stream: bool) -> AsyncGenerator[Json, None]:
        """The events of a stream, or else the one whole answer. A job that is aborted answers with what it has."""
        results = [KoboldResult() for _ in range(body.n)]
        # A stream's text passes through this queue, and None marks the job's end.
        texts: asyncio.Queue[str | None] = asyncio.Queue()
        generation: RunningGeneration | None = None
        began = time.monotonic()

        async def write(running: RunningGeneration) -> AsyncGenerator[str, None]:
            nonlocal generation
            generation, first_token_at = running, 0.0
            try:
                async with aclosing(running.stream()) as updates:
                    async for index, update in updates:
                        first_token_at = first_token_at or time.monotonic()
                        if (text := results[index].add(update)) and stream:
                            yield text
            except EngineGone as error:
                if job.has_shown_text:
                    # A poll has sent text as a stream would, and a second run might contradict it.
                    raise as_api_error(error) from None
                results[:] = [KoboldResult() for _ in results]
                job.result = results[0]
                raise
            self._record(running, results[0].finish, first_token_at - began, time.monotonic() - first_token_at)

        async def run() -> None:
            record, soft_prompt = RequestRecord.of(http.scope), self._soft_prompts.chosen(http)
            async for text in body.run(self._pipeline, record, write, default_adapter=soft_prompt):
                texts.put_nowait(text)

        # The job has a task of its own, so that an abort can end it wherever it waits.
        job = KoboldJob(asyncio.create_task(run()), results[0])
        job.task.add_done_callback(lambda _: texts.put_nowait(None))
        try:
            with self.jobs.register(http, body.genkey, job):
                while (text := await texts.get()) is not None:
                    yield {"token": text, "finish_reason": None}
        finally:
            job.task.cancel()
            await asyncio.wait([job.task])
            error = None if job.task.cancelled() else job.task.exception()
        if error is not None:
            raise error
        if body.logprobs or not stream:
            written = await asyncio.to_thread(lambda: [result.write(generation, body.logprobs) for result in results])
        if body.logprobs and body.genkey:
            # A stream's events have no logprobs, so Lite asks for them as soon as it has ended.
            encoded = await asyncio.to_thread(msgspec.json.encode, written[0]["logprobs"])
            self.jobs.keep_logprobs(http, body.genkey, job, encoded)
        yield {"token": "", "finish_reason": results[0].finish.reason} if stream else {"results": written}

    def _record(
        self, generation: RunningGeneration, finish: Finish, prefill_seconds: float, decode_seconds: float
    ) -> None:
        seed = generation.prompts[0].params.seed
        stopped_by = _EOS_TOKEN if finish.stop_reason is None else _CUSTOM_STOP
        self._total += 1
        self._latest = {
            "last_process": round(1000 * prefill_seconds / generation.prompt_tokens, 2),
            "last_eval": round(1000 * decode_seconds / max(generation.completion_tokens - 1, 1), 2),
            "last_input_count": generation.prompt_tokens,
            "last_token_count": generation.completion_tokens,
            "last_seed": -1 if seed is None else seed,
            "stop_reason": _OUT_OF_TOKENS if finish.reason == "length" else stopped_by,
        }
