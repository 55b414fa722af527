"""A note on disk of the revision that is being loaded.

Running out of memory kills the whole container, supervisor and all. The next one finds the note, and knows not to
try the same thing again.
"""

import contextlib
import logging
from pathlib import Path

from hotseat_spec.assignment import Revision
from hotseat_spec.base import Record

logger = logging.getLogger(__name__)


class Attempt(Record):
    revision: str
    fallback: Revision | None = None


class AttemptNote:
    """With no folder, or one that cannot be written, switching works all the same."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / "loading.json"

    def read(self) -> Attempt | None:
        try:
            return Attempt.model_validate_json(self._path.read_bytes()) if self._path else None
        except (OSError, ValueError):
            return None

    def write(self, attempt: Attempt) -> None:
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(attempt.model_dump_json(exclude_unset=True))
        except OSError as error:
            logger.warning("If this load gets the server killed, it will not know after a restart: %s", error)

    def clear(self) -> None:
        if self._path is not None:
            with contextlib.suppress(OSError):
                self._path.unlink()
