"""Probes answer, and a switch works, through thousands of connections. `-rP` shows the probes' latencies."""

import asyncio
import json
import os
import resource
import select
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import aiohttp
import httpx
import psutil
import pytest

from hotseat_server.http.descriptors import raise_descriptor_limit
from tests.support.server import Server, wait_for

BURST = 2000
PATHS = ("/health", "/ready", "/status", "/metrics")
# Probes are meant to answer within 1 s. This limit leaves room for a busy machine. The first test also counts the
# answers that come before a probe's, which does not depend on speed.
PROBE_SECONDS = 5
PROBER = """
import select, socket, sys, time
while not select.select([sys.stdin], [], [], 0.02)[0]:
    for path in sys.argv[2:]:
        began = time.monotonic()
        with socket.create_connection(("127.0.0.1", int(sys.argv[1])), 60) as connection:
            connection.sendall(f"GET {path} HTTP/1.1\\r\\nConnection: close\\r\\n\\r\\n".encode())
            print(connection.makefile("rb").read().split()[1].decode(), time.monotonic() - began)
"""


@contextmanager
def started(folder, model, soft, hard):
    raise_descriptor_limit()
    arguments = (model, "--status-port", 0, "--admin-key", "root", "--cpu-threads", 1, "--strategy", "Replace")
    limits = ("--max-num-seqs", 64, "--max-held-requests", BURST)
    prefix = ("prlimit", f"--nofile={soft}:{hard}")
    with Server(folder, *arguments, *limits, key="root", prefix=prefix) as server:
        server.settled()
        status_port = int(server.wait_for_log(r"Probes: \S+:(\d+)/health")[1])
        server.ports = {"API": server.http.base_url.port, "status": status_port}
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def roomy(tmp_path_factory, tiny):
    with started(tmp_path_factory.mktemp("roomy"), tiny, 1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(tmp_path_factory, tiny):
    with started(tmp_path_factory.mktemp("cramped"), tiny, 1024, 1024) as server:
        yield server


@contextmanager
def probed(server, title):
    """Probes both ports, each on a new connection as a kubelet does, from processes that the load does not slow."""
    probers = {
        name: subprocess.Popen(
            [sys.executable, "-c", PROBER, str(port), *PATHS], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        for name, port in server.ports.items()
    }
    try:
        time.sleep(0.5)
        yield
    finally:
        outputs = {name: prober.communicate()[0].split() for name, prober in probers.items()}
    for name, output in outputs.items():
        slowest = max(map(float, output[1::2]))
        load = f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores"
        print(f"{title}: the slowest of {len(output) // 2} probes on the {name} port took {slowest:.2f} s, {load}")
        assert (probers[name].returncode, set(output[::2])) == (0, {"200"})
        assert slowest < PROBE_SECONDS


def post(path="/v1/completions", **fields):
    body = json.dumps({"prompt": "Hello", "max_tokens": 2, "ignore_eos": True} | fields).encode()
    return f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


@contextmanager
def connected(port, count, request=b""):
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 90)) for _ in range(count)]
        for connection in connections:
            connection.sendall(request)
        yield connections


def statuses(connections):
    """A reset, or an end with no answer, fails here."""
    return Counter(int(each.makefile("rb").read().split()[1]) for each in connections)


@contextmanager
def stopped(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def switch(server, model):
    return server.http.post("/v1/model/load", json={"model": str(model)})


def test_a_probe_overtakes_a_burst(roomy):
    with probed(roomy, "A burst"), connected(roomy.ports["API"], BURST, post(stream=True)) as burst:
        assert statuses(burst) == {200: BURST}
    with ExitStack() as stack:
        with stopped(psutil.Process(roomy.process.pid)):
            burst = stack.enter_context(connected(roomy.ports["API"], BURST, post(temperature=-1)))
            last = stack.enter_context(connected(roomy.ports["API"], 1, b"GET /ready HTTP/1.1\r\n\r\n"))
        before = roomy.log.count("status=400")
        assert last[0].recv(12) == b"HTTP/1.1 200"
        assert roomy.log.count("status=400") - before < BURST / 2
        assert statuses(burst) == {400: BURST}


def test_held_requests_are_released_together(roomy, other_tiny):
    (engine,) = roomy.workers()
    with probed(roomy, "Released by a switch"), ExitStack() as stack:
        switching = threading.Thread(target=switch, args=(roomy, other_tiny))
        # The old engine cannot drain while it is stopped, so the gate holds what comes.
        with stopped(engine):
            running = stack.enter_context(connected(roomy.ports["API"], 1, post()))
            switching.start()
            roomy.wait_until(lambda status: status["phase"] == "Draining")
            held = stack.enter_context(connected(roomy.ports["API"], BURST, post()))
            wait_for(lambda: roomy.metric("hotseat_held_requests") == BURST)
        assert statuses(running + held) == {200: BURST + 1}
        switching.join()


def test_a_standby_is_replaced_among_many_connections_and_they_all_hang_up_together(roomy, tiny, other_tiny):
    # Whichever test came before, the switch below must start an engine.
    assert switch(roomy, other_tiny).is_success
    with probed(roomy, "Hanging up"):
        with connected(roomy.ports["API"], BURST, post()[:-1]):
            wait_for(lambda: psutil.Process(roomy.process.pid).num_fds() > BURST)
            roomy.standby().kill()
            assert switch(roomy, tiny).json() == {"status": "success"}
        wait_for(lambda: psutil.Process(roomy.process.pid).num_fds() < 100)


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [97] * 2_000_000}, {"prompt": "a b " * 250_000}, {"other": {str(n): [n] for n in range(400_000)}}],
    ids=["ids", "text", "objects"],
)
def test_huge_bodies(roomy, fields):
    body = json.dumps({"prompt": "a", "max_tokens": 1} | fields).encode()

    async def send_all():
        async with httpx.AsyncClient(base_url=roomy.url, timeout=120, trust_env=False) as client:
            return await asyncio.gather(*(client.post("/v1/completions", content=body) for _ in range(12)))

    with probed(roomy, "Huge bodies"):
        assert {response.status_code for response in asyncio.run(send_all())} <= {200, 400}


