"""What a worker and its caller say to each other: msgpack, each message after its length."""

import struct

import msgspec
from msgspec import Struct

from hotseat_engine.adapters.info import AdapterInfo
from hotseat_engine.api.errors import Reason
from hotseat_engine.api.request import Delta, Request, Stats
from hotseat_engine.spec.plan import Plan
from hotseat_engine.spec.prepared import Prepared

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


class PrepareAdapter(Message, frozen=True):
    """A worker's first message, with a file. It writes the tensors there and answers AdapterIsPrepared, or Failed."""

    settings: str
    """As JSON."""
    commit: str | None
    prepared: Prepared
    allow_pickle: bool
    cache_folder: str | None
    cache_size: int | None
    must_resolve: bool


class Load(Message, frozen=True):
    """A worker's first message. It answers with IsLoaded or Failed, then takes the four messages below."""

    prepared: Prepared


class Submit(Message, frozen=True):
    request: Request


class Abort(Message, frozen=True):
    request_id: int


class LoadAdapter(Message, frozen=True):
    """With the file that PrepareAdapter wrote. The answer is AdapterIsLoaded."""

    key: str


class UnloadAdapter(Message, frozen=True):
    key: str


class Log(Message, frozen=True):
    level: int
    text: str


class Progress(Message, frozen=True):
    step: str
    done: int
    total: int


class IsPrepared(Message, frozen=True):
    prepared: Prepared


class AdapterIsPrepared(Message, frozen=True):
    info: AdapterInfo


class IsLoaded(Message, frozen=True):
    backend: str
    plan: Plan
    """With the cache and the context that there turned out to be room for."""


class Failed(Message, frozen=True):
    """A worker's last message."""

    reason: Reason
    text: str


class AdapterIsLoaded(Message, frozen=True):
    key: str
    failure: Failed | None = None
    """The engine goes on without it."""


class Step(Message, frozen=True):
    deltas: list[Delta]
    stats: Stats


ToWorker = Prepare | PrepareAdapter | Load | Submit | Abort | LoadAdapter | UnloadAdapter
FromWorker = Log | Progress | IsPrepared | AdapterIsPrepared | IsLoaded | Failed | AdapterIsLoaded | Step


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
