"""A bounded folder of downloaded models, which any number of servers may share.

    ROOT/models/NAME@COMMIT/   one model at one commit; its file `reserved` holds its full size in bytes
    ROOT/locks/NAME@COMMIT     locked, shared, by whoever needs that model to stay
    ROOT/waits/                until when a source with a rate limit is left alone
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
import stat
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hotseat_engine.api.errors import ModelError, size_text
from hotseat_engine.loading.sources import locks
from hotseat_engine.loading.sources.transfer import DOWNLOADING
from hotseat_engine.spec.prepared import OnProgress, no_progress

logger = logging.getLogger(__name__)

# With no size set, unused models are kept up to this size, or up to half of the room on the disk if that is more.
_MIN_KEPT_BYTES = 100 << 30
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
        self._size = size
        self._holds: dict[str, BinaryIO] = {}
        self._exclusive: list[BinaryIO] = []

    def hold(self, source: str, commit: str, report: OnProgress = no_progress) -> Path:
        """The folder for this model, which need not exist. Nobody evicts it until `hold_only` or this process's end."""
        name = _name(source, commit)
        if name not in self._holds:
            self._holds[name] = locks.lock(self.root / "locks" / name, fcntl.LOCK_SH, lambda: self._show_alive(report))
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

    def find(
        self, source: str, look: Callable[[Path], Path | None], report: OnProgress = no_progress
    ) -> tuple[Path, str] | None:
        """What `look` finds in the newest of the source's folders, with that folder's commit. No other is held."""
        for commit in self.commits(source):
            was_held = _name(source, commit) in self._holds
            if found := look(self.hold(source, commit, report)):
                return found, commit
            if not was_held:
                self._holds.pop(_name(source, commit)).close()
        return None

    @contextmanager
    def downloading(
        self, entry: Path, report: OnProgress = no_progress, lock: Path | None = None
    ) -> Iterator[Callable[[], None]]:
        """Waits for any other process that downloads into `entry`. Gives a function to call while work goes on."""

        def look() -> int:
            # A server of an earlier release does not touch its lock, but its download grows.
            size = _bytes_in(entry)
            report(DOWNLOADING, size, max(size, _reserved(entry)))
            return size

        held = locks.lock(lock or self.root / "locks" / f"{entry.name}.download", fcntl.LOCK_EX, look)
        with self._holding(held):
            entry.mkdir(parents=True, exist_ok=True)
            yield lambda: locks.touch(held)

    def make_room(self, entry: Path, more: int, report: OnProgress = no_progress) -> None:
        """Evicts what has been unused for longest, until `entry` can grow by `more` bytes. Else raises ModelError."""
        room = locks.lock(self.root / "locks" / "room", fcntl.LOCK_EX, lambda: self._show_alive(report))
        with self._holding(room), ExitStack() as unused_locks:
            self._empty_trash(report)
            needed = _bytes_in(entry) + more
            others = {other: _reserved(other) for other in self.root.glob("models/*") if other != entry}
            unused = []
            for other in others:
                if held := locks.try_lock(self.root / "locks" / other.name, fcntl.LOCK_EX):
                    unused_locks.enter_context(self._holding(held))
                    unused.append(other)
            in_use = sum(size for other, size in others.items() if other not in unused)
            # Nothing is evicted for a model that would not fit anyway.
            if self._size and in_use + needed > self._size:
                raise ModelError(
                    "DiskFull",
                    f"The model needs {size_text(needed)}, and models in use take {size_text(in_use)} of the "
                    f"cache's {size_text(self._size)}. Raise cache.size, or the pod's limit on ephemeral-storage.",
                )
            # Other downloads have yet to write some of what they have reserved.
            promised = sum(max(size - _bytes_in(other), 0) for other, size in others.items() if other not in unused)
            require_disk(self.root, more, max(self._free_disk() + sum(map(_bytes_in, unused)) - promised, 0))
            kept = self._size or max(_MIN_KEPT_BYTES, (self._free_disk() + _bytes_in(self.root / "models")) // 2)
            for victim in sorted(unused, key=lambda other: _modified(other / _RESERVED)):
                if sum(others.values()) + needed > kept or self._free_disk() < more + promised:
                    self._evict(victim, report)
                    del others[victim]
            (entry / _RESERVED).write_text(str(needed))

    def _free_disk(self) -> int:
        usage = shutil.disk_usage(self.root)
        return max(usage.free - int(usage.total * _SPARE_DISK * self.takes_hub_models), 0)

    def _evict(self, entry: Path, report: OnProgress) -> None:
        logger.info("Evicting %s from the weight cache", entry.name)
        # The folder is moved first, so that a kill cannot leave half of it looking complete.
        (self.root / "trash").mkdir(exist_ok=True)
        entry.rename(self.root / "trash" / uuid.uuid4().hex)
        self._empty_trash(report)

    def _empty_trash(self, report: OnProgress) -> None:
        """Deletes one file at a time, since a large model can take minutes."""
        for folder, _, names in os.walk(self.root / "trash"):
            for name in names:
                with suppress(OSError):
                    Path(folder, name).unlink()
                self._show_alive(report)
        shutil.rmtree(self.root / "trash", ignore_errors=True)

    @contextmanager
    def _holding(self, lock: BinaryIO) -> Iterator[None]:
        self._exclusive.append(lock)
        try:
            yield
        finally:
            self._exclusive.remove(lock)
            lock.close()

    def _show_alive(self, report: OnProgress) -> None:
        """Tells this job's server, and all who wait for its locks, that it works though no bytes arrive."""
        report(DOWNLOADING, 0, 0)
        for lock in self._exclusive:
            locks.touch(lock)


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
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _reserved(entry: Path) -> int:
    try:
        return int((entry / _RESERVED).read_text())
    except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError):
        return _bytes_in(entry)


def _bytes_in(entry: Path) -> int:
    total = 0
    for folder, _, names in os.walk(entry):
        for name in names:
            # Another process may be renaming the files that it downloads.
            with suppress(FileNotFoundError):
                status = Path(folder, name).lstat()
                total += status.st_size * stat.S_ISREG(status.st_mode)
    return total
