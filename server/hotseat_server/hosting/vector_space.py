"""Keeps one embedding model from giving way to another unasked.

The new one's vectors would be compared with the old one's in users' indexes, and nothing would fail but the results.
"""

import contextlib
import logging
from pathlib import Path

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.prepared import Prepared
from hotseat_spec.assignment import Assignment

logger = logging.getLogger(__name__)


class VectorSpace:
    """That of the embedding model which served last. With a folder, it is remembered after a restart."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder and folder / "vector-space"
        self._served: str | None = None
        self._assigned: str | None = None
        self._may_change = False
        with contextlib.suppress(OSError, ValueError):
            self._served = self._path.read_text() if self._path else None

    def follow(self, assignment: Assignment) -> None:
        self._assigned, self._may_change = assignment.vector_space, assignment.rollout.allow_embedding_change

    def check(self, prepared: Prepared, source: str) -> None:
        # The operator's word goes first, since this pod may have tried a model that the others then failed on.
        known = self._assigned or self._served
        if known and prepared.vector_space not in (None, known) and not self._may_change:
            raise ModelError(
                "EmbeddingChanged",
                f"{source} gives other vectors than the embedding model that served before it, which would spoil any "
                "index that was built with that one. If you mean to rebuild them, set rollout.allowEmbeddingChange.",
            )

    def note(self, prepared: Prepared) -> None:
        if prepared.vector_space is None or prepared.vector_space == self._served:
            return
        self._served = prepared.vector_space
        try:
            if self._path is not None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(self._served)
        except OSError as error:
            logger.warning("After a restart, the server will not know which embedding model it had: %s", error)
