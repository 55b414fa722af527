"""A request that one pod does not take is tried on another."""

import asyncio
import functools

import aiohttp
import pytest
from aiohttp import web

from hotseat_router import dispatch, fleet
from hotseat_spec.errors import unknown_model
from hotseat_spec.paths import DIED_TWICE
from hotseat_spec.server_status import ServerStatus
from tests.router.stage import CHAT, refusal, staged, status_of, until


async def two_pods(stage, **fields):
    """The first is preferred."""
    pods = await stage.pod("first"), await stage.pod("second", status_of(a="Parked"))
    await stage.start(*pods, **fields)
    return pods


async def hang_up(request):
    request.transport.close()
    return web.Response()


async def head_only(request):
    await web.StreamResponse().prepare(request)
    return await hang_up(request)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (None, "unreachable"),
        (hang_up, "broken"),
        (head_only, "broken"),
        (refusal(503, "The server is shutting down."), "unavailable"),
        (refusal(429, "Any words.", "queue_full"), "queue_full"),
        (refusal(404, "Any words.", "model_not_found"), "not_found"),
        # These are the words of the first release, which sends no code in a header.
        (refusal(429, "The server is full: 9 wait."), "queue_full"),
        (refusal(404, "The model 'a' is not served here. Valid names: none."), "not_found"),
        (refusal(401, "The API key is not valid."), "unauthorized"),
    ],
)
@staged
async def test_another_pod_is_tried(stage, answer, reason):
    first, _ = await two_pods(stage, keys=["k"])
    first.answer = answer
    if answer is None:
        await first.close_api()
    assert await stage.post(headers={"x-api-key": "k"}, prompt="x" * 50_000) == (200, {"pod": "second"})
    assert await stage.metric("retries_total", reason=reason) == 1


@pytest.mark.parametrize(
    ("status", "message", "code"),
    [
        (500, "Any words.", DIED_TWICE),
        (503, "Any words.", DIED_TWICE),
        (429, "The owner's quota is spent.", None),
        (404, "Not Found: POST /v1/chat/completions", None),
        (404, "'It is not served here' is not stored.", "response_not_found"),
    ],
)
@staged
async def test_other_errors_are_the_clients_to_see(stage, status, message, code):
    first, second = await two_pods(stage)
    first.answer = refusal(status, message, code)
    assert await stage.post() == (status, {"error": {"message": message}})
    assert not second.seen


@pytest.mark.parametrize(("status", "message", "tries"), [(429, "The server is full", 2), (503, "Many wait", 3)])
@staged
async def test_the_last_refusal_is_passed_on(stage, status, message, tries):
    for pod in (pods := await two_pods(stage)):
        pod.answer = refusal(status, message)
    assert await stage.post() == (status, {"error": {"message": message}})
    assert sum(len(pod.seen) for pod in pods) == tries


@pytest.mark.parametrize("dies", [False, True])
@staged
async def test_a_request_that_ends_two_pods_gets_no_third(stage, dies):
    await stage.start(*(pods := [await stage.pod(name) for name in "pqr"]))

    async def end(pod, request):
        if dies:
            await pod.stop_accepting()
        return await hang_up(request)

    for pod in pods:
        pod.answer = functools.partial(end, pod)
    status, body = await stage.post("/api/v1/generate")
    assert (status, body["detail"]["type"]) == (502, "server_error")
    assert sum(bool(pod.seen) for pod in pods) == 2


@pytest.mark.parametrize(("state", "status"), [("Parked", 503), ("Loaded", 200)])
@staged
async def test_a_request_that_one_pod_has_held_in_vain_is_not_held_by_the_next(stage, state, status):
    first, second = await two_pods(stage, rollout={"holdTimeout": 0.02})

    async def hold_in_vain(request):
        second.status = status_of(a=state)
        await stage.polled(second)
        await asyncio.sleep(0.02)
        return await refusal(503, "It was not ready in time.", "model_unavailable")(request)

    first.answer = hold_in_vain
    assert (await stage.post())[0] == status


@staged
async def test_a_stale_connection_fails_no_request(stage):
    await stage.start(pod := await stage.pod("p"))
    used = set()

    async def once_for_each_connection(request):
        is_new = request.protocol not in used
        used.add(request.protocol)
        return await (pod.say_name if is_new else hang_up)(request)

    pod.answer = once_for_each_connection
    assert [await stage.post() for _ in range(4)] == [(200, {"pod": "p"})] * 4
    assert len(pod.seen) > 4 and await stage.metric("retries_total") == 0


