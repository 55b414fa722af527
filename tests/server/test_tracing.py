"""A server's spans, on fake engines and a simulated clock, as a real collector gets them."""

import itertools
import time
from types import SimpleNamespace

import httpx
import pytest

from hotseat_server.apis.app import make_api
from hotseat_server.http.access import Keys
from hotseat_server.metrics.traces import with_traces
from hotseat_spec.manifest import SpecError, parse_spec
from hotseat_spec.paths import ERROR_HEADER
from hotseat_spec.settings import ServerSettings
from hotseat_tracing.switch import Tracing
from hotseat_tracing.tracer import Tracer
from tests.server.test_rerun import CHAT, COMPLETE, EMBEDDER, HI, KOBOLD, PREFILL_SECONDS, TOKEN_SECONDS, A, B, Rig
from tests.server.test_rerun import models as models
from tests.support.collector import CALLER, PARENT_ID, TRACE_ID, Collector
from tests.support.fake_engine import SimulatedLoop, list_for

PRIVATE, KEY = "private words", "the-key"


class TracedRig(Rig):
    def __init__(self, loop, models, collector):
        super().__init__(loop, models)
        self.collector, self.tracing = collector, Tracing("hotseat")
        self.tracing.tracer = Tracer("hotseat", collector.url)
        self.pipeline.settings = lambda: ServerSettings(log_prompts=True)
        app = with_traces(make_api(self.pipeline, [], Keys([KEY.encode()], [], None), [], 100), self.tracing)
        headers = CALLER | {"x-api-key": KEY}
        self._client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test", headers=headers)

    def get(self, path, **arguments):
        return self.wait(self._client.get(path, **arguments))

    def spans(self):
        """The requests' spans, each with the names of its children."""
        self.tracing.tracer.close()
        assert not self.collector.has_bytes(PRIVATE.encode()) and not self.collector.has_bytes(KEY.encode())
        own = [span for span in self.collector.spans if span.parent_id == PARENT_ID]
        return [(span, [each.name for each in self.collector.children(span.id)]) for span in own]


@pytest.fixture
def rig(models, monkeypatch):
    with SimulatedLoop() as loop, Collector() as collector:
        start = time.monotonic()
        clock = SimpleNamespace(monotonic=lambda: start + loop.time(), time=time.time)
        for module in ("generation.rerun", "metrics.requests"):
            monkeypatch.setattr(f"hotseat_server.{module}.time", clock)
        yield TracedRig(loop, models, collector)


def test_every_dialect_continues_the_trace_with_its_times(rig):
    rig.serve(A)
    chat = {"messages": [{"role": "user", "content": PRIVATE}]}
    asked = [
        (CHAT, "chat", chat),
        ("/v1/messages", "chat", chat),
        ("/v1/responses", "chat", {"prompt": None, "input": PRIVATE, "max_output_tokens": 20}),
        (COMPLETE, "text_completion", {"prompt": PRIVATE}),
        (KOBOLD, "text_completion", {"prompt": PRIVATE, "max_length": 20}),
    ]
    for stream, (path, _, body) in itertools.product((False, True), asked):
        assert rig.wait(rig.send(path, stream=stream, temperature=0.5, **body)).is_success
    for (path, operation, _), (span, phases) in zip(asked * 2, rig.spans(), strict=True):
        found = span.attributes
        assert (span.trace_id, span.state, span.is_error) == (TRACE_ID, CALLER["tracestate"], False)
        assert (span.name, found["http.route"]) == (f"{operation} {found['gen_ai.response.model']}", path)
        assert (found["gen_ai.usage.output_tokens"], found["gen_ai.response.finish_reasons"]) == (20, ["length"])
        assert found["gen_ai.usage.input_tokens"] >= len(PRIVATE) and phases == ["queue", "prefill", "decode"]
        assert (found["gen_ai.request.temperature"], found["gen_ai.request.max_tokens"]) == (0.5, 20)
        assert found["gen_ai.latency.time_in_model_prefill"] == pytest.approx(PREFILL_SECONDS + TOKEN_SECONDS)
        assert found["gen_ai.latency.time_in_model_decode"] == pytest.approx(19 * TOKEN_SECONDS)


def test_the_wait_for_a_model_is_held_time(rig):
    rig.host.assign(list_for("a", "b", sharing={"idleTimeout": 60, "hostMemory": 1}))
    rig.advance(200)
    assert rig.wait(rig.send(model="b", seed=2**64 - 1)).is_success
    ((span, phases),) = rig.spans()
    assert phases == ["held", "queue", "prefill", "decode"] and span.attributes["gen_ai.request.model"] == "b"
    held = rig.metric("hotseat_request_held_seconds_sum")
    assert span.attributes["hotseat.latency.time_held"] == pytest.approx(held) and held > 0


def test_embeddings_have_no_decode(rig):
    rig.serve(EMBEDDER)
    assert rig.wait(rig.send("/v1/embeddings", input=["a", "b"])).is_success
    ((span, phases),) = rig.spans()
    assert (span.attributes["gen_ai.operation.name"], phases) == ("embeddings", ["queue", "prefill"])


def test_errors_and_aborts_are_marked(rig):
    rig.serve(B)
    assert rig.get("/v1/models", headers={"x-api-key": PRIVATE}).headers[ERROR_HEADER] == "invalid_api_key"
    assert rig.wait(rig.send(KOBOLD, sampler_order=PRIVATE)).is_client_error
    assert rig.get("/api/extra/generate/check").is_success
    rig.send().cancel()
    rig.advance(1)
    stream = rig.send(CHAT, stream=True, **HI)
    rig.kill_after(PREFILL_SECONDS + 3 * TOKEN_SECONDS)
    assert rig.wait(stream).status_code == 200
    refused, invalid, (left, phases), (broken, _) = spans = rig.spans()
    assert all(span.is_error for span, _ in spans) and invalid[0].attributes["error.type"].startswith("4")
    assert (refused[0].name, refused[0].attributes["error.type"]) == ("GET /v1/models", "invalid_api_key")
    assert (left.attributes["error.type"], phases) == ("aborted", ["queue or prefill"])
    assert (broken.attributes["error.type"], broken.attributes["http.response.status_code"]) == ("engine_gone", 200)


def test_grpc_is_refused_by_name():
    with pytest.raises(SpecError, match=r"otlpTracesEndpoint.*not gRPC"):
        parse_spec({"model": {"source": A}, "server": {"otlpTracesEndpoint": "grpc://localhost:4317"}})
