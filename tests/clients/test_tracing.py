"""A trace through the router's command and a real server, and a collector that hangs."""

import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import yaml

from hotseat_spec.routing import Endpoint, ListedModel, Routes
from tests.support.collector import CALLER, PARENT_ID, Collector
from tests.support.embedders import MARCO
from tests.support.models import real
from tests.support.server import Server, wait_for

HI = [{"role": "user", "content": "private words"}]
REQUESTS = [
    ("/v1/chat/completions", {"model": "chat", "messages": HI, "max_tokens": 4, "stream": True}),
    ("/v1/messages", {"model": "chat", "messages": HI, "max_tokens": 4, "stream": True}),
    ("/v1/responses", {"model": "chat", "input": HI, "max_output_tokens": 16}),
    ("/v1/rerank", {"model": "ranker", "query": "private words", "documents": ["a", "b"]}),
]
# The first has each process list its imports.
VARIABLES = {"PYTHONPROFILEIMPORTTIME": "1", "OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}


def test_an_edit_turns_tracing_on_and_a_hung_collector_stops_no_shutdown(tmp_path, tiny, monkeypatch):
    spec_file, routes, log = tmp_path / "spec.yaml", tmp_path / "routes", tmp_path / "router.log"
    models = [{"name": "chat", "source": str(tiny)}, {"name": "ranker", "source": str(real(MARCO))}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        status_port = free.getsockname()[1]
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)

    def write_spec(**settings):
        top = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelServer", "metadata": {"name": "team"}}
        spec_file.write_text(yaml.safe_dump(top | {"spec": {"models": models, "server": settings}}))

    def write_routes(**settings):
        pod = Endpoint(name="one", address="127.0.0.1", port=httpx.URL(server.url).port, status_port=status_port)
        listed = [ListedModel(name=each["name"]) for each in models]
        routes.write_text(Routes(name="team", pods=[pod], models=listed, server=settings).to_json())

    write_spec()
    with ExitStack() as stack:
        collector = stack.enter_context(Collector())
        server = stack.enter_context(Server(tmp_path, "-f", spec_file, "--status-port", status_port))
        write_routes()
        command = [sys.executable, "-m", "hotseat_router", "--routes", routes, "--port=0", "--status-port=0"]
        router = subprocess.Popen(command, stderr=stack.enter_context(log.open("w")))
        stack.callback(router.kill)
        port = wait_for(lambda: re.search(r"API is on port (\d+)", log.read_text()))[1]
        wait_for(lambda: " answers at " in log.read_text())
        api = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=CALLER, timeout=90, trust_env=False)
        stack.enter_context(api)
        assert all(api.post(path, json=body).is_success for path, body in REQUESTS)
        assert "hotseat_tracing.switch" in log.read_text() and "opentelemetry" not in log.read_text()
        assert "hotseat_tracing.switch" in server.log and "opentelemetry.sdk" not in server.log

        for write in (write_spec, write_routes):
            write(otlpTracesEndpoint=collector.url)
        wait_for(lambda: "Sending spans to" in server.log and "Sending spans to" in log.read_text())
        answers = [api.post(path, json=body).raise_for_status() for path, body in REQUESTS]
        wait_for(lambda: sum("http.request.method" in span.attributes for span in collector.spans) == 2 * len(REQUESTS))
        for (path, body), routed in zip(REQUESTS, collector.children(PARENT_ID), strict=True):
            (forward,) = collector.children(routed.id)
            (served,) = collector.children(forward.id)
            operation, decodes = ("rerank", []) if "query" in body else ("chat", ["decode"])
            assert (routed.name, served.name) == (f"POST {path}", f"{operation} {body['model']}")
            phases = [each for each in collector.children(served.id) if each.name != "held"]
            assert [each.name for each in phases] == ["queue", "prefill", *decodes]
            assert served.start < phases[0].start <= phases[1].start < phases[-1].end < served.end
            assert served.attributes["gen_ai.usage.input_tokens"] > 0
        assert not collector.has_bytes(b"private")

        collector.is_awake.clear()
        posts, stored = len(collector.posts), answers[2].json()["id"]
        assert api.post("/v1/responses", json=REQUESTS[2][1] | {"previous_response_id": stored}).is_success
        wait_for(lambda: len(collector.posts) >= posts + 2)
        assert api.delete(f"/v1/responses/{stored}").is_success and server.http.get("/ready").is_success
        assert api.get(f"/v1/responses/{stored}").json() == server.http.get(f"/v1/responses/{stored}").json()
        for process in (router, server.process):
            process.terminate()
        # The SDK by itself would wait for 30 s.
        assert (router.wait(25), server.process.wait(5)) == (0, 0)
        assert "Traceback" not in server.log + log.read_text()
