"""A real listener on a real socket, with short deadlines, and clients that stall at each point."""

import asyncio
import contextlib
import logging
import select
import socket
import ssl
import struct
import threading
import time
from types import SimpleNamespace

import pytest
import trustme
import uvloop
from fastapi import APIRouter, Request, Response

from hotseat_server.apis.app import make_app
from hotseat_server.http import body, connections, listener
from hotseat_server.http.reply import EventStream, Reply, sse_frame
from hotseat_server.http.timeouts import AwakeTimeout
from hotseat_spec.settings import ServerSettings
from tests.support.server import wait_for

LARGE = 4 << 20
router = APIRouter()


@router.get("/bytes/{count}")
async def get_bytes(count: int):
    return Response(b"x" * count)


@router.get("/slow")
async def slow():
    await asyncio.sleep(0.6)


@router.get("/stream")
async def stream():
    async def events():
        while True:
            yield {"text": "x" * 1000}
            await asyncio.sleep(0)

    return Reply(events(), EventStream(frame=sse_frame, frame_error=lambda error: b"error"), 0.1)


@router.post("/upload")
async def upload(request: Request):
    return len(await body.read_body(request))


@router.post("/raw")
async def raw(request: Request):
    """Reads as an owner's middleware would, with no timeout of its own."""
    await request.body()


@pytest.fixture(scope="module")
def tls():
    authority, server, client = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    return SimpleNamespace(server=server, client=client)


class Running:
    def __init__(self, stack, tls=None, max_connections=64, **settings):
        settings = ServerSettings(**{"timeout_keep_alive": 0.2, "send_timeout": 0.1} | settings)
        self._stack, self._tls = stack, tls
        self.listener = listener.Listener(
            make_app([router]), lambda: settings, max_connections=max_connections, tls=tls and tls.server
        )
        listening = socket.create_server(("127.0.0.1", 0))
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 << 10)
        self._address = listening.getsockname()
        self._thread = threading.Thread(target=uvloop.run, args=(self.listener.listen(listening),), daemon=True)
        self._thread.start()
        stack.callback(self.stop)

    def stop(self):
        self.listener.should_exit = True
        self._thread.join(20)
        assert not self._thread.is_alive()

    def connect(self, sent=b"", shakes_hands=True):
        client = self._stack.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 << 10)
        client.settimeout(20)
        client.connect(self._address)
        if self._tls and shakes_hands:
            client = self._stack.enter_context(self._tls.client.wrap_socket(client, server_hostname="127.0.0.1"))
        client.sendall(sent)
        return client

    def wait_until_none_is_open(self):
        wait_for(lambda: not self.listener._connections and not self.listener.server_state.tasks, 20)


@pytest.fixture
def start(monkeypatch, caplog):
    monkeypatch.setattr(listener, "_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(listener, "_LINGER_SECONDS", 0.05)
    monkeypatch.setattr(connections, "_GRACE_SECONDS", 0.3)
    for module in (body, connections):
        monkeypatch.setattr(module, "BODY_SECONDS", 0.3)
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **keywords: Running(stack, *arguments, **keywords)
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING] == []


def get(path, last=False):
    return f"GET {path} HTTP/1.1\r\n{'Connection: close' if last else 'Host: x'}\r\n\r\n".encode()


def post(path, length):
    return f"POST {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n".encode()


def never_read(server):
    requests = (get(f"/bytes/{LARGE}"), get("/bytes/150000", last=True), get("/stream"), get("/bytes/9000") * 200)
    clients = [server.connect(request) for request in requests]
    for client in clients:
        assert client.recv(1) == b"H"
    return clients


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_client_that_stops_sending_is_closed(start, tls, has_tls):
    server = start(tls if has_tls else None)
    silent = [server.connect(sent) for sent in (b"", b"GET /by", post("/raw", 9) + b"half")]
    if has_tls:
        silent += [server.connect(sent, shakes_hands=False) for sent in (b"", b"\x16\x03\x01\x02\x00\x01")]
    half_body = server.connect(post("/upload", 9) + b"half")
    assert [client.recv(100) for client in silent] == [b""] * len(silent)
    assert half_body.makefile("rb").read().startswith(b"HTTP/1.1 408")
    server.wait_until_none_is_open()


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_client_that_resets_at_once_leaves_nothing(start, tls, has_tls):
    server = start(tls if has_tls else None)
    for sent in (b"", get("/stream")) * 20:
        with server.connect(sent, shakes_hands=False) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert server.connect(get("/bytes/1", last=True)).makefile("rb").read().endswith(b"x")
    server.wait_until_none_is_open()


