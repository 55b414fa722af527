"""What all downloads have in common: which files, and in which order."""

import functools
import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading import modules, pooling
from hotseat_engine.loading.formats import quantization
from hotseat_engine.loading.formats.huggingface import (
    PICKLES,
    SAFETENSORS,
    TOKENIZER_SETTINGS,
    HuggingFaceFolder,
    weight_file_names,
)
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.partial import FileDownload
from hotseat_engine.loading.sources.transfer import Transfer
from hotseat_engine.spec.prepared import OnProgress, no_progress
from hotseat_engine.tokenization.tokenizer import VOCABULARY_FILES

_TOKENIZER_SETTINGS = ("config.json", *TOKENIZER_SETTINGS)
_MODEL_SETTINGS = ("generation_config.json", SAFETENSORS[1], *pooling.SETTINGS_FILES, *quantization.SETTINGS_FILES)
_MODULE_SETTINGS = re.compile(rf"\d+_({'|'.join(modules.MODULE_KINDS)})/config\.json")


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
        if self.weights:
            return ("config.json",)
        return ("tokenizer_config.json", "config.json", "tokenizer.json", "tekken.json")

    @property
    def kind(self) -> str:
        """What errors call the source."""
        return "model" if self.weights else "tokenizer"

    def is_metadata(self, name: str) -> bool:
        """Metadata is fetched first, so that it can be checked before the payload, which is usually the weights."""
        if name in _TOKENIZER_SETTINGS or (self.code and re.fullmatch(r"\w+\.py", name)):
            return True
        is_setting = name in _MODEL_SETTINGS or _MODULE_SETTINGS.fullmatch(name) is not None
        return self.weights and (is_setting or name in VOCABULARY_FILES or (self.pickles and name == PICKLES[1]))

    def small_files(self, folder: Path) -> list[Path]:
        """All but the weights that may be read from the folder, whether it has them or not."""
        names = [*_TOKENIZER_SETTINGS, *VOCABULARY_FILES, *(_MODEL_SETTINGS if self.weights else ())]
        return [*(folder / name for name in names), *(folder.glob("*.py") if self.code else ())]

    def may_be_payload(self, name: str) -> bool:
        if not self.weights:
            return name in VOCABULARY_FILES
        return name.endswith(".safetensors") or (self.pickles and name.endswith(".bin"))

    def is_complete(self, folder: Path) -> bool:
        """The payload is fetched last, so a folder that has it has the metadata too."""
        if not self.weights:
            return any((folder / name).exists() for name in VOCABULARY_FILES)
        try:
            folders = (HuggingFaceFolder(folder / inner) for inner in ("", *modules.weight_folders(folder)))
            return all(file.exists() for each in folders for file in each.weight_files(self.pickles))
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
    plan: Callable[[str], FileDownload]
    """Finds out how to fetch the file of this name. It may use the network."""
    transfer: Transfer
    threads: int = 4


@dataclass(frozen=True)
class Destination:
    folder: Path
    make_room: Callable[[int], None] = lambda size: None
    lock: Callable[[], AbstractContextManager[Callable[[], None]]] = lambda: nullcontext(lambda: None)
    """Keeps other downloads out. It gives a function that shows those who wait that this one is alive."""


def download(remote: RemoteFiles, destination: Destination, job: FetchJob) -> None:
    """Fetches what the folder lacks."""
    folder = destination.folder
    _fetch(remote, destination, list(filter(job.wanted.is_metadata, remote.files)))
    job.check(folder)
    if job.wanted.weights:
        rest = weight_file_names(remote.source, remote.files, folder, job.wanted.pickles)
        for inner in modules.weight_folders(folder):
            present = {name.removeprefix(f"{inner}/") for name in remote.files if name.startswith(f"{inner}/")}
            names = weight_file_names(f"{remote.source}/{inner}", present, folder / inner, job.wanted.pickles)
            rest += [f"{inner}/{name}" for name in names]
    else:
        rest = list(filter(job.wanted.may_be_payload, remote.files))
    if absent := [name for name in rest if name not in remote.files]:
        raise ModelError("BadWeights", f"{remote.source} lacks {absent[0]}, which its index names.")
    _fetch(remote, destination, rest)


def _fetch(remote: RemoteFiles, destination: Destination, names: list[str]) -> None:
    def missing() -> list[str]:
        return [name for name in names if not (destination.folder / name).exists()]

    def plan(name: str, advance: object) -> FileDownload:
        return remote.plan(name)

    if not missing():
        return
    with destination.lock() as show_alive:
        # Whoever held the lock may have fetched the files meanwhile.
        if not (
            files := remote.transfer.run([functools.partial(plan, name) for name in missing()], on_tick=show_alive)
        ):
            return
        kept, total = sum(file.kept for file in files), sum(file.size for file in files)
        destination.make_room(total - sum(file.bytes_on_disk for file in files))
        remote.transfer.expect(kept, total)
        try:
            remote.transfer.run([call for file in files for call in file.calls], remote.threads, on_tick=show_alive)
        except BaseException:
            for file in files:
                file.keep()
            raise
