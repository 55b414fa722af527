"""What the Responses and Messages APIs need of the router."""

import asyncio
import json

import openai
import pytest
from aiohttp import web

from hotseat_router import pings
from hotseat_router.peek import conversation_marks
from hotseat_server.apis.anthropic.responses import EVENT_STREAM
from hotseat_spec.errors import ApiError
from hotseat_spec.paths import PING_EVENT, PINGS_HEADER, replica_tag
from hotseat_spec.routing import DEMAND_PATH
from hotseat_spec.stored import not_stored
from tests.router.stage import refusal, staged, status_of, until

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
RESPONSE, ITEM = (f"{prefix}_{replica_tag('keeper')}{'0' * 32}" for prefix in ("resp", "msg"))
LONG = {"role": "user", "content": 'Say {"type": "item_reference", "id": "x_y"}. ' * 4000}
FOLLOW_UPS = [
    ({"previous_response_id": RESPONSE}, RESPONSE, "previous_response_id"),
    ({"input": [LONG], "previous_response_id": RESPONSE}, RESPONSE, "previous_response_id"),
    ({"input": [{"id": "msg_whole", "role": "assistant", "content": ""}, {"id": ITEM}]}, ITEM, "input"),
    ({"input": [LONG, {"id": ITEM, "type": "item_reference"}, LONG]}, ITEM, "input"),
]


async def named_pod(stage, name, **states):
    return await stage.pod(name, status_of(**states).model_copy(update={"hostname": name}))


def events_of(content):
    return [json.loads(line.removeprefix(b"data:")) for line in content.splitlines() if line.startswith(b"data:")]


@pytest.fixture
def quick_pings(monkeypatch):
    monkeypatch.setattr(pings, "PING_SECONDS", 0.01)


@staged
async def test_a_follow_up_goes_to_the_pod_in_its_id_and_to_no_other(stage):
    keeper, other = await named_pod(stage, "keeper", a="Parked"), await named_pod(stage, "other", a="Loaded")
    await stage.start(other, keeper)
    assert await stage.post(RESPONSES, input=[LONG]) == (200, {"pod": "other"})
    for body, _, _ in FOLLOW_UPS:
        assert await stage.post(RESPONSES, **body) == (200, {"pod": "keeper"})
    for method, tail in (("GET", ""), ("DELETE", ""), ("GET", "/input_items")):
        assert await (await stage.api.request(method, f"{RESPONSES}/{RESPONSE}{tail}")).json() == {"pod": "keeper"}
    for status, code in ((429, "queue_full"), (503, "model_unavailable"), (400, "previous_response_not_found")):
        keeper.answer = refusal(status, "Its own words.", code)
        assert await stage.post(RESPONSES, **FOLLOW_UPS[0][0]) == (status, {"error": {"message": "Its own words."}})
    await keeper.close_api()
    assert (await stage.post(RESPONSES, **FOLLOW_UPS[0][0]))[1]["error"]["code"] == "previous_response_not_found"
    assert len(other.seen) == 1


@pytest.mark.parametrize("names", [[], ["other"]])
@staged
async def test_a_follow_up_whose_pod_is_gone_is_not_found_and_wakes_nothing(stage, names):
    await stage.start(*(pods := [await named_pod(stage, name, a="Parked") for name in names]))
    demand = asyncio.create_task(stage.probes.get(DEMAND_PATH))
    for body, name, param in FOLLOW_UPS:
        status, answer = await stage.post(RESPONSES, stream=True, **body)
        assert (status, answer["error"]["message"]) == (400, str(not_stored(name, param)))
    status, answer = await stage.get(f"{RESPONSES}/{RESPONSE}")
    assert (status, answer["error"]["code"]) == (404, "response_not_found")
    assert ((await stage.status())["requests"], demand.done()) == (0, False) and not any(pod.seen for pod in pods)
    demand.cancel()


@staged
async def test_servers_outside_pods_are_each_asked(stage):
    await stage.start(*(pods := [await stage.pod(name) for name in "pq"]))
    for keeper in pods:
        for pod in pods:
            pod.answer = pod.say_name if pod is keeper else refusal(400, "No.", "previous_response_not_found")
        assert await stage.post(RESPONSES, previous_response_id=RESPONSE) == (200, {"pod": keeper.name})


@staged
async def test_counting_tokens_moves_no_model(stage):
    parked, unloaded = await stage.pod("parked", status_of(a="Parked")), await stage.pod("p", status_of(a="Loading"))
    await stage.start(parked, unloaded)
    assert await stage.post(f"{MESSAGES}/count_tokens", model="a") == (200, {"pod": "parked"})
    assert await stage.post(MESSAGES, model="a") == (200, {"pod": "p"})
    await parked.close_api()
    assert await stage.post(f"{MESSAGES}/count_tokens", model="a") == (200, {"pod": "p"})


