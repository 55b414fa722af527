"""The requests of a batch, and which have a result. They are on disk, so memory does not grow with their number."""

import hashlib
import itertools
import json
import re
import sqlite3
from collections.abc import Callable, Iterator
from typing import Literal

from hotseat_server.batch.requests import BatchRequest

_ID = re.compile(r"batch_req_h[0-9a-f]{32}")
_COLUMNS = ", ".join(BatchRequest._fields)
_SCHEMA = f"""
PRAGMA journal_mode = OFF;
CREATE TABLE requests ({_COLUMNS});
CREATE UNIQUE INDEX by_id ON requests (id);
CREATE TABLE names (name PRIMARY KEY, first_id, first_place, count) WITHOUT ROWID;
CREATE TABLE done (id PRIMARY KEY) WITHOUT ROWID;
"""


class Ledger:
    def __init__(self) -> None:
        # With no name, SQLite makes a temporary file that not even a kill leaves behind.
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)
        self.size = 0

    def add(self, request: BatchRequest) -> None:
        """Gives the request a digest of itself as its id, so a later run matches its result even if lines moved."""
        content = _digest(json.dumps([request.custom_id, request.url]).encode(), request.body)
        name = content if request.custom_id is None else _digest(request.custom_id.encode())
        earlier = self._db.execute("SELECT first_place, count FROM names WHERE name = ?", [name]).fetchone()
        first_place, count = earlier or (request.place, 0)
        request = request._replace(id=f"batch_req_h{_digest(content, b'%d' % count).hex()}")
        self._db.execute(
            "INSERT INTO names VALUES (?, ?, ?, 1) ON CONFLICT (name) DO UPDATE SET count = count + 1",
            [name, request.id, first_place],
        )
        if count and request.code is None:
            problem = f"The custom_id {request.custom_id!r:.100} is already used on {first_place}."
            request = request._replace(code="duplicate_custom_id", problem=problem)
        row = request._replace(body=b"") if request.code else request
        self._db.execute(f"INSERT INTO requests VALUES ({', '.join('?' * len(row))})", row)
        self.size += 1

    def mark_done(self, result_id: str, custom_id: str | None) -> Literal["marked", "unknown", "repeated"]:
        """A result that another program wrote is matched by its custom_id alone."""
        if _ID.fullmatch(result_id):
            found = self._db.execute("SELECT id FROM requests WHERE id = ?", [result_id]).fetchone()
        else:
            name = custom_id and _digest(custom_id.encode())
            found = self._db.execute("SELECT first_id FROM names WHERE name = ?", [name]).fetchone()
        if found is None:
            return "unknown"
        return "marked" if self._db.execute("INSERT OR IGNORE INTO done VALUES (?)", found).rowcount else "repeated"

    def needs_model(self) -> bool:
        """Whether any remaining request can be sent. The others get their error with no model."""
        return any(request.code is None for request in self.remaining())

    def remaining(self) -> Iterator[BatchRequest]:
        """The requests that have no result, in the file's order."""
        query = f"SELECT {_COLUMNS} FROM requests WHERE id NOT IN done ORDER BY rowid"
        return map(BatchRequest._make, self._db.execute(query))

    def remaining_by_model(
        self, index_of: Callable[[str], int | None]
    ) -> Iterator[tuple[int | None, Iterator[BatchRequest]]]:
        """The same requests, grouped by their model's index. Those that no model will get come first, under None."""
        self._db.create_function("index_of", 1, index_of)
        # Only the row ids are sorted, since sorting the bodies would double the temporary space.
        rows = self._db.execute(
            "SELECT CASE WHEN code IS NULL THEN index_of(model) END, rowid FROM requests WHERE id NOT IN done "
            "ORDER BY 1, 2"
        )
        query = f"SELECT {_COLUMNS} FROM requests WHERE rowid = ?"
        for index, group in itertools.groupby(rows, lambda row: row[0]):
            yield index, (BatchRequest._make(self._db.execute(query, [rowid]).fetchone()) for _, rowid in group)

    def close(self) -> None:
        self._db.close()


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()[:16]
