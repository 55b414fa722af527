"""Requests and answers pass through unchanged."""

import asyncio
import gzip
import json

import aiohttp
import pytest
from aiohttp import web

from hotseat_router import bodies, listener
from tests.router.stage import CHAT, staged, status_of, until

POST = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\n{}"


def stream(*steps):
    """Each step is a piece to send, or something to await."""

    async def answer(request):
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        for step in steps:
            await (response.write(step) if isinstance(step, bytes) else step(request))
        return response

    return answer


@staged
async def test_only_hop_by_hop_headers_and_the_clients_address_differ(stage):
    await stage.start(pod := await stage.pod("p"), server={"rootPath": "/llm"})
    packed = gzip.compress(b"answer")

    async def answer(request):
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Content-Encoding", "gzip"), ("Location", "/x")]
        return web.Response(status=307, body=packed, headers=[*headers, ("Keep-Alive", "timeout=1")])

    pod.answer = answer
    head = (
        b"PATCH /llm/a%2Fb/../c?x=%20+&x=2 HTTP/1.1\r\nHost: outer\r\nX-Twice: 1\r\nX-Twice: 2\r\nX-Own: secret\r\n"
        b"Connection: close, x-own\r\nX-Hotseat-Client: 9.9.9.9\r\nTransfer-Encoding: chunked\r\n"
        b"X-Name: Zo\xc3\xab\r\n\r\n2\r\n\xff\x00\r\n0\r\n\r\n"
    )
    for _ in range(2):
        received = await (await stage.connect(head))[0].read()
    request, body = pod.seen[1]
    assert (request.method, request.raw_path, body) == ("PATCH", "/llm/a%2Fb/../c?x=%20+&x=2", b"\xff\x00")
    assert sorted((name.lower(), value) for name, value in request.raw_headers) == [
        (b"content-length", b"2"),
        (b"host", b"outer"),
        (b"x-forwarded-for", b"127.0.0.1"),
        (b"x-hotseat-client", b"127.0.0.1"),
        (b"x-name", b"Zo\xc3\xab"),
        (b"x-twice", b"1"),
        (b"x-twice", b"2"),
    ]
    assert received.startswith(b"HTTP/1.1 307") and received.endswith(b"\r\n\r\n" + packed)
    assert b"Set-Cookie: a=1\r\nSet-Cookie: b=2\r\n" in received and b"Keep-Alive" not in received


@staged
async def test_answers_with_no_body_keep_their_headers(stage):
    await stage.start(pod := await stage.pod("p"))
    assert (await stage.api.head("/version")).headers["Content-Length"] == str(len('{"pod": "p"}'))

    async def unchanged(request):
        return web.Response(status=304, headers={"ETag": '"x"'})

    pod.answer = unchanged
    response = await stage.api.get("/page/app.js")
    assert (response.status, response.headers["ETag"], await response.read()) == (304, '"x"', b"")


@staged
async def test_compressed_multipart_and_large_bodies_reach_their_models_pod(stage):
    other = await stage.pod("q", status_of(a="Unloaded", b="Loaded"))
    await stage.start(await stage.pod("p"), other)
    form = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nb\r\n--x--\r\n'
    large = json.dumps({"messages": [{"model": "a", "content": 'x"\\{' * 1_000_000}], "model": "b"}).encode()

    async def in_chunks():
        yield large

    for sent, data, headers in (
        (packed := gzip.compress(b'{"model": "b"}'), packed, {"Content-Encoding": "gzip"}),
        (form, form, {"Content-Type": "multipart/form-data; boundary=x"}),
        (large, large, {"Expect": "100-continue"}),
        (large, in_chunks(), {}),
    ):
        assert await (await stage.api.post("/v1/new", data=data, headers=headers)).json() == {"pod": "q"}
        assert other.seen.pop()[1] == sent
    assert (await stage.post(prompt="x" * (8 << 20)))[0] == 413
    large *= 2
    assert (await stage.api.post(CHAT, data=in_chunks())).status == 413


@staged
async def test_bodies_wait_for_memory_and_long_answers_give_theirs_up(stage, monkeypatch):
    monkeypatch.setattr(bodies, "BUDGET_BYTES", 250_000)
    monkeypatch.setattr(bodies, "_KEEP_SENT_SECONDS", 0)
    await stage.start()
    requests = [stage.post_soon(prompt="x" * 100_000) for _ in range(5)]
    await stage.until_status(held=2)
    small = stage.post_soon()
    await stage.until_status(held=3)
    pod = await stage.pod("p")

    async def once_all_are_here(request):
        await until(lambda: len(pod.seen) == 6)
        return await pod.say_name(request)

    pod.answer = once_all_are_here
    await stage.route(pod)
    assert await asyncio.gather(small, *requests) == [(200, {"pod": "p"})] * 6


