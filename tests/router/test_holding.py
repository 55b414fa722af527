"""Keys, requests that wait for a pod, and what the router answers by itself."""

import asyncio
import contextlib

from aiohttp import web

from hotseat_router import bodies, router
from hotseat_spec.routing import DEMAND_PATH
from tests.router.stage import CHAT, refusal, staged, status_of, until

KEY = {"Authorization": "Bearer new"}


@staged
async def test_first_requests_ask_for_a_pod_and_go_out_once_it_accepts(stage):
    await stage.start(keys=["old", "new", ""])
    demand = asyncio.create_task(stage.probes.get(DEMAND_PATH))
    names = ["a", "alias", "a:sql", "team", None] * 10
    requests = [stage.post_soon(headers=KEY, model=name) for name in names]
    assert (await (await demand).json())["held"] > 0
    await stage.until_status(held=50, running=0, idleSeconds=0)
    pod = await stage.pod("p", status_of(ready=False, phase="Starting"))
    await stage.route(pod)
    await stage.polled(pod)
    assert not pod.seen
    (model,) = status_of(a="Loading").models
    pod.status = pod.status.model_copy(update={"models": (model.model_copy(update={"names": ("alias", "sql")}),)})
    assert await asyncio.gather(*requests) == [(200, {"pod": "p"})] * 50
    await stage.until_status(held=0, running=0, requests=50)
    assert await stage.metric("requests_total", model="a", outcome="ok") == 50


@staged
async def test_a_request_that_meets_the_last_pod_as_it_goes_is_held(stage):
    await stage.start(last := await stage.pod("last"))

    async def stop(request):
        last.status = status_of(ready=False, phase="Stopping", a="Loaded")
        return await refusal(503, "The server is shutting down.")(request)

    last.answer = stop
    request = stage.post_soon()
    await stage.until_status(held=1)
    await stage.route(await stage.pod("next"))
    assert await request == (200, {"pod": "next"})


@staged
async def test_nothing_else_wakes_a_pod(stage):
    await stage.start(keys=["new"], server={"allowedOrigins": ["https://own"], "rootPath": "/llm"})
    demand, before = asyncio.create_task(stage.probes.get(DEMAND_PATH)), await stage.status()
    preflight = {"Origin": "https://own", "Access-Control-Request-Method": "POST"}
    for status, method, path, headers, body in (
        (401, "POST", CHAT, {}, {}),
        (401, "POST", f"/llm{CHAT}", {"x-api-key": "wrong"}, {}),
        (401, "GET", "/status", {}, None),
        (404, "POST", CHAT, KEY, {"model": "nope"}),
        (404, "POST", CHAT, KEY, {"model": "a:nope"}),
        (403, "POST", CHAT, KEY | {"Origin": "https://other"}, {}),
        (503, "POST", "/page/x", {}, {"model": "a"}),
        (413, "POST", "/version", {}, {"x": "x" * 20_000}),
        (503, "POST", "/wp-login.php", KEY, {}),
        (503, "POST", "/v1/model/load", KEY, {"model": "a"}),
        (503, "GET", CHAT, KEY, None),
        (200, "POST", "/api/extra/generate/check", KEY, {"genkey": "x"}),
        (200, "OPTIONS", CHAT, preflight, None),
        *((200, "GET", path, {}, None) for path in ("/health", "/llm/ready", "/page/facts")),
        *((200, "GET", path, KEY, None) for path in ("/status", "/v1/models", "/llm/v1/models/sql")),
    ):
        assert (await stage.api.request(method, path, headers=headers, json=body)).status == status, path
    after = await stage.status()
    assert (after["requests"], demand.done()) == (0, False) and after["idleSeconds"] > before["idleSeconds"]
    assert "nope" not in await (await stage.probes.get("/metrics")).text()
    demand.cancel()


@staged
async def test_a_key_is_checked_before_the_body_is_read(stage):
    await stage.start(pod := await stage.pod("p"), keys=["new"])
    head = b"POST /api/v1/generate HTTP/1.1\r\nHost: h\r\nOrigin: https://x\r\nContent-Length: 999999\r\n\r\n"
    answer = await (await stage.connect(head))[0].readuntil(b"}}")
    assert b" 401 " in answer and b"Access-Control-Allow-Origin: *" in answer and b'{"detail": ' in answer
    assert not pod.seen
    assert await stage.get("/api/v1/model") == (200, {"pod": "p"})