@staged
async def test_a_silent_pod_loses_its_requests_even_when_it_is_no_longer_listed(stage, monkeypatch):
    first, second = await two_pods(stage)

    async def never(request):
        if len(first.seen) == 1:
            await (response := web.StreamResponse()).prepare(request)
            await response.write(b"one")
        await asyncio.Event().wait()

    first.answer = never
    begun, waiting = await stage.api.post(CHAT), stage.post_soon()
    await until(lambda: len(first.seen) == 2)
    await stage.route(second)
    monkeypatch.setattr(fleet, "STATUS_SECONDS", 0.2)
    monkeypatch.setattr(fleet, "SILENCE_SECONDS", 0.2)
    await stage.polled(first)
    first.is_silent = True
    assert await waiting == (200, {"pod": "second"})
    with pytest.raises(aiohttp.ClientPayloadError):
        await begun.read()


@staged
async def test_an_address_that_has_passed_to_another_pod_gets_nothing(stage):
    stale = await stage.pod("gone", status_of(a="Loaded").model_copy(update={"hostname": "stranger"}))
    long = await stage.pod("p" * 70, status_of(a="Unloaded").model_copy(update={"hostname": "p" * 63}))
    await stage.start(stale, long)
    assert await stage.post() == await stage.get("/version") == (200, {"pod": long.name})


@staged
async def test_the_service_is_used_only_while_no_listed_pod_answers(stage):
    pod, service = await stage.pod("p"), await stage.pod("service")
    await stage.start(pod, service=service.endpoint)
    assert await stage.post() == (200, {"pod": "p"}) and not service.polls
    await pod.stop()
    assert await stage.post() == (200, {"pod": "service"})


@staged
async def test_a_pod_of_the_first_release_serves_any_name(stage):
    old = await stage.pod("old", ServerStatus(phase="Serving", ready=True))
    await stage.start(old)
    assert [await stage.post(model=name) for name in ("a", "unlisted")] == [(200, {"pod": "old"})] * 2
    old.answer = refusal(404, str(unknown_model("x", [])))
    assert (await stage.post(model="x"))[0] == 404
    assert (await stage.status())["requests"] == 2


@staged
async def test_a_new_name_waits_for_a_pod_that_has_it_but_not_for_ever(stage, monkeypatch):
    await stage.start(old := await stage.pod("old", status_of(a="Loaded")))
    held = stage.post_soon(model="b")
    await stage.until_status(held=1)
    await stage.route(old, await stage.pod("canary"))
    assert await held == (200, {"pod": "canary"})
    monkeypatch.setattr(dispatch, "NEW_NAME_SECONDS", 0.02)
    await stage.route(old)
    assert await stage.post(model="b") == (200, {"pod": "old"})


@staged
async def test_a_model_that_failed_everywhere_gives_its_cause_at_once(stage):
    await stage.start(pod := await stage.pod("p", status_of(a="Loaded", b="Failed")))
    pod.answer = refusal(503, "The weights are damaged.")
    assert await stage.post(model="b") == (503, {"error": {"message": "The weights are damaged."}})
    assert len(pod.seen) == 1


@staged
async def test_kobolds_stateful_routes_find_their_pod(stage):
    pods = [await stage.pod(name) for name in "pqr"]
    await stage.start(*pods)
    jobs = {"mine": None, "through-another-router": "r"}

    def kobold(pod):
        async def answer(request):
            has_job = jobs.get(request.query.get("genkey")) == pod.name
            if request.path.endswith("check"):
                return web.json_response({"results": [{"text": pod.name if has_job else ""}]})
            if request.path.endswith("logprobs"):
                return web.json_response({"logprobs": pod.name if has_job else None})
            if request.path.endswith("abort"):
                return web.json_response(dict.fromkeys(("success", "done"), str(has_job).lower()))
            return await pod.say_name(request)

        return answer

    for pod in pods:
        pod.answer = kobold(pod)
    for prompt in "abcd":
        jobs["mine"] = (await stage.post("/api/v1/generate", genkey="mine", prompt=prompt * 99))[1]["pod"]
        assert (await stage.get("/api/extra/perf"))[1] == {"pod": jobs["mine"]}
    for genkey, pod in (*jobs.items(), ("nobodys", "")):
        assert (await stage.get(f"/api/extra/generate/check?genkey={genkey}"))[1] == {"results": [{"text": pod}]}
        assert (await stage.post(f"/api/extra/last_logprobs?genkey={genkey}"))[1] == {"logprobs": pod or None}
        assert (await stage.post(f"/api/extra/abort?genkey={genkey}"))[1]["success"] == str(bool(pod)).lower()
    await stage.api.put("/api/v1/config/soft_prompt", json={"value": "x"})
    assert [pod.seen[-1][0].method for pod in pods] == ["PUT"] * 3
    assert (await stage.status())["requests"] == 4