def test_requests_lose_their_engine_together(roomy):
    (engine,) = roomy.workers()
    with probed(roomy, "An engine dies"), ExitStack() as stack:
        # The engine is killed before it takes a step, so all the requests run again on the next one.
        engine.suspend()
        stack.callback(lambda: engine.is_running() and engine.kill())
        waiting = stack.enter_context(connected(roomy.ports["API"], BURST, post()))
        wait_for(lambda: roomy.http.get("/api/extra/perf").json()["queue"] == BURST)
        engine.kill()
        assert statuses(waiting) == {200: BURST}


def test_a_real_client_past_the_hard_limit_sees_no_reset(cramped):
    async def stream(session):
        async with session.post("/v1/completions", json={"prompt": "a", "max_tokens": 8, "stream": True}) as response:
            await response.read()
            return response.status

    async def send_all():
        async with aiohttp.ClientSession(cramped.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(stream(session) for _ in range(BURST)))

    assert set(asyncio.run(send_all())) - {503} == {200}


def test_streams_past_the_hard_limit_get_a_503_and_a_switch_works(cramped, other_tiny):
    (engine,) = cramped.workers()
    before = cramped.log.count("error=too_many_connections")
    with probed(cramped, "Streams past the limit"), ExitStack() as stack:
        outcome = []
        switching = threading.Thread(target=lambda: outcome.append(switch(cramped, other_tiny).json()))
        with stopped(engine):
            streams = stack.enter_context(connected(cramped.ports["API"], BURST, post(stream=True)))
            wait_for(lambda: cramped.log.count("error=too_many_connections") - before >= BURST - 704)
            switching.start()
            cramped.wait_until(lambda status: status["phase"] == "Draining")
        assert statuses(streams) == {200: 704, 503: BURST - 704}
        switching.join()
        assert outcome == [{"status": "success"}]


@pytest.mark.parametrize("port", ["API", "status"])
@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\n\r\n"], ids=["nothing", "half", "used"])
def test_idle_connections_make_room(cramped, tiny, port, sent):
    with probed(cramped, f"Idle on the {port} port"), connected(cramped.ports[port], 1100, sent) as idle:
        # Some are closed long before their keep-alive would end. The kernel decides which ones the server sees first.
        closing = select.poll()
        for connection in idle:
            closing.register(connection, select.POLLRDHUP)
        assert closing.poll(30_000)
        # The kept-alive connection of `cramped.http` is idle too, so each request gets a new one.
        headers = {"x-api-key": "root"}
        assert httpx.post(
            f"{cramped.url}/v1/model/load", json={"model": str(tiny)}, headers=headers, timeout=60
        ).is_success
        assert httpx.post(f"{cramped.url}/v1/completions", json={"prompt": "a"}, timeout=60).is_success


def test_sigterm_does_not_wait_for_clients_that_never_read(tmp_path, tiny):
    with Server(tmp_path, tiny, "--cpu-threads", 1) as server:
        server.settled()
        fields = {"prompt": ["a"] * 8, "max_tokens": 120, "logprobs": 20}
        port = server.http.base_url.port
        with connected(port, 10, post(**fields, stream=True)), connected(port, 10, post(**fields)):
            wait_for(lambda: server.metric("vllm:generation_tokens_total") >= 20 * 8 * 120)
            began = time.monotonic()
            server.process.terminate()
            assert server.process.wait(20) == 0
            print(f"The exit took {time.monotonic() - began:.1f} s")
