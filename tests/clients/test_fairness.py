"""A short request's wait, in the steps of a real server's engine. `-rP` shows them."""

import asyncio

import aiohttp
import httpx
import pytest

from hotseat_server.http.descriptors import raise_descriptor_limit
from tests.support.models import SMOL, real
from tests.support.server import Server, wait_for

FLOOD = 2000


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """A real model, since a tiny one finishes several steps while the test reads their count."""
    real(SMOL)
    raise_descriptor_limit()
    with Server(tmp_path_factory.mktemp("fairness"), SMOL, "--cpu-threads", 1, "--disable-log-requests") as server:
        server.settled()
        yield server


def steps(server):
    return server.metric("vllm:iteration_tokens_total_count")


def unfinished(server):
    return server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting")


def steps_to_first_token(server, others, address):
    """The steps that end between a short request from `address` and its token, once `others` are being served."""

    def count_once(client):
        before = steps(server)
        client.post(f"{server.url}/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).raise_for_status()
        return steps(server) - before

    def measure():
        start = steps(server)
        wait_for(lambda: unfinished(server) >= 0.99 * len(others) and steps(server) > start)
        with httpx.Client(transport=httpx.HTTPTransport(local_address=address), timeout=120) as client:
            # A count includes any step that ends while this test is slow to read it, so the median decides.
            counts = [count_once(client) for _ in range(3)]
        assert unfinished(server) >= 0.9 * len(others)
        print(f"Steps: {counts}")
        return sorted(counts)[1]

    async def with_others():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            sent = asyncio.gather(*(session.post("/v1/completions", json=body) for body in others))
            try:
                return await asyncio.to_thread(measure)
            finally:
                sent.cancel()
                await asyncio.gather(sent, return_exceptions=True)

    count = asyncio.run(with_others())
    wait_for(lambda: not unfinished(server))
    return count


@pytest.mark.xdist_group("fairness")
def test_behind_a_long_prompt(smol):
    long = {"prompt": [100 + index % 5000 for index in range(8000)], "max_tokens": 1}
    assert steps_to_first_token(smol, [long], "127.0.0.1") <= 3


@pytest.mark.xdist_group("fairness")
def test_behind_another_clients_flood(smol):
    # The answers are so long that none ends before the last request has arrived.
    flood = [{"prompt": f"{index} is a number that", "max_tokens": 999, "ignore_eos": True} for index in range(FLOOD)]
    assert steps_to_first_token(smol, flood, "127.0.0.2") <= 3