@staged
async def test_each_chunk_is_passed_at_once_and_a_hang_up_reaches_the_pod(stage):
    await stage.start(pod := await stage.pod("p"))
    go_on = asyncio.Event()
    pod.answer = stream(b"one", lambda _: go_on.wait(), b"two", lambda _: asyncio.Event().wait())
    response = await stage.api.post(CHAT)
    assert await response.content.readany() == b"one"
    go_on.set()
    assert await response.content.readany() == b"two"
    assert (await stage.status())["running"] == 1
    response.close()
    await until(lambda: pod.seen[0][0].transport is None)
    await stage.until_status(running=0)
    assert await stage.metric("requests_total", model="a", outcome="cancelled") == 1


@staged
async def test_a_stream_that_breaks_looks_broken_and_is_not_sent_again(stage):
    await stage.start(pod := await stage.pod("p"), other := await stage.pod("q", status_of(a="Parked")))
    go_on = asyncio.Event()

    async def die(request):
        await go_on.wait()
        request.transport.close()

    pod.answer = stream(b"one", die)
    response = await stage.api.post(CHAT)
    assert await response.content.readany() == b"one"
    old_client, _ = await stage.connect(POST.replace(b"1.1", b"1.0"))
    await old_client.readuntil(b"one")
    go_on.set()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()
    with pytest.raises(ConnectionResetError):
        await old_client.read()
    assert not other.seen and await stage.metric("requests_total", outcome="broken") == 2


@staged
async def test_a_client_that_does_not_read_holds_the_pod_back_and_is_cut_off(stage, monkeypatch):
    monkeypatch.setattr(listener, "GRACE_SECONDS", 0.1)
    await stage.start(pod := await stage.pod("p"), server={"sendTimeout": 0.05, "timeoutKeepAlive": 0})
    sent = 0

    async def flood(request):
        nonlocal sent
        await (response := web.StreamResponse()).prepare(request)
        for sent in range(4000):  # noqa: B007
            await response.write(b"x" * 65536)

    pod.answer = flood
    await stage.connect(POST, receive_buffer=4096)
    await until(lambda: pod.seen and pod.seen[0][0].transport is None)
    assert sent < 400
    for head in (b"", b"POST / HTTP/1.1\r\nHo"):
        assert await (await stage.connect(head))[0].read() == b""


@staged
async def test_bad_requests_get_a_400_and_reach_no_pod(stage):
    await stage.start(pod := await stage.pod("p"))
    for head in (b"\x16\x03\x01\r\n\r\n", b"OPTIONS * HTTP/1.1\r\nHost: h\r\n\r\n"):
        assert b" 400 " in await (await stage.connect(head))[0].readline()
    assert not pod.seen


@staged
async def test_an_old_connection_is_recycled(stage):
    await stage.start(pod := await stage.pod("p"))
    assert "Connection" not in (await stage.api.post(CHAT)).headers
    await stage.route(pod, server={"maxConnectionAge": 0})
    assert (await stage.api.post(CHAT)).headers["Connection"] == "close"


@staged
async def test_a_drain_finishes_streams_and_held_requests(stage):
    pod, go_on = await stage.pod("p", status_of(a="Loaded")), asyncio.Event()
    await stage.start(pod)
    pod.answer = stream(b"one", lambda _: go_on.wait(), b"two")
    response, held = await stage.api.post(CHAT), stage.post_soon(model="b")
    await stage.until_status(held=1)
    stage.signals.put_nowait(None)
    await stage.until_status(ready=False)

    async def refuses():
        try:
            (await stage.connect(b""))[1].close()
        except ConnectionError:
            return True

    await until(refuses)
    await stage.route(await stage.pod("q", status_of(b="Loaded")))
    assert await held == (200, {"pod": "q"})
    go_on.set()
    assert await response.read() == b"onetwo"
    # The stream began before the signal, so its client takes the connection for one that it can use again.
    again = await stage.api.post(CHAT)
    assert (again.status, again.headers["Connection"]) == (200, "close")
    await stage.running


@staged
async def test_a_drain_has_an_end(stage, monkeypatch):
    monkeypatch.setattr("hotseat_router.router._FLUSH_SECONDS", 0.1)
    await stage.start(rollout={"drainTimeout": 0})
    held = stage.post_soon()
    await stage.until_status(held=1)
    stage.signals.put_nowait(None)
    assert "The router shut down" in (await held)[1]["error"]["message"]
    await stage.running