def test_a_body_cannot_trickle_for_ever(start):
    client = start().connect(post("/upload", 1000))
    while not select.select([client], [], [], 0.02)[0]:
        client.sendall(b"a")
    assert client.recv(12) == b"HTTP/1.1 408"


def test_a_head_cannot_trickle_for_ever(start):
    client = start().connect(b"GET /bytes/1 HTTP/1.1\r\nLong: ")

    def trickle():
        for _ in range(1000):
            client.sendall(b"a")
            time.sleep(0.02)

    with pytest.raises(ConnectionError):
        trickle()


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_client_that_never_reads_is_reset(start, tls, has_tls):
    server = start(tls if has_tls else None)
    clients = never_read(server)
    server.wait_until_none_is_open()
    for client in clients:
        wait_for(lambda client=client: client.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), 20)


@pytest.mark.parametrize("has_tls", [False, True])
def test_what_is_slow_but_advances_is_not_cut(start, tls, has_tls):
    server = start(tls if has_tls else None)
    waiting, uploading = server.connect(get("/slow", last=True)), server.connect(post("/upload", 40 << 10))
    with server.connect(get(f"/bytes/{LARGE}", last=True)).makefile("rb") as downloading:
        received = b""
        for _ in range(40):
            uploading.sendall(b"a" * 1024)
            received += downloading.read(LARGE // 40)
            time.sleep(0.025)
        assert (received + downloading.read()).endswith(b"\r\n\r\n" + b"x" * LARGE)
    assert [client.recv(12) for client in (waiting, uploading)] == [b"HTTP/1.1 200"] * 2


def test_a_send_timeout_of_0_is_never(start):
    client = start(send_timeout=0).connect(get(f"/bytes/{LARGE}", last=True))
    time.sleep(0.7)
    assert client.makefile("rb").read().endswith(b"x" * LARGE)


def test_a_suspended_machine_cuts_off_no_client(start):
    server = start()
    reading = server.connect(get(f"/bytes/{LARGE}", last=True))
    assert reading.recv(1) == b"H"
    awake = threading.Event()
    loop = next(iter(server.listener._connections)).loop
    loop.call_soon_threadsafe(lambda: (time.sleep(0.7), awake.set()))
    awake.wait()
    time.sleep(0.05)
    assert reading.makefile("rb").read().endswith(b"x" * LARGE)


def test_a_clients_timeout_counts_a_suspension_as_one_second():
    async def run():
        loop = asyncio.get_running_loop()
        async with AwakeTimeout(30):
            loop.time = lambda: time.monotonic() + 3600
            await asyncio.sleep(0.01)

    asyncio.run(run())


@pytest.mark.parametrize("has_tls", [False, True])
def test_stalled_clients_do_not_delay_a_shutdown(start, tls, has_tls):
    server = start(tls if has_tls else None, send_timeout=600, timeout_keep_alive=600)
    server.connect(shakes_hands=False)
    server.connect(b"GET /by")
    server.connect(post("/raw", 9))
    never_read(server)
    server.stop()


def test_a_full_listener_closes_idle_connections_and_no_others(start):
    server = start(max_connections=4, timeout_keep_alive=600, send_timeout=600)
    busy = server.connect(get(f"/bytes/{LARGE}", last=True))
    idle = [server.connect() for _ in range(20)]
    assert server.connect(get("/bytes/1")).recv(12) == b"HTTP/1.1 200"
    assert (idle[0].recv(1), len(server.listener._connections) <= 4) == (b"", True)
    assert busy.makefile("rb").read().endswith(b"x" * LARGE)
