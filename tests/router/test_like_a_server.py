"""The router cannot import the server, so these keep what it says by itself the same as what a server says."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from hotseat_router import paths
from hotseat_router.replies import error_body
from hotseat_server.apis.admin.guard import ADMIN_ERRORS
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.http.forwarded import Routers
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.stack import with_cors
from hotseat_spec.errors import ApiError
from hotseat_spec.paths import CLIENT_HEADER, OPERATIONS, ROUTER_HEADER
from hotseat_spec.settings import ServerSettings
from tests.router.stage import staged


def test_errors_and_paths_are_the_dialects():
    for shape in (ADMIN_ERRORS, *(dialect.errors for dialect in DIALECTS)):
        for prefix in shape.path_prefixes:
            for error in (
                ApiError(status, "Why.", "param", "code") for status in (400, 401, 403, 404, 408, 413, 429, 502, 503)
            ):
                assert error_body(prefix, error) == shape.write(error)
    for dialect in DIALECTS:
        assert OPERATIONS.keys() >= set(dialect.model_paths) and all(map(paths.is_keyless, dialect.keyless_paths))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"allowCredentials": True},
        {"allowedOrigins": ["https://own"], "allowedMethods": ["GET"], "allowedHeaders": ["X-One"]},
    ],
)
@staged
async def test_cors_is_the_servers(stage, settings):
    await stage.start(server=settings)
    server = httpx.ASGITransport(with_cors(Response(), lambda: ServerSettings.model_validate(settings)))

    def seen(status, headers):
        cors = {name.lower(): value for name, value in headers.items() if name.lower().startswith("access-control")}
        return status, cors, headers["vary"]

    for origin in ("https://own", "https://other"):
        for asked in (
            {},
            {"Method": "GET", "Headers": "x-one, content-type"},
            {"Method": "POST"},
            {"Method": "GET", "Headers": "x-two"},
            {"Method": "GET", "Private-Network": "true"},
        ):
            method = "OPTIONS" if asked else "GET"
            headers = {"Origin": origin} | {f"Access-Control-Request-{name}": value for name, value in asked.items()}
            theirs = await server.handle_async_request(httpx.Request(method, "http://h/health", headers=headers))
            ours = await stage.api.request(method, "/health", headers=headers)
            assert seen(ours.status, ours.headers) == seen(theirs.status_code, theirs.headers)


def test_a_server_takes_a_clients_address_only_from_a_router():
    routers = Routers()

    async def say_client(scope, receive, send):
        await Response(RequestRecord.of(scope).client)(scope, receive, send)

    async def ask(wrap, peer, headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(wrap(say_client), client=(peer, 1))) as client:
            return (await client.get("http://h/status", headers=headers)).text

    async def run():
        claim = {CLIENT_HEADER: "client", ROUTER_HEADER: "1"}
        await ask(routers.notice, "router", {ROUTER_HEADER: "1"})
        await ask(routers.notice, "kubelet", {})
        peers = ("router", "kubelet", "stranger", "stranger")
        assert [await ask(routers.believe, peer, claim) for peer in peers] == ["client", *peers[1:]]

    asyncio.run(run())