@staged
async def test_holding_has_limits(stage):
    await stage.start(rollout={"maxHeldRequests": 1})
    first = stage.post_soon()
    await stage.until_status(held=1)
    assert "1 requests are waiting already" in (await stage.post())[1]["error"]["message"]
    first.cancel()
    await stage.until_status(held=0)
    await stage.route(rollout={"holdTimeout": 0.02})
    assert "within 0.02 s" in (await stage.post())[1]["error"]["message"]
    await stage.route(rollout={})
    held = stage.post_soon()
    await stage.until_status(held=1)
    await stage.route(no_pods="spec.replicas is 0.")
    for status, body in (await held, await stage.post()):
        assert (status, body["error"]["message"]) == (503, "spec.replicas is 0.")
    assert (await stage.get("/ready"))[0] == 503 and (await stage.status())["requests"] == 4


@staged
async def test_lists_give_each_models_best_state(stage):
    await stage.start()

    async def states():
        listed = {each["id"]: each["state"] for each in (await stage.get("/v1/models"))[1]["data"]}
        return listed, {each["name"]: each["state"] for each in (await stage.get("/status"))[1]["models"]}

    assert await states() == (dict.fromkeys(("a", "alias", "sql", "b"), "Unloaded"), dict.fromkeys("ab", "Unloaded"))

    await stage.route(starting := await stage.pod("s", status_of(ready=False, team="Loading")))
    await stage.polled(starting)
    assert (await states())[1] == {"a": "Loading", "b": "Unloaded"}

    async def own_list(request):
        return web.json_response({"data": [{"id": name, "max_model_len": 7, "state": "Failed"} for name in "ab"]})

    pods = await stage.pod("p"), await stage.pod("q", status_of(a="Failed", b="Parked", c="Loading"))
    for pod in pods:
        pod.answer = own_list
    await stage.route(*pods)
    await asyncio.gather(*map(stage.polled, pods))
    assert await states() == ({"a": "Loaded", "b": "Parked", "c": "Loading"},) * 2
    assert (await stage.get("/v1/models/b"))[1] == {"id": "b", "max_model_len": 7, "state": "Parked"}


@staged
async def test_routes_that_cannot_be_read_change_nothing(stage, caplog):
    await stage.start()
    await stage.route(await stage.pod("p"))
    (stage.folder / "routes").write_text('{"pods": 1}')
    await until(lambda: "The routes cannot be read" in caplog.text)
    assert await stage.post() == (200, {"pod": "p"})


@staged
async def test_strangers_who_stall_leave_room_for_those_with_a_key(stage, monkeypatch):
    monkeypatch.setattr(router, "_MAX_REQUESTS", 8)
    await stage.start(await stage.pod("p"), keys=["new"])
    for _ in range(8):
        await stage.connect(b"POST /version HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\n")
    await until(lambda: stage.metric("refusals_total", status="503"))
    assert await stage.post(headers=KEY) == (200, {"pod": "p"})


@staged
async def test_an_upload_that_stalls_gives_back_its_share_of_memory(stage, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.02)
    await stage.start(await stage.pod("p"))
    reader, _ = await stage.connect(b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: 8000000\r\n\r\n{")
    assert b" 408 " in await asyncio.wait_for(reader.readline(), 20)


@staged
async def test_a_long_head_is_not_kept(stage):
    await stage.start(pod := await stage.pod("p"))
    line = b"X-Long: %b\r\n" % (b"x" * 8000)
    for lines, status in ((8, b" 200 "), (9, b" 431 ")):
        reader, _ = await stage.connect(b"GET /version HTTP/1.1\r\nHost: h\r\n%b\r\n" % (line * lines))
        assert status in await reader.readline()
    reader, _ = await stage.connect(b"GET /version HTTP/1.1\r\nHost: h\r\n" + line * 20)
    with contextlib.suppress(ConnectionResetError):
        assert await asyncio.wait_for(reader.read(), 20) == b""
    assert len(pod.seen) == 1
