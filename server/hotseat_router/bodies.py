"""Reads requests' bodies within a budget of memory. A body is kept so that it can be held, or sent to another pod."""

import asyncio
import contextlib
import mmap
import time
from collections.abc import AsyncIterator

from aiohttp import HttpVersion11, web

from hotseat_spec.errors import ApiError
from hotseat_spec.paths import BODY_SECONDS, MAX_BODY_BYTES

SMALL_BYTES = 16 << 10
"""A body of up to this size needs no share of the budget."""
BUDGET_BYTES = 32 << 20
# Each request that waits for a share has up to 256 KiB in its connection's buffer.
_MAX_WAITING = 128
# A pod refuses a request within this time if it does at all, so a body that was sent longer ago is the one to drop.
_KEEP_SENT_SECONDS = 1.0
# An upload has its share from the start, so it may not be as slow as a server allows.
_MIN_BYTES_PER_SECOND = 32 << 10
_PIECE_BYTES = 64 << 10
_POLL_SECONDS = 0.02


class Body:
    def __init__(self) -> None:
        self.buffer: bytearray | mmap.mmap = bytearray()
        self.size = 0
        self.share = 0
        """Its bytes of the budget."""
        self.sent_at: float | None = None
        """When a pod had all of it. None unless that pod's answer is awaited."""

    @property
    def content(self) -> memoryview:
        return memoryview(self.buffer)[: self.size]

    @property
    def is_dropped(self) -> bool:
        return len(self.buffer) < self.size

    def payload(self) -> bytes | AsyncIterator[bytes] | None:
        """A large body goes in pieces, so that the socket's buffer does not take a copy of it all."""
        self.sent_at = None
        return self._pieces() if self.share else bytes(self.content) or None

    async def _pieces(self) -> AsyncIterator[bytes]:
        for start in range(0, self.size, _PIECE_BYTES):
            yield bytes(self.content[start : start + _PIECE_BYTES])
        self.sent_at = time.monotonic()


class Bodies:
    def __init__(self) -> None:
        self._free = BUDGET_BYTES
        self._large: set[Body] = set()
        self._line = asyncio.Lock()
        self._num_waiting = 0

    async def read(self, request: web.BaseRequest, body: Body, limit: int, patience: float) -> None:
        """Fills `body`, which must be released afterwards. `patience` is how long it may wait for its share."""
        declared = request.content_length
        if declared and declared > limit:
            raise _too_large(limit)
        if request.headers.get("expect", "").lower() == "100-continue" and request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if (declared or 0) <= SMALL_BYTES:
            await _fill(request, body, SMALL_BYTES)
        if (declared or body.size) > SMALL_BYTES and body.size <= limit:
            await self._take_share(body, declared or MAX_BODY_BYTES, patience)
            # A mapping goes back to the system when it is dropped. Buffers of such sizes would fragment the heap.
            head, body.buffer = body.content, mmap.mmap(-1, body.share, mmap.MAP_PRIVATE)
            body.buffer[: body.size] = head
            await _fill(request, body, body.share)
            self._free += body.share - body.size
            body.share = body.size
        if body.size > limit:
            raise _too_large(limit)

    def release(self, body: Body) -> None:
        self._free += body.share
        self._large.discard(body)
        body.buffer, body.share = bytearray(), 0

    async def _take_share(self, body: Body, size: int, patience: float) -> None:
        full = f"The router is full: its {BUDGET_BYTES >> 20} MiB for the bodies of requests are taken."
        if self._num_waiting >= _MAX_WAITING:
            raise ApiError(429, full, code="queue_full")
        self._num_waiting += 1
        try:
            async with asyncio.timeout(patience), self._line:
                while not self._make_room(size):  # noqa: ASYNC110  A body also becomes droppable as time passes.
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise ApiError(429, full, code="queue_full") from None
        finally:
            self._num_waiting -= 1
        self._free -= size
        self._large.add(body)
        body.share = size

    def _make_room(self, size: int) -> bool:
        """An answer that is not streamed can take minutes. Its request gives up its retry so that others can run."""
        latest = time.monotonic() - _KEEP_SENT_SECONDS
        if self._free < size:
            for body in [each for each in self._large if each.sent_at is not None and each.sent_at < latest]:
                if self._free < size:
                    self.release(body)
        return self._free >= size


async def _fill(request: web.BaseRequest, body: Body, limit: int) -> None:
    """Reads to the body's end, or until it is over the limit."""
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(deadline) as timeout:
            while body.size <= limit and (piece := await request.content.readany()):
                start, body.size = body.size, body.size + len(piece)
                if body.size <= MAX_BODY_BYTES:
                    body.buffer[start : body.size] = piece
                # Time is earned by sending, so a client that declares much and sends nothing soon loses its share.
                if not timeout.expired():
                    timeout.reschedule(deadline + body.size // _MIN_BYTES_PER_SECOND)
            return
    raise ApiError(408, f"The request's body came too slowly. It has {BODY_SECONDS} s, and 1 s more for each 32 KiB.")


def _too_large(limit: int) -> ApiError:
    size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB, the most for a request with no API key"
    return ApiError(413, f"The request's body is larger than {size}.")
