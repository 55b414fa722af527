"""Turns an adapter's source into a folder on this machine, with the same code and cache as for a model."""

from pathlib import Path

from hotseat_engine.adapters.options import CONFIG_FILE, bad_adapter, read_options
from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.placeholders import is_present
from hotseat_engine.loading.prepare import fetch_remote
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.download import FetchJob, FileFilter
from hotseat_engine.loading.sources.locate import folder_error, is_s3, local_folder
from hotseat_engine.spec.prepared import OnProgress, no_progress
from hotseat_spec.settings import AdapterSettings

_SAFETENSORS = "adapter_model.safetensors"
_PICKLE = "adapter_model.bin"
ADAPTER_FILES = (CONFIG_FILE, _SAFETENSORS, _PICKLE)


class AdapterFileFilter(FileFilter):
    @property
    def marker_files(self) -> tuple[str, ...]:
        return (CONFIG_FILE,)

    @property
    def kind(self) -> str:
        return "adapter"

    def is_metadata(self, name: str) -> bool:
        return name == CONFIG_FILE

    def may_be_payload(self, name: str) -> bool:
        return name == _SAFETENSORS or (self.pickles and name == _PICKLE)

    def is_complete(self, folder: Path) -> bool:
        return any(self.may_be_payload(name) and (folder / name).exists() for name in (_SAFETENSORS, _PICKLE))


def adapter_job(allow_pickle: bool, cache: WeightCache, report: OnProgress = no_progress) -> FetchJob:
    return FetchJob(AdapterFileFilter(weights=False, pickles=allow_pickle), read_options, cache, report)


def fetch_adapter(adapter: AdapterSettings, commit: str | None, job: FetchJob) -> tuple[Path, str | None]:
    """The adapter's folder, and its commit if it was downloaded."""
    folder = _local_adapter_folder(adapter.source)
    if adapter.revision and (folder or is_s3(adapter.source)):
        advice = "To read another source again, change its nonce."
        raise bad_adapter(f"Only an adapter from the hub has a revision. {advice}")
    return (folder, None) if folder else fetch_remote(adapter.source, adapter.revision, commit, job)


def weights_file(folder: Path, allow_pickle: bool) -> Path:
    for name in (_SAFETENSORS, _PICKLE) if allow_pickle else (_SAFETENSORS,):
        if is_present(folder / name, "BadAdapter"):
            return folder / name
    other = f"and no {_PICKLE}" if allow_pickle else f"and a pickled {_PICKLE} is read only with model.allowPickle"
    raise bad_adapter(f"It has no {_SAFETENSORS}, {other}.")


def _local_adapter_folder(source: str) -> Path | None:
    """None for a source that must be downloaded."""
    try:
        if (folder := local_folder(source)) is None:
            return None
        if not folder.exists():
            raise ModelError("ModelNotFound", f"The folder {folder} does not exist.")
        if not is_present(folder / CONFIG_FILE, "BadAdapter"):
            raise ModelError("ModelNotFound", f"{folder} is not a folder that holds an {CONFIG_FILE}.")
    except PermissionError:
        raise ModelError("AccessDenied", f"The server's user may not read the folder {source}.") from None
    except OSError as error:
        raise folder_error(source, error) from None
    return folder
