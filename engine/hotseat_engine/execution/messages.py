"""The messages between rank 0 and a worker rank."""

from msgspec import Struct, msgpack

from hotseat_engine.api.errors import Reason
from hotseat_engine.execution.layout import Step
from hotseat_engine.spec.prepared import Prepared


class JoinGroup(Struct, tag=True, array_like=True):
    """Rank 0's first message, which has a worker rank join the process group and load its shard of the model."""

    prepared: Prepared
    rank: int
    store: str
    """The path of the ranks' FileStore, or under torchrun the prefix of their keys in its store."""


class PutAdapter(Struct, tag=True, array_like=True):
    number: int
    tensors: bytes
    """In the safetensors format."""


class ParkRank(Struct, tag=True, array_like=True):
    kept: list[list[int]]
    """For each cache group, the blocks or slots to keep."""


class WakeRank(Struct, tag=True, array_like=True):
    pass


class SettleRank(Struct, tag=True, array_like=True):
    pass


class RankHello(Struct, tag=True, array_like=True):
    """The first message of a worker rank that torchrun started, which tells rank 0 who has connected."""

    rank: int


class RankFailed(Struct, tag=True, array_like=True):
    """A worker rank's last message."""

    reason: Reason
    text: str


Command = JoinGroup | Step | PutAdapter | ParkRank | WakeRank | SettleRank

COMMAND_DECODER: msgpack.Decoder[Command] = msgpack.Decoder(Command)
HELLO_DECODER = msgpack.Decoder(RankHello)
FAILURE_DECODER = msgpack.Decoder(RankFailed)
