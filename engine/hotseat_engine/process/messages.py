"""What a worker and its caller say to each other: msgpack, each message after its length."""

import struct

import msgspec
from msgspec import Struct

from hotseat_engine.errors import Reason
from hotseat_engine.prepared import Prepared
from hotseat_engine.request import Delta, Request, Stats

LENGTH = struct.Struct("<I")


class Message(Struct, tag=True, frozen=True, array_like=True):
    pass


class Prepare(Message, frozen=True):
    """A worker's first message. It answers with IsPrepared or Failed, and holds the files until it is ended."""

    revision: str
    """As JSON."""
    cache_folder: str | None
    cache_size: int | None
    must_resolve: bool
    require_gpu: bool
    memory_limit: int | None


class Load(Message, frozen=True):
    """A worker's first message. It answers with IsLoaded or Failed, then takes Submit and Abort."""

    prepared: Prepared


class Submit(Message, frozen=True):
    request: Request


class Abort(Message, frozen=True):
    request_id: int


class Log(Message, frozen=True):
    level: int
    text: str


class Progress(Message, frozen=True):
    step: str
    done: int
    total: int


class IsPrepared(Message, frozen=True):
    prepared: Prepared


class IsLoaded(Message, frozen=True):
    backend: str


class Failed(Message, frozen=True):
    """A worker's last message."""

    reason: Reason
    text: str


class Step(Message, frozen=True):
    deltas: list[Delta]
    stats: Stats


ToWorker = Prepare | Load | Submit | Abort
FromWorker = Log | Progress | IsPrepared | IsLoaded | Failed | Step


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
