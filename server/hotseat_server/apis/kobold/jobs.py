"""The generations that are running, for their owners to read and to stop, and the logprobs of those that have ended.

Lite's genkeys have four random digits, so two users often have the same. A job is therefore found by the genkey and
by everything that tells callers apart. Two jobs that still cannot be told apart are hidden from both callers.
"""

import asyncio
import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from starlette.requests import Request

from hotseat_server.apis.kobold.results import KoboldResult
from hotseat_server.http.record import RequestRecord

# The key headers help even where the server needs no key, since a client may still send one.
_CALLER_HEADERS = ("authorization", "x-api-key", "x-forwarded-for", "x-real-ip", "forwarded", "user-agent", "origin")
# A token's logprobs take about 700 bytes, so this holds those of 100 answers of 500 tokens.
_MAX_KEPT_BYTES = 32 << 20
_MAX_KEPT_ANSWERS = 1024


@dataclass(eq=False)
class KoboldJob:
    task: asyncio.Task[None]
    result: KoboldResult
    """The first choice, as far as it has come."""
    is_ambiguous: bool = False
    has_shown_text: bool = False

    def show_text(self) -> str:
        """The text so far, for a client that polls."""
        text = self.result.text()
        self.has_shown_text |= bool(text)
        return text


class KoboldJobs:
    def __init__(self) -> None:
        self._jobs: dict[bytes, list[KoboldJob]] = {}
        self._logprobs: OrderedDict[bytes, bytes] = OrderedDict()
        self._kept_bytes = 0

    @contextlib.contextmanager
    def register(self, request: Request, genkey: str, job: KoboldJob) -> Iterator[None]:
        key = _key(request, genkey)
        self._forget_logprobs(key)
        jobs = self._jobs.setdefault(key, [])
        jobs.append(job)
        # The mark is permanent. Otherwise the owner of the job that ends first could go on to read the other job.
        rivals = [each for each in jobs if not each.task.done() and not each.task.cancelling()]
        for each in rivals:
            each.is_ambiguous |= len(rivals) > 1
        try:
            yield
        finally:
            jobs.remove(job)
            if not jobs:
                del self._jobs[key]

    def find(self, request: Request, genkey: str) -> KoboldJob | None:
        jobs = self._jobs.get(_key(request, genkey), []) if genkey else []
        return jobs[-1] if jobs and not jobs[-1].is_ambiguous else None

    def keep_logprobs(self, request: Request, genkey: str, job: KoboldJob, encoded: bytes) -> None:
        """The oldest are forgotten first. They are kept as JSON, which keeps no model's tokenizer in memory."""
        if not genkey or job.is_ambiguous or len(encoded) > _MAX_KEPT_BYTES:
            return
        self._forget_logprobs(key := _key(request, genkey))
        self._logprobs[key] = encoded
        self._kept_bytes += len(encoded)
        while self._kept_bytes > _MAX_KEPT_BYTES or len(self._logprobs) > _MAX_KEPT_ANSWERS:
            self._forget_logprobs(next(iter(self._logprobs)))

    def last_logprobs(self, request: Request, genkey: str) -> bytes | None:
        return self._logprobs.get(_key(request, genkey))

    def _forget_logprobs(self, key: bytes) -> None:
        self._kept_bytes -= len(self._logprobs.pop(key, b""))


def _key(request: Request, genkey: str) -> bytes:
    headers = RequestRecord.of(request.scope).headers
    caller = [genkey, request.client and request.client.host, *map(headers.get, _CALLER_HEADERS)]
    # Kept logprobs outlive their request, and must not keep its API key or its long headers with them.
    return hashlib.sha256(msgspec.json.encode(caller)).digest()
