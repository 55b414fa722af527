"""What all downloads have in common: which files, in which order, and how to say what went wrong."""

import errno
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from hotseat_engine.errors import ModelError
from hotseat_engine.models.checkpoint import INDEX_FILE, SINGLE_FILE, shard_names, weight_files
from hotseat_engine.prepared import OnProgress

SMALL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", INDEX_FILE),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)

Advance = Callable[[int], None]
"""Takes the number of bytes that have just arrived."""


@dataclass(frozen=True)
class Remote:
    """One model at one commit."""

    source: str
    files: Collection[str]
    size_of: Callable[[str], int]
    fetch: Callable[[str, Advance], object]
    """Makes the file appear in the model's folder, whole or not at all."""


def download(
    remote: Remote, folder: Path, make_room: Callable[[int], None], check: Callable[[Path], object], report: OnProgress
) -> None:
    """Fetches what the folder lacks. `check` sees it before the weights come, and may raise to spare the download."""
    _fetch(remote, folder, [name for name in SMALL_FILES if name in remote.files], make_room, report)
    check(folder)
    if SINGLE_FILE not in remote.files and INDEX_FILE not in remote.files:
        problem = f"{remote.source} has no {SINGLE_FILE} or {INDEX_FILE}. Only safetensors weights load."
        raise ModelError("BadWeights", problem)
    weights = [SINGLE_FILE] if SINGLE_FILE in remote.files else shard_names(folder / INDEX_FILE)
    if absent := [name for name in weights if name not in remote.files]:
        raise ModelError("BadWeights", f"{remote.source} lacks {absent[0]}, which its {INDEX_FILE} names.")
    _fetch(remote, folder, weights, make_room, report)


def is_whole(folder: Path) -> bool:
    """The weights are fetched last, so they vouch for the rest."""
    try:
        return all(file.exists() for file in weight_files(folder))
    except ModelError:
        return False


def disk_error(error: Exception, cache: Path | str) -> ModelError | None:
    """The error in plain words, if it is the cache's disk that failed."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ModelError("DiskFull", f"The disk of {cache} filled up during the download.")
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return ModelError("AccessDenied", f"The server may not write to its cache, {cache}.")
    return None


def _fetch(
    remote: Remote, folder: Path, names: list[str], make_room: Callable[[int], None], report: OnProgress
) -> None:
    missing = [name for name in names if not (folder / name).exists()]
    if not missing:
        return
    lock, done = threading.Lock(), 0

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            report("Downloading", min(done, total), total)

    with ThreadPoolExecutor(4) as threads:
        total = sum(threads.map(remote.size_of, missing))
        make_room(total)
        advance(0)
        list(threads.map(lambda name: remote.fetch(name, advance), missing))
