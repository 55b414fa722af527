"""A request's spans: its own, one for each time that it was held, and one for each pod that it was sent to."""

import asyncio
import time

from aiohttp import ClientResponse

from hotseat_router import paths
from hotseat_router.call import Call
from hotseat_router.fleet import Pod
from hotseat_spec.paths import ERROR_HEADER
from hotseat_tracing.switch import Tracing

_ABORTED = "aborted"


def start_request(call: Call, tracing: Tracing) -> None:
    request = call.request
    if tracing.tracer and request.method != "OPTIONS" and not paths.is_routine(call.path):
        name = f"{request.method} {call.path}" if call.path in paths.MODEL_PATHS else request.method
        call.span = tracing.tracer.start(name, request.method, call.path, request.headers, time.monotonic())


def end_request(call: Call, sent_status: int | None) -> None:
    """There is no status if the client left before the answer was complete."""
    if call.span is None:
        return
    call.end_hold()
    for start, end in call.holds:
        call.span.child("held", start).end(at=end)
    # The server's span has the operation and the tokens. Were they here too, a back end would count them twice.
    attributes = {
        "http.response.status_code": sent_status,
        "gen_ai.request.model": call.model,
        "hotseat.latency.time_held": sum(end - start for start, end in call.holds) if call.holds else None,
    }
    call.span.end(attributes, "broken" if call.is_broken else _ABORTED if sent_status is None else call.error)


class Forwarding:
    """The span of one exchange with a pod, which is the parent of the pod's own."""

    def __init__(self, call: Call, pod: Pod) -> None:
        self.answer: ClientResponse | None = None
        self._span = call.span and call.span.child("forward", time.monotonic(), is_call=True)
        self.traceparent = self._span.traceparent if self._span else None
        self._pod = pod

    def __enter__(self) -> "Forwarding":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._span is None:
            return
        answer, endpoint = self.answer, self._pod.endpoint
        error = None if answer is None or answer.ok else answer.headers.get(ERROR_HEADER, str(answer.status))
        if kind is not None:
            error = _ABORTED if kind is asyncio.CancelledError else kind.__name__
        attributes = {"server.address": endpoint.address, "server.port": endpoint.port, "hotseat.pod": endpoint.name}
        self._span.end(attributes | {"http.response.status_code": answer and answer.status}, error)
