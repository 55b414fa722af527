"""The long polls for demand, against a router's status port on loopback."""

import asyncio

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from hotseat_operator.cluster.demand import Demand
from hotseat_spec.routing import DEMAND_PATH

KEY = ("default", "chat")


def test_only_a_request_prompts_a_reconcile_and_polls_end_when_they_are_not_wanted():
    async def scenario():
        polls, notified = asyncio.Queue(), asyncio.Queue()

        async def handle(_):
            answer = asyncio.Future()
            polls.put_nowait(answer)
            return web.Response(text=await answer)

        app = web.Application()
        app.router.add_get(DEMAND_PATH, handle)
        async with TestServer(app) as server, aiohttp.ClientSession() as http, asyncio.timeout(20):
            demand = Demand(http, server.port, pause=0)
            running = asyncio.create_task(demand.run(notified.put_nowait))
            demand.watch(KEY, ["127.0.0.1"])
            poll = await polls.get()
            for text, prompts in [
                ('{"ready": true}', 0),
                ("not JSON", 0),
                ('{"ready": true, "held": 1, "requests": 1}', 1),
                ('{"ready": true, "requests": 1}', 1),
                ('{"ready": true, "requests": 2}', 2),
            ]:
                demand.watch(KEY, ["127.0.0.1"])
                poll.set_result(text)
                poll = await polls.get()
                assert (notified.qsize(), polls.qsize()) == (prompts, 0)
            demand.watch(KEY, [])
            # The test server cancels a handler whose client has hung up.
            await asyncio.wait([poll])
            running.cancel()

    asyncio.run(scenario())
