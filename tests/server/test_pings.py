"""Pings in a silent stream, on the real routes with a fake engine and a simulated clock."""

import pytest

from hotseat_spec.paths import PING_SECONDS, PINGS_HEADER
from tests.server import test_rerun
from tests.server.test_rerun import CHAT, HI, A, Rig
from tests.support.fake_engine import HANG, SimulatedLoop
from tests.support.models import prepared
from tests.support.replies import named_events

MESSAGES = "/v1/messages"
STREAM = HI | {"stream": True, "max_tokens": 2}
TEXT = ["content_block_start", "content_block_delta", "content_block_delta", "content_block_stop"]
ANSWER = ["message_start", *TEXT, "message_delta", "message_stop"]


@pytest.fixture(scope="module")
def model(tiny):
    return prepared(tiny, chat_template="{{ messages[-1].content }}")


@pytest.fixture
def rig(model):
    with SimulatedLoop() as loop:
        rig = Rig(loop, {A: model})
        rig.serve(A)
        yield rig
        assert len(rig.pipeline.queue) == rig.host.default.gate.num_held == 0


def kinds(response):
    return [event["type"] for event in named_events(response)]


def test_a_long_prompt_gets_pings_and_a_steady_stream_none(rig, monkeypatch):
    assert "ping" not in kinds(rig.wait(rig.send(MESSAGES, **STREAM | {"max_tokens": 250})))
    monkeypatch.setattr(test_rerun, "PREFILL_SECONDS", 3.5 * PING_SECONDS)
    assert kinds(rig.wait(rig.send(MESSAGES, **STREAM))) == ["ping"] * 3 + ANSWER
    assert "ping" not in rig.wait(rig.send(CHAT, **STREAM)).text
    assert rig.wait(rig.send(MESSAGES, **STREAM | {"stream": False})).json()["content"][0]["text"] == "aa"


def test_behind_a_router_that_pings_only_later_silences_get_them(rig, monkeypatch):
    monkeypatch.setattr(test_rerun, "TOKEN_SECONDS", 1.5 * PING_SECONDS)
    assert kinds(rig.wait(rig.send(MESSAGES, **STREAM))) == ["ping", *ANSWER[:3], "ping", *ANSWER[3:]]
    rig._client.headers[PINGS_HEADER] = "1"
    assert kinds(rig.wait(rig.send(MESSAGES, **STREAM))) == [*ANSWER[:3], "ping", *ANSWER[3:]]


def test_a_request_that_had_only_pings_is_run_again(rig, monkeypatch):
    monkeypatch.setattr(test_rerun, "PREFILL_SECONDS", 1.5 * PING_SECONDS)
    task = rig.send(MESSAGES, **STREAM)
    rig.kill_after(1.2 * PING_SECONDS)
    found = kinds(rig.wait(task))
    assert (found[:2], [kind for kind in found if kind != "ping"]) == (["ping", "ping"], ANSWER)
    assert len(rig.loader.runs) == 2


def test_a_death_after_the_first_token_is_the_last_event(rig):
    task = rig.send(MESSAGES, **STREAM | {"max_tokens": 50})
    rig.kill_after(2)
    *_, before, last = named_events(rig.wait(task))
    assert (before["type"], last["error"]["type"]) == ("content_block_delta", "overloaded_error")


def test_a_hold_that_times_out_ends_in_an_event_only_where_pings_were_sent(rig):
    rig.loader.faults["load", A] = HANG
    rig.kill_after(0)
    message, chat = rig.send(MESSAGES, **STREAM), rig.send(CHAT, **STREAM)
    *pings, last = named_events(rig.wait(message))
    assert len(pings) >= 20
    assert ({ping["type"] for ping in pings}, last["error"]["type"]) == ({"ping"}, "overloaded_error")
    assert rig.wait(chat).status_code == 503


def test_a_quick_error_keeps_its_status(rig):
    response = rig.wait(rig.send(MESSAGES, **STREAM, temperature=-1))
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
