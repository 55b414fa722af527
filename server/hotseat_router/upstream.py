"""Sends a request to one pod, and passes its answer on unless another pod may do better."""

import contextlib
import socket
import struct
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from enum import StrEnum

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from hotseat_router.bodies import Bodies
from hotseat_router.call import Call
from hotseat_router.fleet import Pod
from hotseat_router.spans import Forwarding
from hotseat_spec.paths import CLIENT_HEADER, DIED_TWICE, ERROR_HEADER, PINGS_HEADER, ROUTER_HEADER
from hotseat_spec.stored import NOT_STORED_CODES

_HOP_BY_HOP = (
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
)
_NOT_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_CONNECT_SECONDS = 3
# A server keeps an idle connection for at least 5 s, unless its owner says otherwise.
_KEEP_ALIVE_SECONDS = 4
_BUFFER_BYTES = 16 << 10
_MAX_REFUSAL_BYTES = 1 << 20
MAX_HEADER_BYTES = 64 << 10
# A server of the first release has no header for an error's code, and Kobold's body has no field for it.
_RELEASED_WORDS = {b"The server is full": "queue_full", b"is not served here": "model_not_found"}


class Fault(StrEnum):
    UNREACHABLE = "unreachable"
    BROKEN = "broken"
    """The pod may have had the request, and then closed the connection or fell silent."""
    UNAVAILABLE = "unavailable"
    QUEUE_FULL = "queue_full"
    NOT_FOUND = "not_found"
    NOT_STORED = "not_stored"
    UNAUTHORIZED = "unauthorized"
    """Pods learn of a new key at different times."""


@dataclass(frozen=True)
class Miss:
    """A pod did not take a request, and the client has been sent nothing."""

    fault: Fault
    answer: web.Response | None = None
    """What the pod said, for when no other does better."""


def make_session(*, keeps_alive: bool) -> aiohttp.ClientSession:
    """It adds nothing to a request, and changes nothing in an answer."""
    keep_alive = _KEEP_ALIVE_SECONDS if keeps_alive else None
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not keeps_alive, keepalive_timeout=keep_alive),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        read_bufsize=_BUFFER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )


@dataclass(frozen=True)
class Upstream:
    pooled: aiohttp.ClientSession
    fresh: aiohttp.ClientSession
    """It opens a new connection for each request."""
    bodies: Bodies

    async def relay(
        self, call: Call, pod: Pod, on_success: Callable[[], None] = lambda: None
    ) -> web.StreamResponse | Miss:
        """Passes each piece of the answer on as it comes, and reads no faster than the client does."""
        response = None
        try:
            async with self._exchange(call, pod) as answer:
                if not answer.ok and 0 < (answer.content_length or 0) <= _MAX_REFUSAL_BYTES:
                    return _judge(call, _whole(answer, content := await answer.read()), content)
                # A server sends the head with the first piece. Until that is here, another pod can still be tried.
                piece = await answer.content.readany()
                self.bodies.release(call.body)
                call.marks = []
                if answer.ok:
                    on_success()
                pinged = call.stop_pings()
                is_whole = answer.content.at_eof() and answer.content_length is not None
                if is_whole or (pinged is not None and not answer.ok):
                    return _whole(answer, piece)
                response = _stream(call, answer) if pinged is None else pinged
                await response.prepare(call.request)
                read, write = answer.content.readany, response.write
                while piece:
                    await write(piece)
                    piece = await read()
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            if response is None:
                return _miss(pod, error)
            _break_off(call)
        finally:
            call.body.sent_at = None
        return response

    async def fetch(self, call: Call, pod: Pod) -> web.Response | Miss:
        """The whole answer, for one that the router must read."""
        try:
            async with self._exchange(call, pod) as answer:
                return _whole(answer, await answer.read())
        except (aiohttp.ClientError, ConnectionError, TimeoutError) as error:
            return _miss(pod, error)
        finally:
            call.body.sent_at = None

    @contextlib.asynccontextmanager
    async def _exchange(self, call: Call, pod: Pod) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving it before the answer's end closes the connection, which aborts the request in the pod."""
        with Forwarding(call, pod) as span:
            async with pod.watched():
                span.answer = answer = await self._send(call, pod, _request_headers(call, span.traceparent))
                async with answer:
                    yield answer

    async def _send(self, call: Call, pod: Pod, headers: CIMultiDict[str]) -> aiohttp.ClientResponse:
        method, url = call.request.method, URL(pod.url + call.request.rel_url.raw_path_qs, encoded=True)

        async def send(session: aiohttp.ClientSession) -> aiohttp.ClientResponse:
            return await session.request(method, url, headers=headers, data=call.body.payload(), allow_redirects=False)

        try:
            return await send(self.pooled)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError) as error:
            # The pod may have closed the idle connection just as it was used.
            if not isinstance(error, _NOT_SENT) and not call.body.is_dropped:
                # If it takes no new one, it may have died of this request, which must count against the request.
                with contextlib.suppress(*_NOT_SENT):
                    return await send(self.fresh)
            raise


def _request_headers(call: Call, traceparent: str | None) -> CIMultiDict[str]:
    headers = _end_to_end(call.request.headers)
    for name in ("expect", ROUTER_HEADER):
        headers.popall(name, None)
    headers[CLIENT_HEADER] = call.address
    # A server that is too old to read the header above tells Kobold's callers apart by this one.
    headers.setdefault("x-forwarded-for", call.address)
    if call.body.size:
        headers["content-length"] = str(call.body.size)
    if traceparent:
        headers["traceparent"] = traceparent
    if call.pings:
        # A ping sends the client a head that the pod's answer must then fit.
        headers.update({PINGS_HEADER: "1", "x-request-id": call.id, "accept-encoding": "identity"})
    return headers


def _stream(call: Call, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers=_end_to_end(answer.headers))
    if call.should_close():
        response.force_close()
    return response


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in (*_HOP_BY_HOP, *",".join(headers.getall("connection", ())).split(",")):
        kept.popall(name.strip(), None)
    return kept


def _whole(answer: aiohttp.ClientResponse, content: bytes) -> web.Response:
    return web.Response(status=answer.status, headers=_end_to_end(answer.headers), body=content or None)


def _judge(call: Call, response: web.Response, content: bytes) -> web.Response | Miss:
    by_words = (code for words, code in _RELEASED_WORDS.items() if words in content)
    code = response.headers.get(ERROR_HEADER) or next(by_words, None)
    # A request that has seen two engines die might take the next pod's too.
    if response.status == 503 and code != DIED_TWICE:
        return Miss(Fault.UNAVAILABLE, response)
    if response.status == 429 and code == "queue_full":
        return Miss(Fault.QUEUE_FULL, response)
    if response.status == 404 and code == "model_not_found":
        return Miss(Fault.NOT_FOUND, response)
    if call.stored and code in NOT_STORED_CODES.values():
        return Miss(Fault.NOT_STORED, response)
    if response.status == 401 and call.key is not None:
        return Miss(Fault.UNAUTHORIZED, response)
    return response


def _miss(pod: Pod, error: Exception) -> Miss:
    pod.poll_now.set()
    return Miss(Fault.UNREACHABLE if isinstance(error, _NOT_SENT) else Fault.BROKEN)


def _break_off(call: Call) -> None:
    """Closes the client's connection with no last chunk, so that the answer cannot pass for a whole one."""
    if (transport := call.request.transport) is None or transport.is_closing():
        raise ConnectionResetError
    call.is_broken = True
    if call.request.version < aiohttp.HttpVersion11:
        # HTTP/1.0 has no chunks, and only a reset tells its client.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.close()
