"""An OTLP/HTTP collector on a loopback port, which decodes the real protobuf."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TRACE_ID, PARENT_ID = "ab" * 16, "cd" * 8
CALLER = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=value"}


@dataclass
class Span:
    name: str
    service: str
    trace_id: str
    id: str
    parent_id: str
    state: str
    start: float
    end: float
    is_error: bool
    attributes: dict


def _value(value):
    kind = value.WhichOneof("value")
    return list(map(_value, value.array_value.values)) if kind == "array_value" else getattr(value, kind)


def _attributes(owner):
    return {each.key: _value(each.value) for each in owner.attributes}


def _spans(content):
    for group in ExportTraceServiceRequest.FromString(content).resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield Span(
                name=span.name,
                service=_attributes(group.resource)["service.name"],
                trace_id=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent_id=span.parent_span_id.hex(),
                state=span.trace_state,
                start=span.start_time_unix_nano / 1e9,
                end=span.end_time_unix_nano / 1e9,
                is_error=span.status.code == span.status.STATUS_CODE_ERROR,
                attributes=_attributes(span),
            )


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        content, collector = self.rfile.read(int(self.headers["content-length"])), self.server
        collector.posts.append((self.path, self.headers, content))
        collector.is_awake.wait()
        collector.spans += list(_spans(content))
        self.send_response(collector.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.spans, self.status = [], [], 200
        self.is_awake = threading.Event()
        self.is_awake.set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.is_awake.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A sender may have exited while this one slept."""

    def children(self, parent_id):
        return sorted((span for span in self.spans if span.parent_id == parent_id), key=lambda span: span.start)

    def has_bytes(self, text):
        return any(text in content for _, _, content in self.posts)
