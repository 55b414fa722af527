"""What rank 0 and a follower say to each other: msgpack, each message after its length."""

import socket
import struct
from typing import Any

import msgspec
from msgspec import Struct

from hotseat_engine.api.errors import Reason
from hotseat_engine.execution.layout import Step
from hotseat_engine.spec.prepared import Prepared

_LENGTH = struct.Struct("<Q")


class Join(Struct, tag=True, array_like=True):
    """Rank 0's first message."""

    prepared: Prepared
    rank: int
    store: str
    """The file that the ranks meet in, or under torchrun the prefix of their keys in its store."""


class PutAdapter(Struct, tag=True, array_like=True):
    number: int
    tensors: bytes
    """As safetensors."""


class Hello(Struct, tag=True, array_like=True):
    """The first message of a follower that torchrun started."""

    rank: int


class Failed(Struct, tag=True, array_like=True):
    """A follower's last message."""

    reason: Reason
    text: str


Order = Join | Step | PutAdapter


def send(connection: socket.socket, message: Struct) -> None:
    body = msgspec.msgpack.encode(message)
    connection.sendall(_LENGTH.pack(len(body)) + body)


def receive(connection: socket.socket, kind: Any) -> Any:
    """Raises OSError once the other side is gone."""
    (length,) = _LENGTH.unpack(_read(connection, _LENGTH.size))
    return msgspec.msgpack.decode(_read(connection, length), type=kind)


def tune(connection: socket.socket) -> socket.socket:
    """Between hosts: steps go out at once, and a host that vanishes is noticed within 15 s."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 15_000}
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := connection.recv(min(size - len(data), 1 << 24))):
            raise ConnectionResetError
        data += part
    return data
