"""The races at the gate that a real switch is too slow to hit on purpose."""

import asyncio

import pytest

from hotseat_server.hosting.gate import Gate
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.errors import ApiError


async def held_request(gate):
    async def request():
        async with gate.bind() as model:
            return model

    gate.hold()
    task = asyncio.create_task(request())
    await asyncio.sleep(0)
    assert gate.num_held == 1
    return task


def test_a_released_request_is_not_held_again_by_a_switch_that_follows_at_once():
    async def scenario():
        gate, model = Gate(), LoadedModel(None, None, None)
        request = await held_request(gate)
        gate.open(model)
        gate.hold()
        await model.in_flight.wait_until_none(60)
        assert request.result() is model

    asyncio.run(scenario())


@pytest.mark.parametrize("released", [False, True])
def test_a_held_client_that_hangs_up_keeps_nothing_waiting(released):
    async def scenario():
        gate, model = Gate(), LoadedModel(None, None, None)
        request = await held_request(gate)
        if released:
            gate.open(model)
        request.cancel()
        await asyncio.wait([request])
        assert gate.num_held == 0
        gate.open(model)
        await asyncio.wait_for(model.in_flight.wait_until_none(60), 5)

    asyncio.run(scenario())


def test_held_requests_hear_why_if_no_model_comes_back():
    async def scenario():
        gate = Gate()
        request = await held_request(gate)
        gate.refuse("It broke.")
        with pytest.raises(ApiError, match="It broke"):
            await request

    asyncio.run(scenario())
