"""What a slot remembers from one revision to the next. With a state folder, some of it outlasts a restart."""

import contextlib
import hashlib
import logging
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.prepared import Prepared
from hotseat_server.hosting.interfaces import MetricLabels
from hotseat_server.hosting.loaded_model import LastGood
from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.base import Record
from hotseat_spec.server_status import ServerEvent, Strategy

logger = logging.getLogger(__name__)

_MARKER_FILE = "loading.json"
_VECTOR_SPACE_FILE = "vector-space"


class StateFolder:
    """The files in --state-dir. With no folder, or one that cannot be written, switching works all the same."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def read(self, name: str) -> str | None:
        try:
            return (self._path / name).read_text() if self._path else None
        except (OSError, ValueError):
            return None

    def write(self, name: str, text: str, warning: str) -> None:
        """Logs `warning` if the file cannot be written."""
        try:
            if self._path is not None:
                self._path.mkdir(parents=True, exist_ok=True)
                (self._path / name).write_text(text)
        except OSError as error:
            logger.warning("%s: %s", warning, error)

    def remove(self, name: str) -> None:
        if self._path is not None:
            with contextlib.suppress(OSError):
                (self._path / name).unlink()


class LoadAttempt(Record):
    revision: str
    fallback: Revision | None = None
    strategy: str | None = None
    """rollout.strategy, which is the one setting outside a revision that changes how much memory its load takes."""
    is_repeat: bool = False
    """The same load has got a process killed before."""

    def is_repeated_by(self, assignment: Assignment) -> bool:
        return self.revision == assignment.wanted.id and self.strategy in (None, assignment.rollout.strategy)


def _parse_marker(text: str | None) -> LoadAttempt | None:
    try:
        return LoadAttempt.model_validate_json(text) if text else None
    except ValueError:
        return None


class _SlotLog(logging.LoggerAdapter[logging.Logger]):
    """Begins each line with the model's name, where a server has several."""

    def __init__(self, name: str | None) -> None:
        super().__init__(logger)
        self._prefix = f"{name}: " if name else ""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        self.logger.log(level, f"%s{msg}", self._prefix, *args, **kwargs)


class SlotHistory:
    def __init__(self, folder: StateFolder, name: str | None = None, events: deque[ServerEvent] | None = None) -> None:
        """`name` is None for a server's only model. All slots of a host share `events`."""
        self.labels, self.log = MetricLabels(name or ""), _SlotLog(name)
        self.strategy: Strategy | None = None
        """The strategy of the current or the latest switch."""
        self._folder, self.name, self._events = folder, name, deque() if events is None else events
        # A name may hold any character, and two may differ only in case.
        prefix = f"{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:16]}-" if name else ""
        self._marker_file, self._vector_space_file = prefix + _MARKER_FILE, prefix + _VECTOR_SPACE_FILE
        self.vector_space = folder.read(self._vector_space_file)
        self.interrupted_load = _parse_marker(folder.read(self._marker_file))
        """The load during which an earlier process was killed, until the supervisor has dealt with that."""
        self.shares_blame = False
        """Other models were loading then too."""

    def record_event(self, reason: str, message: str) -> None:
        """Keeps an event for /status, where the operator finds it."""
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        self._events.append(ServerEvent(time=now, reason=reason, message=message, model=self.name))

    def warn(self, reason: str, message: str) -> None:
        self.log.warning("%s", message)
        self.record_event(reason, message)

    def erase(self) -> None:
        """Removes the files of a model that is gone for good."""
        self.clear_crash_marker()
        self._folder.remove(self._vector_space_file)

    def write_crash_marker(self, attempt: LoadAttempt) -> None:
        """Running out of memory kills the whole container. The marker stops later processes from repeating that."""
        warning = "If this load gets the server killed, it will not know after a restart"
        self._folder.write(self._marker_file, attempt.model_dump_json(exclude_unset=True), warning)

    def clear_crash_marker(self) -> None:
        self._folder.remove(self._marker_file)

    def check_vector_space(self, prepared: Prepared | LastGood, source: str, assignment: Assignment) -> None:
        """A new embedding model's vectors would be compared with the old model's in users' indexes, with no error."""
        # The operator's record goes first, since this pod may have served a model that other pods then failed on.
        known = assignment.vector_space or self.vector_space
        if known and prepared.vector_space not in (None, known) and not assignment.rollout.allow_embedding_change:
            field = "allowEmbeddingChange in its entry" if assignment.is_entry else "rollout.allowEmbeddingChange"
            raise ModelError(
                "EmbeddingChanged",
                f"{source} gives other vectors than the embedding model that served before it, which would spoil any "
                f"index that was built with that one. If you mean to rebuild them, set {field}.",
            )

    def remember_vector_space(self, vector_space: str | None) -> None:
        if vector_space is not None and vector_space != self.vector_space:
            self.vector_space = vector_space
            warning = "After a restart, the server will not know which embedding model it had"
            self._folder.write(self._vector_space_file, vector_space, warning)
