"""Keeps recent responses in memory, for the requests that continue them.

A response has only its own input and output, and names the one before it. Equal items are kept once, since most clients
send their whole history and their tools again with each turn.
"""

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
_ENTRY_BYTES, _PART_BYTES, _POINTER_BYTES = 700, 300, 8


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
    users: int = 0


class ResponseStore:
    """The least recently used response is forgotten first."""

    def __init__(self, capacity: Callable[[], int]) -> None:
        self.size = 0
        self._capacity = capacity
        self._entries: OrderedDict[tuple[Owner, str], _Entry] = OrderedDict()
        self._shared: dict[Item | bytes, _Shared] = {}

    def put(self, owner: Owner, echo: bytes, rest: Json, inputs: Sequence[Item], outputs: Sequence[Item]) -> bool:
        """Says whether the response, which has the fields of `echo` and `rest`, is now stored."""
        key = (owner, rest["id"])
        self._entries[key] = entry = _Entry(
            previous_id=rest["previous_response_id"],
            inputs=tuple(map(self._share, inputs)),
            outputs=tuple(map(self._share, outputs)),
            echo=self._share(echo),
            rest=msgspec.json.encode(rest),
        )
        self.size += entry.own_size
        self._use_chain(owner, rest["id"])
        capacity = self._capacity()
        # A response that cannot fit must not push all others out.
        if entry.own_size + sum(map(_size_of, set(entry.parts))) > capacity:
            self._forget(key)
        while self.size > capacity:
            self._forget(next(iter(self._entries)))
        return key in self._entries

    def get(self, owner: Owner, response_id: str) -> Json:
        if (entry := self._entries.get((owner, response_id))) is None:
            raise not_stored(response_id, None)
        return raw_fields(entry.echo) | raw_fields(entry.rest)

    def delete(self, owner: Owner, response_id: str) -> None:
        if (owner, response_id) not in self._entries:
            raise not_stored(response_id, None)
        self._forget((owner, response_id))

    def history(self, owner: Owner, response_id: str) -> list[Item]:
        """The whole conversation up to the end of that response. If any of it is lost, that is an error."""
        chain = self._use_chain(owner, response_id)
        if (missing := chain[-1].previous_id if chain else response_id) is not None:
            raise not_stored(missing, "previous_response_id")
        return [item for entry in reversed(chain) for item in (*entry.inputs, *entry.outputs)]

    def item(self, owner: Owner, name: str) -> Item:
        """The output item with this id."""
        suffix, length = name.rpartition("_")[2], _TAG_LENGTH + _RANDOM_LENGTH
        key, index = (owner, _PREFIX + suffix[:length]), suffix[length:]
        entry = self._entries.get(key)
        if entry is None or not (index.isdecimal() and len(index) < 10 and int(index) < len(entry.outputs)):
            raise not_stored(name, "input")
        self._entries.move_to_end(key)
        return entry.outputs[int(index)]

    def _use_chain(self, owner: Owner, response_id: str | None) -> list[_Entry]:
        """What is stored of a chain, newest first. Its start is used last, and so outlives all that depends on it."""
        chain = []
        while response_id is not None and (entry := self._entries.get((owner, response_id))):
            self._entries.move_to_end((owner, response_id))
            chain.append(entry)
            response_id = entry.previous_id
        return chain

    def _share(self, part: _Part) -> _Part:
        shared = self._shared.setdefault(part, _Shared(part))
        if not shared.users:
            self.size += _size_of(part)
        shared.users += 1
        return cast(_Part, shared.part)

    def _forget(self, key: tuple[Owner, str]) -> None:
        entry = self._entries.pop(key)
        self.size -= entry.own_size
        for part in entry.parts:
            shared = self._shared[part]
            shared.users -= 1
            if not shared.users:
                del self._shared[part]
                self.size -= _size_of(part)


def _size_of(part: Item | bytes) -> int:
    """Python may add a string's UTF-8 to it at any time, which would change `sys.getsizeof`."""
    if isinstance(part, bytes):
        return _PART_BYTES + len(part)
    return _PART_BYTES + sum(sys.getsizeof("") + len(text) * (1 if text.isascii() else 4) for text in part[1:])
