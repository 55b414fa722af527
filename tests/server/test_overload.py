"""What stands before the routes: the limit on requests, the pacer and the check of origins."""

import asyncio
import gc
from types import SimpleNamespace

import httpx
import pytest
from fastapi import APIRouter

from hotseat_server.apis.app import make_api
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.http.access import Keys
from hotseat_server.metrics.responses import ResponseCounts
from hotseat_spec.settings import ServerSettings

OTHER = {"Origin": "https://b.example", "Content-Type": "text/plain"}


class Api:
    def __init__(self, max_requests=1000, **settings):
        self.ran, self.may_answer, router = [], asyncio.Event(), APIRouter()
        self.may_answer.set()

        @router.post("/work")
        async def work(name: str = ""):
            self.ran.append(name)
            await self.may_answer.wait()

        @router.get("/ready")
        async def ready():
            self.ran.append("probe")

        settings = ServerSettings(**settings)
        pipeline = Pipeline(None, SimpleNamespace(responses=ResponseCounts(str)), lambda: settings)
        self._app = make_api(pipeline, [router], Keys([], [b"root"], None), (), max_requests)

    async def send(self, method="POST", path="/work", headers=None, address="10.0.0.1"):
        transport = httpx.ASGITransport(self._app, client=(address, 1))
        return await transport.handle_async_request(httpx.Request(method, f"http://own:8000{path}", headers=headers))

    def answer(self, *arguments, **keywords):
        async def run():
            response = await self.send(*arguments, **keywords)
            await response.aread()
            return response

        return asyncio.run(run())


def test_probes_and_other_clients_overtake_a_burst():
    api, thresholds = Api(root_path="/llm"), gc.get_threshold()

    async def run():
        burst = [api.send() for _ in range(300)]
        by_address = api.send(path="/work?name=address", address="10.0.0.2")
        by_key = api.send(path="/work?name=key", headers={"x-api-key": "root"})
        return await asyncio.gather(*burst, by_address, by_key, api.send("GET", "/llm/ready"))

    assert {response.status_code for response in asyncio.run(run())} == {200}
    assert {"probe", "address", "key"} <= set(api.ran[:40])
    assert gc.get_threshold() == thresholds


def test_a_full_server_answers_probes_and_the_admin_and_gives_others_a_503():
    api = Api(max_requests=2)
    api.may_answer.clear()

    async def run():
        headers = (None, None, {"x-api-key": "root"})
        admitted = asyncio.gather(*(api.send(headers=each) for each in headers))
        await asyncio.sleep(0)
        refused, probe = await api.send(), await api.send("GET", "/ready")
        api.may_answer.set()
        assert (refused.status_code, refused.headers["connection"], refused.headers["retry-after"]) == (
            503,
            "close",
            "5",
        )
        assert [each.status_code for each in (probe, *await admitted, await api.send())] == [200] * 5

    asyncio.run(run())


@pytest.fixture(scope="module")
def listed():
    return Api(allowed_origins=["https://a.example"])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (OTHER, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://a.example.b.example"}, 403),
        ({"Origin": "http://own:9000"}, 403),
        ({"Origin": "https://own:8000", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "https://a.example"}, 200),
        ({}, 200),
        ({"Origin": "app://obsidian.md"}, 200),
        ({"Origin": "http://own:8000"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://proxy.example", "X-Forwarded-Host": "proxy.example"}, 200),
        ({"Origin": "http://proxy.example", "X-Hotseat-Page": "1"}, 200),
    ],
)
def test_a_route_runs_only_for_an_origin_that_is_allowed(listed, headers, status):
    listed.ran.clear()
    assert (listed.answer(headers=headers).status_code, bool(listed.ran)) == (status, status == 200)


def test_another_origin_is_refused_in_each_dialects_shape(listed):
    assert listed.answer("POST", "/v1/completions", OTHER).json()["error"]["code"] == "origin_not_allowed"
    assert "b.example" in listed.answer("PUT", "/api/v1/config/soft_prompt", OTHER).json()["detail"]["msg"]
    unload = listed.answer("DELETE", "/v1/model/unload", OTHER | {"x-api-key": "root"})
    assert (unload.status_code, unload.json()["status"]) == (403, "error")
    assert listed.answer("GET", "/ready", OTHER).status_code == 200


def test_any_origin_is_allowed_by_default_but_only_with_the_allowed_methods():
    assert Api().answer(headers=OTHER).status_code == 200
    assert Api(allowed_methods=["GET"]).answer(headers=OTHER).status_code == 403
