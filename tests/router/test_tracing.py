"""The router's spans, and turning tracing on and off, which a server does with the same code."""

import asyncio
import logging

import pytest

from hotseat_tracing import switch
from hotseat_tracing.switch import choose_endpoint
from tests.operator.routed_world import RoutedWorld
from tests.router.stage import CHAT, refusal, staged, status_of, until
from tests.support.collector import CALLER, PARENT_ID, TRACE_ID, Collector


@pytest.fixture
def collector(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(switch, "POLL_SECONDS", 0.005)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "5")
    with Collector() as collector:
        yield collector


async def turn_on(stage, collector, caplog, *pods):
    await stage.route(*pods, server={"otlpTracesEndpoint": collector.url.replace("//", "//me:secret@")})
    await until(lambda: "Sending spans to" in caplog.text)


@staged
async def test_a_trace_goes_through_holds_and_retries(stage, collector, caplog, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=blue")
    await stage.start(keys=["the-key"])
    await turn_on(stage, collector, caplog)
    full, free = await stage.pod("full"), await stage.pod("free", status_of(a="Parked"))
    request = stage.post_soon(headers=CALLER | {"x-api-key": "the-key"}, model="a", prompt="private")

    async def refuse(request):
        await stage.route(full, free)
        await stage.polled(free)
        return await refusal(429, "Full.", "queue_full")(request)

    full.answer = refuse
    await stage.until_status(held=1)
    await stage.route(full)
    assert await request == (200, {"pod": "free"})
    (own,) = await until(lambda: collector.children(PARENT_ID))
    held, first, second = collector.children(own.id)
    assert (own.name, own.service, own.trace_id, own.is_error) == (f"POST {CHAT}", "hotseat-router", TRACE_ID, False)
    assert own.attributes["hotseat.latency.time_held"] == pytest.approx(held.end - held.start, abs=1e-5)
    assert own.start <= held.start < held.end <= first.start < first.end <= second.start < second.end <= own.end
    assert [(each.attributes["hotseat.pod"], each.attributes.get("error.type")) for each in (first, second)] == [
        ("full", "queue_full"),
        ("free", None),
    ]
    sent = free.seen[0][0].headers
    assert (sent["traceparent"], sent["tracestate"]) == (f"00-{TRACE_ID}-{second.id}-01", CALLER["tracestate"])
    path, headers, _ = collector.posts[0]
    assert (path, headers["x-tenant"]) == ("/v1/traces", "blue") and "secret" not in caplog.text
    assert not collector.has_bytes(b"private") and not collector.has_bytes(b"the-key")

    await stage.route(free, server={})
    await until(lambda: "Tracing is off" in caplog.text)
    await stage.post(headers=CALLER | {"x-api-key": "the-key"})
    assert free.seen[-1][0].headers["traceparent"] == CALLER["traceparent"]


@staged
async def test_errors_and_aborts_are_marked_and_the_callers_sampling_holds(stage, collector, caplog):
    await stage.start()
    await turn_on(stage, collector, caplog)
    await stage.get("/ready")
    await stage.post(headers={"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-00"}, model="unsampled")
    await stage.post(headers={"traceparent": "nonsense"}, model="x" * 9000)
    await stage.post(headers=CALLER | {"tracestate": "a client's text"}, model="nope")
    request = stage.post_soon()
    await stage.until_status(held=1)
    request.cancel()
    await until(lambda: len(collector.spans) == 4)
    assert [(span.is_error, span.attributes.get("error.type")) for span in collector.spans] == [
        *[(True, "model_not_found")] * 2,
        (False, None),
        (True, "aborted"),
    ]
    assert len(collector.spans[0].attributes["gen_ai.request.model"]) == 200 and "client's" not in caplog.text


@staged
async def test_a_collector_that_fails_or_hangs_delays_nothing_and_floods_no_log(stage, collector, caplog, monkeypatch):
    monkeypatch.setattr(switch, "FLUSH_SECONDS", 0.01)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    await stage.start()
    await turn_on(stage, collector, caplog, await stage.pod("p"))
    collector.status = 400
    for number in range(1, 4):
        await stage.post()
        await until(lambda: len(collector.spans) == 2 * number)  # noqa: B023
    collector.is_awake.clear()
    posts = len(collector.posts)
    await stage.post()
    await until(lambda: len(collector.posts) > posts)
    assert await stage.post() == (200, {"pod": "p"}) and (await stage.status())["ready"]
    for _ in range(2):
        stage.signals.put_nowait(None)
    await asyncio.wait_for(asyncio.shield(stage.running), 20)
    assert caplog.text.count("Spans may be lost") == 1


@staged
async def test_variables_that_cannot_be_used_stop_only_tracing(stage, collector, caplog, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    await stage.start(await stage.pod("p"))
    assert await stage.post() == (200, {"pod": "p"})
    assert caplog.text.count("ask for grpc, and only http/protobuf is supported") == 1


@pytest.mark.parametrize(
    ("setting", "variables", "endpoint"),
    [
        (None, {"SERVICE_NAME": "x"}, None),
        ("http://c/own", {"EXPORTER_OTLP_ENDPOINT": "http://d", "EXPORTER_OTLP_PROTOCOL": "grpc"}, "http://c/own"),
        (None, {"EXPORTER_OTLP_ENDPOINT": "http://d/base/"}, "http://d/base/v1/traces"),
        (None, {"EXPORTER_OTLP_ENDPOINT": "http://d", "EXPORTER_OTLP_TRACES_ENDPOINT": "http://e"}, "http://e"),
        ("http://c", {"SDK_DISABLED": "TRUE"}, None),
        ("http://c", {"TRACES_EXPORTER": "none"}, None),
    ],
)
def test_the_endpoint(setting, variables, endpoint):
    assert choose_endpoint(setting, {f"OTEL_{name}": value for name, value in variables.items()}) == endpoint


def test_an_edit_reaches_the_routers_in_their_routes():
    world = RoutedWorld.settled(router={"replicas": 1})
    before = world.router_pod
    world.edit(server={"otlpTracesEndpoint": "http://collector:4318"})
    assert (world.routes.server.otlp_traces_endpoint, world.router_pod) == ("http://collector:4318", before)


def test_routers_get_the_servers_variables_for_tracing_and_no_others():
    values = {"NODE": "n", "HF_TOKEN": "t", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://$(NODE)", "OTEL_SERVICE_NAME": "s"}
    env = [{"name": name, "value": value} for name, value in values.items()]
    world = RoutedWorld.settled(router={"replicas": 1}, pod={"env": env})
    assert world.router_pod["containers"][0]["env"] == [env[0], env[2]]
