"""The framing of every socket between our processes: a msgpack body after its length, as 8 little-endian bytes.

The readers never read past the end of a frame, so `select` on the socket tells whether another is waiting. They raise
ConnectionError when the peer has closed the socket, even in the middle of a frame, or is not sending frames at all.
"""

import asyncio
import socket
import struct
from typing import TypeVar

from msgspec import Struct, msgpack

# The largest message is an adapter's tensors, and msgpack itself holds no byte string longer than this.
MAX_BODY_BYTES = 1 << 32

_HEADER = struct.Struct("<Q")

T = TypeVar("T")


def encode(message: Struct) -> bytes:
    body = msgpack.encode(message)
    if len(body) > MAX_BODY_BYTES:
        raise ValueError(f"A {type(message).__name__} message of {len(body)} bytes is too large to send")
    return _HEADER.pack(len(body)) + body


def send(connection: socket.socket, message: Struct) -> None:
    connection.sendall(encode(message))


def receive(connection: socket.socket, decoder: msgpack.Decoder[T]) -> T:
    size = _body_size(_read_exactly(connection, _HEADER.size))
    return decoder.decode(_read_exactly(connection, size))


async def receive_async(reader: asyncio.StreamReader, decoder: msgpack.Decoder[T]) -> T:
    try:
        size = _body_size(await reader.readexactly(_HEADER.size))
        return decoder.decode(await reader.readexactly(size))
    except asyncio.IncompleteReadError:
        raise ConnectionResetError("The peer closed the connection") from None


def _body_size(header: bytes) -> int:
    size: int = _HEADER.unpack(header)[0]
    if size > MAX_BODY_BYTES:
        raise ConnectionError(f"The peer announced a frame of {size} bytes, which is too large")
    return size


def _read_exactly(connection: socket.socket, size: int) -> bytes:
    data = b""
    # MSG_WAITALL makes this one call, unless a signal interrupts it.
    while len(data) < size:
        if not (part := connection.recv(size - len(data), socket.MSG_WAITALL)):
            raise ConnectionResetError("The peer closed the connection")
        data += part
    return data
