import asyncio

import aiohttp

from hotseat_operator.cluster.observe import ask_pod
from hotseat_spec.server_status import ServerStatus


def test_a_pod_that_answers_without_end_is_cut_off(caplog):
    async def babble(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n" + b" " * 2**22)
        await reader.read()

    async def scenario():
        server = await asyncio.start_server(babble, "127.0.0.1", 0)
        async with aiohttp.ClientSession() as http:
            assert await ask_pod(http, ServerStatus, "127.0.0.1", port=server.sockets[0].getsockname()[1]) is None
        server.close()

    with caplog.at_level("DEBUG", "hotseat_operator"):
        asyncio.run(scenario())
    # Waiting for the rest would end in TimeoutError.
    assert "Invalid JSON" in caplog.text
