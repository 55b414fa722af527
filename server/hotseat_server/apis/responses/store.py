"""Keeps recent responses in memory, for the requests that continue them.

A response has only its own input and output, and names the one before it. A key's equal items are kept once, since most
clients send their whole history and their tools again with each turn.
"""

import heapq
import secrets
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import msgspec

from hotseat_server.apis.responses.history import Item
from hotseat_server.http.reply import Json
from hotseat_spec.stored import not_stored

Owner = bytes | None
"""The digest of an API key. Requests with no key all have one owner."""
_Part = TypeVar("_Part", Item, bytes)

_PREFIX = "resp_"
_TAG_LENGTH, _RANDOM_LENGTH = 8, 32
# These are upper bounds on what Python takes for a record and its place in a dictionary, beside the texts.
_OWNER_BYTES, _ENTRY_BYTES, _PART_BYTES, _POINTER_BYTES = 1000, 700, 300, 8


def new_response_id(replica_tag: str) -> str:
    return f"{_PREFIX}{replica_tag}{secrets.token_hex(_RANDOM_LENGTH // 2)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says which response and which of its outputs the item is, so items need no index of their own."""
    return f"{prefix}_{response_id.removeprefix(_PREFIX)}{index}"


def raw_fields(encoded: bytes) -> Json:
    """The fields of a JSON object, with values that stay encoded, which is quick for any size."""
    return msgspec.json.decode(encoded, type=dict[str, msgspec.Raw])


@dataclass(frozen=True, slots=True, kw_only=True)
class _Entry:
    previous_id: str | None
    inputs: tuple[Item, ...]
    outputs: tuple[Item, ...]
    echo: bytes
    """The JSON of the fields that the response repeats from its request."""
    rest: bytes
    """The JSON of its other fields."""

    @property
    def parts(self) -> tuple[Item | bytes, ...]:
        return (*self.inputs, *self.outputs, self.echo)

    @property
    def own_size(self) -> int:
        return _ENTRY_BYTES + len(self.rest) + _POINTER_BYTES * (len(self.inputs) + len(self.outputs))


@dataclass(slots=True)
class _Shared:
    part: Item | bytes
    size: int
    users: int = 0


class _OwnedResponses:
    """The responses of one key, with the least recently used first."""

    def __init__(self) -> None:
        self.size = _OWNER_BYTES
        self.entries: OrderedDict[str, _Entry] = OrderedDict()
        self._shared: dict[Item | bytes, _Shared] = {}

    def add(self, echo: bytes, rest: Json, inputs: Sequence[Item], outputs: Sequence[Item]) -> int:
        """Returns the size that the response would have if it were the only one."""
        self.entries[rest["id"]] = entry = _Entry(
            previous_id=rest["previous_response_id"],
            inputs=tuple(map(self._share, inputs)),
            outputs=tuple(map(self._share, outputs)),
            echo=self._share(echo),
            rest=msgspec.json.encode(rest),
        )
        self.size += entry.own_size
        self.use_chain(rest["id"])
        return _OWNER_BYTES + entry.own_size + sum(self._shared[part].size for part in set(entry.parts))

    def use_chain(self, response_id: str | None) -> list[_Entry]:
        """What is stored of a chain, newest first. Its start is used last, and so outlives all that depends on it."""
        chain = []
        while response_id is not None and (entry := self.entries.get(response_id)):
            self.entries.move_to_end(response_id)
            chain.append(entry)
            response_id = entry.previous_id
        return chain

    def forget(self, response_id: str) -> None:
        entry = self.entries.pop(response_id)
        self.size -= entry.own_size
        for part in entry.parts:
            shared = self._shared[part]
            shared.users -= 1
            if not shared.users:
                del self._shared[part]
                self.size -= shared.size

    def _share(self, part: _Part) -> _Part:
        if (shared := self._shared.get(part)) is None:
            shared = self._shared[part] = _Shared(part, _size_of(part))
            self.size += shared.size
        shared.users += 1
        return cast(_Part, shared.part)


class ResponseStore:
    """Room is taken from the key that holds the most, so no key can push another below an equal share."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self._capacity = capacity
        self._owners: dict[Owner, _OwnedResponses] = {}

    @property
    def size(self) -> int:
        return sum(owned.size for owned in self._owners.values())

    def put(self, owner: Owner, echo: bytes, rest: Json, inputs: Sequence[Item], outputs: Sequence[Item]) -> bool:
        """Says whether the response, which has the fields of `echo` and `rest`, is now stored."""
        owned = self._owners[owner] = self._of(owner)
        # A response that cannot fit must not push all others out.
        if owned.add(echo, rest, inputs, outputs) > self._capacity():
            self._forget(owner, rest["id"])
        self._make_room()
        return rest["id"] in owned.entries

    def get(self, owner: Owner, response_id: str) -> Json:
        if (entry := self._of(owner).entries.get(response_id)) is None:
            raise not_stored(response_id, None)
        return raw_fields(entry.echo) | raw_fields(entry.rest)

    def delete(self, owner: Owner, response_id: str) -> None:
        if response_id not in self._of(owner).entries:
            raise not_stored(response_id, None)
        self._forget(owner, response_id)

    def history(self, owner: Owner, response_id: str) -> list[Item]:
        """The whole conversation up to the end of that response. If any of it is lost, that is an error."""
        chain = self._of(owner).use_chain(response_id)
        if (missing := chain[-1].previous_id if chain else response_id) is not None:
            raise not_stored(missing, "previous_response_id")
        return [item for entry in reversed(chain) for item in (*entry.inputs, *entry.outputs)]

    def item(self, owner: Owner, name: str) -> Item:
        """The output item with this id."""
        suffix, length = name.rpartition("_")[2], _TAG_LENGTH + _RANDOM_LENGTH
        entries, response_id, index = self._of(owner).entries, _PREFIX + suffix[:length], suffix[length:]
        entry = entries.get(response_id)
        if entry is None or not (index.isdecimal() and len(index) < 10 and int(index) < len(entry.outputs)):
            raise not_stored(name, "input")
        entries.move_to_end(response_id)
        return entry.outputs[int(index)]

    def _of(self, owner: Owner) -> _OwnedResponses:
        return self._owners.get(owner) or _OwnedResponses()

    def _forget(self, owner: Owner, response_id: str) -> None:
        self._owners[owner].forget(response_id)
        if not self._owners[owner].entries:
            del self._owners[owner]

    def _make_room(self) -> None:
        if (excess := self.size - self._capacity()) <= 0:
            return
        largest = [(-owned.size, number, owner) for number, (owner, owned) in enumerate(self._owners.items())]
        heapq.heapify(largest)
        while excess > 0:
            negated, number, owner = heapq.heappop(largest)
            self._forget(owner, next(iter(self._owners[owner].entries)))
            excess += negated
            if owned := self._owners.get(owner):
                excess += owned.size
                heapq.heappush(largest, (-owned.size, number, owner))


def _size_of(part: Item | bytes) -> int:
    """Python may attach its UTF-8 to a string that is not ASCII at any time, so that counts from the start."""
    if isinstance(part, bytes):
        return _PART_BYTES + len(part)
    return _PART_BYTES + sum(sys.getsizeof(text) + (0 if text.isascii() else len(text.encode())) for text in part[1:])
