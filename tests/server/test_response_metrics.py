"""A real server counts each response by its route and its true status."""

import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.server import wait_for

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": "Hi", "max_tokens": 30_000, "ignore_eos": True, "stream": True}


@contextmanager
def counted_once(server, route, status):
    def counts():
        name = "hotseat_responses_total"
        return server.metric(name, route=route, status=str(status)), server.metric(name)

    of_kind, in_all = counts()
    yield
    wait_for(lambda: counts()[1] > in_all)
    assert counts() == (of_kind + 1, in_all + 1)


@pytest.mark.parametrize(
    ("method", "path", "options", "route", "status"),
    [
        ("POST", COMPLETIONS, {"json": {"prompt": "Hi", "max_tokens": 1, "stream": True}}, COMPLETIONS, 200),
        ("POST", COMPLETIONS, {"content": "{"}, COMPLETIONS, 400),
        ("POST", COMPLETIONS, {"json": {"prompt": "Hi", "model": "made-up"}}, COMPLETIONS, 404),
        ("POST", "/v1/tokenize", {"json": {"prompt": "Hi"}}, "/v1/tokenize", 200),
        ("GET", "/v1/models/made-up", {}, "/v1/models/{name}", 404),
        ("GET", "/made-up", {}, "unmatched", 404),
    ],
)
def test_a_response_counts_under_its_routes_template(server, method, path, options, route, status):
    with counted_once(server, route, status):
        server.http.get("/ready")
        server.http.options(path)
        assert server.http.request(method, path, **options).status_code == status
    assert "made-up" not in server.http.get("/metrics").text


def test_a_refusal_before_the_router_counts_under_its_route(server):
    with counted_once(server, "/v1/model/unload", 401):
        assert server.http.delete("/v1/model/unload", headers={"Authorization": "Bearer no"}).status_code == 401


def test_a_failure_has_a_series_before_it_happens(server):
    assert 'route="/api/latest/generate",status="500"} 0.0' in server.http.get("/metrics").text


def test_a_client_that_hangs_up_counts_as_499(server):
    with counted_once(server, COMPLETIONS, 499), server.http.stream("POST", COMPLETIONS, json=ENDLESS) as stream:
        next(stream.iter_lines())
    address = (server.http.base_url.host, server.http.base_url.port)
    with counted_once(server, COMPLETIONS, 499), socket.create_connection(address) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")


def test_a_request_counts_as_waiting_before_it_reaches_the_engine(server):
    def is_seen_waiting():
        # A process must start to refuse each new pattern, and the engine never gets the request.
        refused, seen = pool.submit(server.complete, guided_regex=f"({next(numbers)}"), False
        while not refused.done():
            seen = seen or server.metric("vllm:num_requests_waiting") == 1
        assert refused.result().status_code == 400
        return seen

    numbers = itertools.count()
    with ThreadPoolExecutor(1) as pool:
        wait_for(is_seen_waiting, seconds=30)
    assert server.metric("vllm:num_requests_waiting") == 0


def test_a_frozen_engine_shows_and_its_stream_counts_as_a_failure_of_its_revision(server):
    revision = server.status()["serving"]["id"]
    with counted_once(server, COMPLETIONS, 503), server.http.stream("POST", COMPLETIONS, json=ENDLESS) as stream:
        lines = stream.iter_lines()
        next(lines)
        (engine,) = server.workers()
        try:
            engine.suspend()
            wait_for(lambda: server.metric("hotseat_engine_stalled_seconds") > 0.3)
            assert server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") == 1
        finally:
            engine.kill()
        assert (stream.status_code, "engine_gone" in "".join(lines)) == (200, True)
    assert server.metric("hotseat_revision_responses_total", model_name="chat", revision=revision, status="503") == 1
