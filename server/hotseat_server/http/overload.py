"""Keeps the server responsive under a flood. Probes pass by all of this, and so never wait for the API."""

import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hotseat_server.http.access import ErrorResponder, Keys
from hotseat_server.http.errors import ApiError
from hotseat_server.http.pacer import Pacer
from hotseat_server.http.record import PROBE_PATHS, RequestRecord
from hotseat_server.http.timeouts import AwakeTimeout

_DISCARD_SECONDS = 0.25


class LimitLoad:
    """Middleware that refuses requests past `max_requests`, and paces the others.

    A request is paced wherever thousands may wake at once: when it arrives, when its body ends or its client leaves,
    and when it starts to answer. The pipeline also paces it once it has a model.
    """

    def __init__(self, app: ASGIApp, keys: Keys, max_requests: int, error_response: ErrorResponder) -> None:
        self._app = app
        self._keys = keys
        self._max_requests = max_requests
        self._error_response = error_response
        self._num_requests = 0
        self._pacer = Pacer()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = RequestRecord.of(scope)
        if record.path in PROBE_PATHS:
            return await self._app(scope, receive, send)
        # The owner's middleware may yet change the key, so this says who waits and not who gets in.
        self._keys.identify(record, record.headers)
        record.pacer = self._pacer
        # An admin can still switch the model of a server that is full.
        if self._num_requests >= self._max_requests and not record.is_admin:
            return await self._refuse(scope, receive, send)

        async def paced_receive() -> Message:
            message = await receive()
            if not message.get("more_body"):
                await record.pace()
            return message

        async def paced_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                await record.pace()
            await send(message)

        self._num_requests += 1
        try:
            await record.pace()
            return await self._app(scope, paced_receive, paced_send)
        finally:
            self._num_requests -= 1

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Closing a socket that has unread data resets the connection, and the client might not see the answer.
        with contextlib.suppress(TimeoutError):
            async with AwakeTimeout(_DISCARD_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        problem = f"The server is full: its limit on open files allows {self._max_requests} requests at once."
        response = self._error_response(ApiError(503, problem, code="too_many_connections"), scope)
        response.headers["Connection"] = "close"
        await response(scope, receive, send)
