"""A bounded folder of downloaded models, which any number of servers may share.

    ROOT/models/NAME@COMMIT/   one model at one commit; its file `reserved` holds its full size in bytes
    ROOT/locks/NAME@COMMIT     locked, shared, by whoever needs that model to stay
    ROOT/trash/                what is being deleted
    ROOT/kernels/              compiled kernels, which are small, and are neither counted nor evicted

All coordination is by flock, so a process that is killed leaves no lock behind.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hotseat_engine.api.errors import ModelError, size_text

logger = logging.getLogger(__name__)

DEFAULT_SIZE = 100 << 30
_RESERVED = "reserved"
# A kubelet evicts pods when a node's disk has less than a tenth free.
_SPARE_DISK = 0.11


class WeightCache:
    def __init__(self, folder: Path | None = None, size: int | None = None, offline_fallback: bool = True) -> None:
        """With no folder, hub models go to the user's Hugging Face cache, where we delete nothing."""
        self.takes_hub_models = folder is not None
        self.offline_fallback = offline_fallback
        """Whether an earlier download may be used when the source cannot be reached."""
        self.root = folder or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hotseat")
        self.kernels = self.root / "kernels"
        self._size = size or DEFAULT_SIZE
        self._holds: dict[str, BinaryIO] = {}

    def hold(self, source: str, commit: str) -> Path:
        """The folder for this model, which need not exist. Nobody evicts it until `hold_only` or this process's end."""
        name = _name(source, commit)
        if name not in self._holds:
            self._holds[name] = self._lock(name, fcntl.LOCK_SH)
        return self.root / "models" / name

    def hold_only(self, models: Collection[tuple[str, str]]) -> None:
        """Holds these sources and commits, and lets go of all others."""
        for name in self._holds.keys() - {_name(*model) for model in models}:
            # Eviction goes by when a model was last needed.
            with suppress(OSError):
                os.utime(self.root / "models" / name / _RESERVED)
            self._holds.pop(name).close()
        for model in models:
            self.hold(*model)

    def commits(self, source: str) -> list[str]:
        """The source's commits that are here, complete or not, the most recently downloaded first."""
        entries = self.root.glob(f"models/{_name(source, '*')}")
        return [entry.name.partition("@")[2] for entry in sorted(entries, key=_modified, reverse=True)]

    def find(self, source: str, look: Callable[[Path], Path | None]) -> tuple[Path, str] | None:
        """What `look` finds in the newest of the source's folders, with that folder's commit. No other is held."""
        for commit in self.commits(source):
            was_held = _name(source, commit) in self._holds
            if found := look(self.hold(source, commit)):
                return found, commit
            if not was_held:
                self._holds.pop(_name(source, commit)).close()
        return None

    @contextmanager
    def downloading(self, entry: Path) -> Iterator[None]:
        """Waits for any other process that is downloading the same model."""
        with self._lock(f"{entry.name}.download", fcntl.LOCK_EX):
            entry.mkdir(parents=True, exist_ok=True)
            yield

    def make_room(self, entry: Path, more: int) -> None:
        """Evicts what has been unused for longest, until `entry` can grow by `more` bytes. Else raises ModelError."""
        with self._lock("room", fcntl.LOCK_EX):
            shutil.rmtree(self.root / "trash", ignore_errors=True)
            needed = _bytes_in(entry) + more
            others = {other: _reserved(other) for other in self.root.glob("models/*") if other != entry}
            unused = self._lock_unused(others)
            try:
                in_use = sum(size for other, size in others.items() if other not in unused)
                free = self._free_disk() + sum(map(_bytes_in, unused))
                # Nothing is evicted for a model that would not fit anyway.
                if in_use + needed > self._size:
                    raise ModelError(
                        "DiskFull",
                        f"The model needs {size_text(needed)}, and models in use take {size_text(in_use)} of the "
                        f"cache's {size_text(self._size)}. Raise cache.size.",
                    )
                require_disk(self.root, more, free)
                for victim in sorted(unused, key=lambda other: _modified(other / _RESERVED)):
                    if sum(others.values()) + needed > self._size or self._free_disk() < more:
                        self._evict(victim)
                        del others[victim]
            finally:
                for lock in unused.values():
                    lock.close()
            (entry / _RESERVED).write_text(str(needed))

    def _free_disk(self) -> int:
        usage = shutil.disk_usage(self.root)
        return max(usage.free - int(usage.total * _SPARE_DISK * self.takes_hub_models), 0)

    def _lock_unused(self, entries: Collection[Path]) -> dict[Path, BinaryIO]:
        locks = {}
        for entry in entries:
            with suppress(BlockingIOError):
                locks[entry] = self._lock(entry.name, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return locks

    def _evict(self, entry: Path) -> None:
        logger.info("Evicting %s from the weight cache", entry.name)
        # The folder is moved first, so that a kill cannot leave half of it looking complete.
        (self.root / "trash").mkdir(exist_ok=True)
        shutil.rmtree(entry.rename(self.root / "trash" / uuid.uuid4().hex), ignore_errors=True)

    def _lock(self, name: str, kind: int) -> BinaryIO:
        """Closing the file unlocks it. It is never deleted, or two processes could each lock a file of that name."""
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        file = (self.root / "locks" / name).open("a+b")
        try:
            fcntl.flock(file, kind)
        except OSError:
            file.close()
            raise
        return file


def require_disk(folder: Path, needed: int, free: int) -> None:
    if needed > free:
        raise ModelError(
            "DiskFull", f"The download needs {size_text(needed)}, but {folder} has room for {size_text(free)}."
        )


def _name(source: str, commit: str) -> str:
    readable = re.sub(r"[^\w.-]+", "-", source, flags=re.ASCII)[-80:]
    return f"{readable}-{hashlib.sha256(source.encode()).hexdigest()[:12]}@{commit}"


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _reserved(entry: Path) -> int:
    try:
        return int((entry / _RESERVED).read_text())
    except (OSError, ValueError):
        return _bytes_in(entry)


def _bytes_in(entry: Path) -> int:
    return sum(path.stat().st_size for path in entry.rglob("*") if path.is_file() and not path.is_symlink())
