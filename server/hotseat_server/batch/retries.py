"""Retries transient failures. A request's own failure is its result, but an outage must never become a result."""

import asyncio
import email.utils
import itertools
import json
import logging
import math
import random
import time

from hotseat_server.apis.responses.routes import RESPONSES_PATH
from hotseat_server.batch.answers import Answer, Send, Unreachable
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.progress import Tally
from hotseat_server.batch.requests import CHAT, COMPLETIONS, BatchRequest
from hotseat_spec.paths import DIED_TWICE, RERANK_PATHS, SCORE_PATHS

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 15
_WARNING_SECONDS = 10
_MAX_AMBIGUOUS_TRIES = 5
# These statuses can come from an outage, or from one request that the server cannot handle.
_AMBIGUOUS_STATUSES = (500, 504)


class Retries:
    def __init__(self, send: Send, *, server_name: str, timeout: float, tally: Tally) -> None:
        self._send, self._name, self._timeout, self._tally = send, server_name, timeout, tally
        self._in_flight: set[asyncio.Future[None]] = set()
        # A suspect holds this while it runs alone. Every other try passes through it.
        self._alone = asyncio.Lock()
        self._was_reached = False
        self._failing_since: float | None = None
        self._warned = -math.inf

    async def answer(self, request: BatchRequest) -> Answer:
        """Raises BatchError if the batch should stop and leave the remaining requests for --resume."""
        ambiguous_tries, fails_alone, is_suspect = 0, False, False
        for tries in itertools.count():
            retry_after = 0.0
            try:
                if is_suspect:
                    answer, kills_engines = await self._try_alone(request)
                else:
                    answer, kills_engines = await self._try(request.url, request.body), False
                is_suspect |= _has_died_twice(answer)
                if kills_engines or self._is_final(answer) or (fails_alone and answer.status in _AMBIGUOUS_STATUSES):
                    break
                ambiguous_tries = ambiguous_tries + 1 if answer.status in _AMBIGUOUS_STATUSES else 0
                # A request that fails alone gets one more try, since the server may have only just recovered.
                fails_alone = ambiguous_tries >= _MAX_AMBIGUOUS_TRIES - 1 and await _answers_others(request, self._try)
                problem, retry_after = f"status {answer.status}: {answer.message}", _retry_after(answer)
            except Unreachable as error:
                if not self._was_reached:
                    raise BatchError(f"{self._name} cannot be reached: {error}. Check --server.") from None
                problem, ambiguous_tries, fails_alone = str(error), 0, False
            await self._note_failure(" ".join(problem.split()).rstrip("."))
            backoff = min(_FIRST_PAUSE_SECONDS * 2 ** min(tries, 10), _MAX_PAUSE_SECONDS)
            # The jitter keeps requests that were refused together from coming back together.
            await asyncio.sleep(min(max(retry_after, backoff) * random.uniform(1, 1.25), self._timeout))
            self._tally.retries += 1
        self._failing_since = None
        return answer

    async def _try(self, url: str, body: bytes) -> Answer:
        async with self._alone:
            pass
        return await self._send_now(url, body)

    async def _try_alone(self, request: BatchRequest) -> tuple[Answer, bool]:
        """The answer, and whether it proves that the request kills engines.

        The server's blame is no proof while other requests run, since each of two others may have killed one engine.
        """
        async with self._alone:
            if self._in_flight:
                await asyncio.wait(self._in_flight)
            # An engine that dies on every request is an outage.
            was_healthy = await _answers_others(request, self._send_now)
            answer = await self._send_now(request.url, request.body)
        return answer, was_healthy and answer.status == 500 and _has_died_twice(answer)

    async def _send_now(self, url: str, body: bytes) -> Answer:
        ended = asyncio.get_running_loop().create_future()
        self._in_flight.add(ended)
        try:
            answer = await self._send(url, body)
        except Unreachable as error:
            self._was_reached |= error.was_connected
            raise
        finally:
            self._in_flight.remove(ended)
            ended.set_result(None)
        self._was_reached = True
        return answer

    def _is_final(self, answer: Answer) -> bool:
        status = answer.status
        if status == 200 and answer.is_json:
            return True
        if status >= 500 or status in (408, 429):
            return answer.error.get("code") == "model_error"
        said = f"{self._name} answered with status {status}: {answer.message.rstrip('.')}."
        if status in (401, 402, 403, 407):
            raise BatchError(f"{said} Give a valid key with --api-key or HOTSEAT_API_KEY.")
        is_about_model = answer.error.get("code") == "model_not_found" or answer.error.get("param") == "model"
        if status < 400 or status == 405 or (status == 404 and not is_about_model):
            raise BatchError(f"{said} Check that --server is the address of an OpenAI API.")
        return True

    async def _note_failure(self, problem: str) -> None:
        now = time.monotonic()
        since = self._failing_since = self._failing_since or now
        if now - since >= self._timeout:
            # A server that is full of our own long requests is not down.
            if self._in_flight:
                await asyncio.wait(self._in_flight)
            if self._failing_since == since:
                raise BatchError(f"{self._name} has answered no request for {self._timeout:g} s: {problem}.")
        elif now - self._warned >= _WARNING_SECONDS:
            self._warned = now
            logger.warning("Retrying after %s.", problem)


async def _answers_others(request: BatchRequest, send: Send) -> bool:
    """Whether the same route and model can answer a minimal request."""
    by_route: dict[str, dict[str, object]] = {
        CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
        RESPONSES_PATH: {"input": "Hi", "max_output_tokens": 1, "store": False},
        COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
        **{path: {"query": "Hi", "documents": ["Hi"]} for path in RERANK_PATHS},
        **{path: {"queries": "Hi", "documents": "Hi"} for path in SCORE_PATHS},
    }
    smallest = by_route.get(request.url, {"input": "Hi"})
    probe = json.dumps({"model": json.loads(request.body).get("model"), **smallest}).encode()
    return (await send(request.url, probe)).status == 200


def _has_died_twice(answer: Answer) -> bool:
    return answer.error.get("code") == DIED_TWICE


def _retry_after(answer: Answer) -> float:
    """The seconds to wait. The header has either their number or a date."""
    retry_after = answer.headers.get("retry-after", "")
    if retry_after.strip().isdecimal():
        return float(retry_after)
    try:
        return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
