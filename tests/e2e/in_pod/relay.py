"""Passes each connection on port 8080 to port 80 of the given address."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def relay(client_reader, client_writer):
    with closing(client_writer), suppress(OSError):
        reader, writer = await asyncio.open_connection(sys.argv[1], 80)
        await asyncio.gather(copy(client_reader, writer), copy(reader, client_writer))


async def main():
    server = await asyncio.start_server(relay, "0.0.0.0", 8080)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
