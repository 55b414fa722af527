"""The races at the gate that a real switch is too slow to hit on purpose."""

import asyncio

import pytest

from hotseat_server.hosting.gate import Gate
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError
from hotseat_spec.settings import RolloutSettings


@pytest.fixture
def model():
    return LoadedModel(revision=None, engine=None, tokenizer=None)


def held_request(loop, gate):
    async def request():
        async with gate.bind() as model:
            return model

    gate.hold()
    task = loop.create_task(request())
    loop.advance(1)
    assert gate.num_held == 1
    return task


def drains_at_once(loop, model):
    began = loop.time()
    loop.run(model.in_flight.wait_until_none(60))
    return loop.time() == began


def test_a_released_request_is_not_held_again_by_a_switch_that_follows_at_once(loop, model):
    request = held_request(loop, gate := Gate())
    gate.open(model)
    gate.hold()
    assert drains_at_once(loop, model)
    assert request.result() is model


@pytest.mark.parametrize("moment", ["held", "released", "handed over"])
def test_a_held_client_that_hangs_up_keeps_nothing_waiting(loop, model, moment):
    request = held_request(loop, gate := Gate())
    if moment == "released":
        gate.open(model)
    if moment == "handed over":
        (successor := Gate()).hold()
        gate.hand_over(successor)
        gate = successor
    request.cancel()
    loop.run(asyncio.wait([request]))
    gate.open(model)
    assert drains_at_once(loop, model)


def test_held_requests_hear_why_if_no_model_comes_back(loop):
    request = held_request(loop, gate := Gate())
    gate.refuse("It broke.")
    with pytest.raises(ApiError, match="It broke"):
        loop.run(request)


def test_a_client_that_fills_the_hold_makes_room_for_others(loop, model):
    async def request(client, held_since=None):
        try:
            async with gate.bind(client, held_since):
                return "answered"
        except ApiError as error:
            return error.status

    (gate := Gate()).hold()
    gate.limits = RolloutSettings(max_held_requests=5)
    arrivals = [("a",), ("a",), ("a",), ("a",), ("a", loop.time()), ("a",), ("b",), ("b",), ("b",)]
    requests = [loop.create_task(request(*each)) for each in arrivals]
    loop.advance(1)
    gate.open(model)
    loop.run(asyncio.wait(requests))
    assert [each.result() == 503 for each in requests] == [0, 0, 1, 1, 0, 1, 0, 0, 1]
    assert drains_at_once(loop, model)
