"""All use of the OpenTelemetry SDK. Times are by time.monotonic."""

import logging
import math
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

logger = logging.getLogger(__name__)

Attributes = Mapping[str, object]

_QUIET_SECONDS = 60
_MAX_TEXT_LENGTH = 200
# W3C asks that this much be kept. Each span in the SDK's queue holds on to it.
_MAX_TRACESTATE_LENGTH = 512
_METHODS = ("DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT")
_PROPAGATOR = TraceContextTextMapPropagator()


class _SdkLog(logging.Handler):
    """Passes on one of the SDK's complaints a minute. It makes one for every retry and every span that it drops."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        # The rest of the library quotes the headers that it cannot read, which may be a client's or hold a secret.
        is_ours = record.name.startswith(("opentelemetry.exporter", "opentelemetry.sdk"))
        if is_ours and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            logger.warning("Spans may be lost: %s", record.getMessage())


class Span:
    def __init__(self, tracer: trace.Tracer, span: trace.Span, clock_offset: float) -> None:
        self._tracer, self._span, self._clock_offset = tracer, span, clock_offset

    @property
    def traceparent(self) -> str | None:
        """The header that makes another process's span a child of this one."""
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, trace.set_span_in_context(self._span))
        return headers.get("traceparent")

    def child(self, name: str, start: float, *, is_call: bool = False) -> "Span":
        kind = trace.SpanKind.CLIENT if is_call else trace.SpanKind.INTERNAL
        parent = trace.set_span_in_context(self._span)
        span = self._tracer.start_span(name, parent, kind, start_time=_nanoseconds(start + self._clock_offset))
        return Span(self._tracer, span, self._clock_offset)

    def end(self, attributes: Attributes | None = None, error: str | None = None, at: float | None = None) -> None:
        """`error` is a code. An error's message may quote the prompt."""
        if not self._span.is_recording():
            return
        self._span.set_attributes(_encodable({**(attributes or {}), "error.type": error}))
        if error:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end(_nanoseconds((time.monotonic() if at is None else at) + self._clock_offset))


class Tracer:
    def __init__(self, service: str, endpoint: str) -> None:
        library = logging.getLogger("opentelemetry")
        library.handlers, library.propagate = [_SdkLog()], False
        exporter = OTLPSpanExporter(endpoint)
        # The second detection lets OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES override the name.
        resource = Resource.create({SERVICE_NAME: service}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("hotseat")

    def start(self, name: str, method: str, path: str, headers: Mapping[str, str], arrived: float) -> Span:
        """The span of a request that has come in. It continues the trace that the headers name."""
        carrier = {"traceparent": headers.get("traceparent", "")}
        if 0 < len(state := headers.get("tracestate", "")) <= _MAX_TRACESTATE_LENGTH:
            carrier["tracestate"] = state
        attributes = {"http.request.method": method if method in _METHODS else "_OTHER", "url.path": path}
        # One reading of the wall clock serves a whole request, so its spans fit together even if that clock is set.
        offset = time.time() - time.monotonic()
        span = self._tracer.start_span(
            _text(name),
            _PROPAGATOR.extract(carrier, Context()),
            trace.SpanKind.SERVER,
            _encodable(attributes),
            start_time=_nanoseconds(arrived + offset),
        )
        return Span(self._tracer, span, offset)

    def close(self) -> None:
        self._provider.shutdown()


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


def _text(text: str) -> str:
    return text[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()


def _encodable(attributes: Attributes) -> dict[str, Any]:
    """Protobuf refuses a lone surrogate and a number beyond 64 bits, and one such value could lose a whole batch."""
    return {
        name: _text(value) if isinstance(value, str) else value
        for name, value in attributes.items()
        if value is not None and not (isinstance(value, int) and abs(value) >= 2**63)
    }
