"""What all downloads have in common: which files, in which order, and how to say what went wrong."""

import errno
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading import pooling
from hotseat_engine.loading.formats import quantization
from hotseat_engine.loading.formats.huggingface import PICKLES, SAFETENSORS, HuggingFaceFolder, weight_file_names
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.spec.prepared import OnProgress, no_progress
from hotseat_engine.tokenization.tokenizer import VOCABULARY_FILES

_TOKENIZER_SETTINGS = (
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "chat_template.jinja"),
)
_MODEL_SETTINGS = ("generation_config.json", SAFETENSORS[1], *pooling.SETTINGS_FILES, *quantization.SETTINGS_FILES)

Advance = Callable[[int], None]
"""Takes the number of bytes that have just arrived."""


@dataclass(frozen=True)
class FileFilter:
    """Which of a source's files to fetch."""

    weights: bool = True
    """If false, only the tokenizer is fetched."""
    pickles: bool = False
    code: bool = False

    @property
    def marker_files(self) -> tuple[str, ...]:
        """A source that has none of these files is not of this kind."""
        return ("config.json",) if self.weights else ("tokenizer_config.json", "config.json", "tokenizer.json")

    @property
    def kind(self) -> str:
        """What errors call the source."""
        return "model" if self.weights else "tokenizer"

    def is_metadata(self, name: str) -> bool:
        """Metadata is fetched first, so that it can be checked before the payload, which is usually the weights."""
        if name in _TOKENIZER_SETTINGS or (self.code and re.fullmatch(r"\w+\.py", name)):
            return True
        is_setting = name in _MODEL_SETTINGS or re.fullmatch(r"\d+_Pooling/config\.json", name) is not None
        return self.weights and (is_setting or name in VOCABULARY_FILES or (self.pickles and name == PICKLES[1]))

    def may_be_payload(self, name: str) -> bool:
        if not self.weights:
            return name in VOCABULARY_FILES
        return name.endswith(".safetensors") or (self.pickles and name.endswith(".bin"))

    def is_complete(self, folder: Path) -> bool:
        """The payload is fetched last, so a folder that has it has the metadata too."""
        if not self.weights:
            return any((folder / name).exists() for name in VOCABULARY_FILES)
        try:
            return all(file.exists() for file in HuggingFaceFolder(folder).weight_files(self.pickles))
        except ModelError:
            return False


@dataclass(frozen=True)
class FetchJob:
    """What to fetch of a source, and where to."""

    wanted: FileFilter = FileFilter()
    check: Callable[[Path], object] = lambda folder: None
    """Sees the folder when it has only the metadata, and may raise ModelError to spare the rest of the download."""
    cache: WeightCache = field(default_factory=WeightCache)
    report: OnProgress = no_progress


@dataclass(frozen=True)
class RemoteFiles:
    """One model at one commit."""

    source: str
    files: Collection[str]
    size_of: Callable[[str], int]
    fetch: Callable[[str, Advance], object]
    """Makes the file appear in the model's folder, whole or not at all."""


def download(remote: RemoteFiles, folder: Path, make_room: Callable[[int], None], job: FetchJob) -> None:
    """Fetches what the folder lacks."""
    _fetch(remote, folder, list(filter(job.wanted.is_metadata, remote.files)), make_room, job.report)
    job.check(folder)
    if job.wanted.weights:
        rest = weight_file_names(remote.source, remote.files, folder, job.wanted.pickles)
    else:
        rest = list(filter(job.wanted.may_be_payload, remote.files))
    if absent := [name for name in rest if name not in remote.files]:
        raise ModelError("BadWeights", f"{remote.source} lacks {absent[0]}, which its index names.")
    _fetch(remote, folder, rest, make_room, job.report)


def disk_error(error: Exception, cache: Path | str) -> ModelError | None:
    """The error in plain words, if it is the cache's disk that failed."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ModelError("DiskFull", f"The disk of {cache} filled up during the download.")
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return ModelError("AccessDenied", f"The server may not write to its cache, {cache}.")
    return None


def _fetch(
    remote: RemoteFiles, folder: Path, names: list[str], make_room: Callable[[int], None], report: OnProgress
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
