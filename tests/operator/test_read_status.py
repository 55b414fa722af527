import asyncio

import aiohttp
import pytest
from pydantic import ValidationError

from hotseat_operator.cluster.observe import read_status


def test_a_pod_that_answers_without_end_is_cut_off():
    async def babble(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n" + b" " * 2**20)
        await reader.read()

    async def scenario():
        server = await asyncio.start_server(babble, "127.0.0.1", 0)
        async with aiohttp.ClientSession() as http:
            # Waiting for the rest would end in TimeoutError.
            with pytest.raises(ValidationError):
                await read_status(http, f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/status")
        server.close()

    asyncio.run(scenario())