@staged
async def test_the_routers_own_answers_are_anthropics(stage):
    await stage.start(keys=["k"])
    status, body = await stage.post(f"{MESSAGES}?beta=true", stream=True)
    assert (status, body["type"], body["error"]["type"]) == (401, "error", "authentication_error")
    _, model = await stage.get("/v1/models/a", {"x-api-key": "k", "anthropic-version": "2023-06-01"})
    assert (model["type"], model["display_name"]) == ("model", "a") and model["created_at"]


def test_claude_codes_billing_line_does_not_make_a_new_conversation():
    def marks(billing, text):
        system = [{"text": f"x-anthropic-billing-header: {billing}"}, {"text": text}]
        return conversation_marks({"system": system, "messages": [{"role": "user", "content": "Hi"}]}, {})

    assert marks(1, "Be brief.") == marks(2, "Be brief.") != marks(1, "Be long.")


@pytest.mark.parametrize(
    ("path", "headers", "ping"),
    [(MESSAGES, {}, PING_EVENT), (RESPONSES, {}, b": ping\n\n"), (RESPONSES, {"originator": "codex_exec"}, PING_EVENT)],
)
@pytest.mark.usefixtures("quick_pings")
@staged
async def test_a_held_stream_is_pinged_and_outlives_a_pod_that_goes_while_it_holds_it(stage, path, headers, ping):
    await stage.start()
    response = await stage.api.post(
        path, json={"padding": LONG, "stream": True}, headers=headers | {"Origin": "https://own"}
    )
    assert (response.content_type, response.headers["Access-Control-Allow-Origin"]) == ("text/event-stream", "*")
    assert await response.content.readexactly(2 * len(ping)) == 2 * ping
    going, staying, is_deleted = await stage.pod("going"), await stage.pod("staying"), asyncio.Event()

    async def hold(request):
        await is_deleted.wait()
        going.status = status_of(ready=False, phase="Stopping", a="Loading")
        return await refusal(503, "The server is shutting down.", "model_unavailable")(request)

    async def stream(request):
        await (answer := web.StreamResponse()).prepare(request)
        await answer.write(b"data: ")
        # A ping that came now would split the event.
        await stage.polled(staying)
        await answer.write(b"1\n\n")
        return answer

    going.answer, staying.answer = hold, stream
    await stage.route(going)
    await until(lambda: going.seen)
    await stage.route(staying)
    is_deleted.set()
    assert (await response.read()).rpartition(ping)[2] == b"data: 1\n\n"
    sent = staying.seen[0][0].headers
    assert PINGS_HEADER in sent and sent["x-request-id"] == response.headers["x-request-id"]


@pytest.mark.usefixtures("quick_pings")
@staged
async def test_after_a_ping_an_error_is_the_streams_last_event(stage):
    await stage.start()
    pod = await stage.pod("p")

    async def ask(path, answer=None, **routes):
        await stage.route(no_pods=None)
        response, pod.answer = await stage.api.post(path, json={"stream": True}), answer
        await stage.route(*([pod] if answer else []), **routes)
        content = await response.read()
        return [event for event in events_of(content) if event["type"] != "ping"]

    async def in_plain_text(request):
        await (answer := web.StreamResponse(status=500)).prepare(request)
        await answer.write(b"Oh.")
        return answer

    assert await ask(MESSAGES, no_pods="It is off.") == events_of(EVENT_STREAM.frame_error(ApiError(503, "It is off.")))
    assert await ask(MESSAGES, refusal(400, "Too long.")) == [{"type": "error", "error": {"message": "Too long."}}]
    (event,) = await ask(MESSAGES, in_plain_text)
    assert event["error"] == {"type": "api_error", "message": "The replica answered with the status 500."}
    error, failed = await ask(RESPONSES, refusal(400, "Too long."))
    assert (error["type"], error["message"], failed["type"]) == ("error", "Too long.", "response.failed")
    assert failed["response"]["error"] == error["error"] == {"message": "Too long.", "code": "invalid_request"}
    await stage.route(no_pods=None)
    async with (
        openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{stage.port}/v1", api_key="k", max_retries=0) as client,
        client.responses.stream(model="a", input="Hi") as stream,
    ):
        await stage.route(no_pods="It is off.")
        with pytest.raises(openai.APIError, match="It is off"):
            await stream.get_final_response()


@pytest.mark.usefixtures("quick_pings")
@staged
async def test_other_requests_get_no_ping_and_keep_their_status(stage):
    await stage.start(rollout={"holdTimeout": 0.05})
    answers = await asyncio.gather(stage.post(stream=True), stage.post(MESSAGES), stage.post(RESPONSES, stream=False))
    assert [status for status, _ in answers] == [503] * 3
