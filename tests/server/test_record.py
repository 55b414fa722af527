import asyncio
import hashlib

import pytest

from hotseat_server.http.access import Keys, RequireKey
from hotseat_server.http.record import RequestRecord


@pytest.mark.parametrize(
    ("key", "peer", "client"),
    [
        (b"valid", ("10.0.0.7", 4000), hashlib.sha256(b"valid").hexdigest()),
        (b"made-up", ("10.0.0.7", 4000), "10.0.0.7"),
        (b"", None, ""),
    ],
)
def test_a_client_is_known_by_its_valid_key_or_else_by_its_address(key, peer, client):
    async def route(scope, receive, send):
        pass

    scope = {"type": "http", "path": "/version", "headers": [(b"x-api-key", key)], "client": peer}
    asyncio.run(RequireKey(route, Keys([b"valid"], [], None), (), None)(scope, None, None))
    assert RequestRecord.of(scope).client == client
