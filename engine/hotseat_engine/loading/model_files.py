"""Stamps every file that a model is read from, before the first is read."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading import modules
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.formats.huggingface import PICKLES, SAFETENSORS
from hotseat_engine.loading.sources.disk import explaining_disk_errors
from hotseat_engine.loading.sources.download import FileFilter
from hotseat_engine.loading.tokenizer import template_file
from hotseat_engine.spec.prepared import OnProgress
from hotseat_engine.spec.stamps import Stamp, stamp
from hotseat_spec.settings import ModelSettings


class ModelFiles:
    def __init__(self, folder: Path, tokenizer_folder: Path | None, model: ModelSettings, report: OnProgress) -> None:
        self.stamps: dict[str, Stamp | None] = {}
        self._folder, self._report = folder, report
        self._add(FileFilter(code=model.trust_remote_code).small_files(folder))
        if tokenizer_folder:
            self._add(FileFilter(weights=False, code=model.trust_remote_code).small_files(tokenizer_folder))
        # Whoever reads these files says what is wrong with them.
        with suppress(ModelError):
            self._add(filter(None, [template_file(model.chat_template)]))
        # Each list is stamped before the files that it names.
        self._weights = [folder / name for name in (*SAFETENSORS, *(PICKLES if model.allow_pickle else ()))]
        self._add(self._weights)
        with suppress(ModelError):
            self._weights += open_checkpoint(folder).weight_files(model.allow_pickle)
            for inner in modules.weight_folders(folder):
                self._weights += open_checkpoint(folder / inner).weight_files(model.allow_pickle)
        self._add([*self._weights, *modules.module_files(folder)])

    def read_by_engine(self, is_native: bool) -> list[str]:
        """The files that each load reads again. What the others hold travels with the prepared model."""
        own = [path for path in map(Path, self.stamps) if path.parent == self._folder]
        code = [path for path in own if path.name == "config.json" or path.suffix == ".py"]
        return list(map(str, self._weights if is_native else self._weights + code))

    def _add(self, files: Iterable[Path]) -> None:
        for file in files:
            if str(file) not in self.stamps:
                with explaining_disk_errors(f"The file {file}"):
                    self.stamps[str(file)] = found = stamp(file)
                # On a network file system, a hundred shards take a while.
                if found and file.suffix in (".safetensors", ".bin"):
                    self._report("Reading", 0, 0)
