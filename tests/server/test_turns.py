"""Clients take turns wherever requests wait in the HTTP process."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hotseat_server.generation.admission import AdmissionQueue, WorkerThreads
from hotseat_server.hosting.interfaces import MetricLabels
from hotseat_server.http.errors import ApiError
from hotseat_server.http.turns import FairSemaphore

MODEL = SimpleNamespace(labels=MetricLabels("chat"))


def fill(queue, stack, client, priority=0):
    """How many requests the client gets in before one is refused."""
    before = len(queue)
    with pytest.raises(ApiError, match="The server is full"):
        while True:
            stack.enter_context(queue.enter(MODEL, 1, priority, client))
    return len(queue) - before


def test_a_queue_that_one_client_has_filled_gives_others_their_share():
    queue = AdmissionQueue(lambda model: 60)
    with ExitStack() as stack:
        assert [fill(queue, stack, client) for client in "abca"] == [60, 30, 20, 0]
        assert fill(queue, stack, "d", priority=1) == 0
        assert fill(queue, stack, "a", priority=-1) == 60
    assert len(queue) == 0


def test_many_clients_together_meet_a_hard_bound():
    queue = AdmissionQueue(lambda model: 1500)
    with ExitStack() as stack:
        assert sum(fill(queue, stack, client) for client in "abcdef") == 3001


@pytest.mark.parametrize("has_template", [False, True])
@pytest.mark.parametrize("size", [10, 300_000])
def test_a_flood_does_not_keep_another_client_from_the_threads(size, has_template):
    async def run():
        threads, finished = WorkerThreads(), []

        async def request(client):
            await threads.run(size, int, client, has_template=has_template)
            finished.append(client)

        await asyncio.gather(*map(request, ["flood"] * 400 + ["other"]))
        return finished

    assert asyncio.run(run()).index("other") < 200


def test_a_flood_of_large_requests_gets_only_its_own_refused():
    async def run():
        threads = WorkerThreads()
        requests = (threads.run(8 << 20, int, client) for client in ["flood"] * 40 + ["other"])
        return await asyncio.gather(*requests, return_exceptions=True)

    *_, last_of_the_flood, other = asyncio.run(run())
    assert (last_of_the_flood.code, other) == ("queue_full", 0)


@pytest.mark.parametrize("has_the_permit", [False, True])
def test_a_waiter_that_is_cancelled_loses_no_permit(has_the_permit):
    async def run():
        await (semaphore := FairSemaphore(1)).acquire("a")
        leaving, staying = (asyncio.create_task(semaphore.acquire(client)) for client in "bc")
        await asyncio.sleep(0)
        for action in (semaphore.release, leaving.cancel)[:: 1 if has_the_permit else -1]:
            action()
        await asyncio.wait_for(staying, 20)
        assert leaving.cancelled()
        late = asyncio.create_task(semaphore.acquire("d"))
        await asyncio.sleep(0)
        assert not late.done()

    asyncio.run(run())
