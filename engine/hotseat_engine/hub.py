"""Downloads a model into the Hugging Face cache: only the files that we read, all from one commit."""

import errno
import logging
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError
from tqdm import tqdm

from hotseat_engine.errors import ModelError, one_line, size_text
from hotseat_engine.models.checkpoint import INDEX_FILE, SINGLE_FILE, shard_names, weight_files
from hotseat_engine.prepared import OnProgress

logger = logging.getLogger(__name__)

_SMALL_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", INDEX_FILE),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)


def download(repo: str, revision: str | None, on_progress: OnProgress, check: Callable[[Path], object]) -> Path:
    """The snapshot's folder, which is named after its commit.

    `check` sees the folder before the weights are fetched, and may raise to spare the download.
    """
    try:
        with _plain_errors(repo, revision):
            return _download(repo, revision, on_progress, check)
    except ModelError as error:
        if not error.transient or (folder := _cached(repo, revision)) is None:
            raise
        logger.warning("The hub cannot be reached, so the copy of %s that was downloaded before is used.", repo)
        return folder


def _download(repo: str, revision: str | None, on_progress: OnProgress, check: Callable[[Path], object]) -> Path:
    info = HfApi().model_info(repo, revision=revision, timeout=15)
    files = {file.rfilename for file in info.siblings or ()}
    if "config.json" not in files:
        raise ModelError("UnsupportedModel", f"{repo} has no config.json, so it is no transformers checkpoint.")
    folder = _config_at(repo, info.sha).parent
    _remove_abandoned_parts(folder.parents[1])
    _fetch(repo, folder, [name for name in _SMALL_FILES if name in files], on_progress)
    check(folder)
    if SINGLE_FILE not in files and INDEX_FILE not in files:
        raise ModelError("BadWeights", f"{repo} has no {SINGLE_FILE} or {INDEX_FILE}. Only safetensors weights load.")
    _fetch(repo, folder, [SINGLE_FILE] if SINGLE_FILE in files else shard_names(folder / INDEX_FILE), on_progress)
    # Asking by branch points the cache's note of it at this commit, for a start with no network. So it comes last.
    if revision != info.sha:
        _config_at(repo, revision)
    return folder


def _config_at(repo: str, revision: str | None) -> Path:
    return Path(hf_hub_download(repo, "config.json", revision=revision, tqdm_class=_counter(lambda count: None)))


def _remove_abandoned_parts(repo_folder: Path) -> None:
    """A download that was killed leaves BLOB.RANDOM.incomplete, which nothing resumes. A live one holds a lock."""
    for part in repo_folder.glob("blobs/*.*.incomplete"):
        lock = repo_folder.parent / ".locks" / repo_folder.name / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            part.unlink()


def _fetch(repo: str, folder: Path, names: Sequence[str], on_progress: OnProgress) -> None:
    missing = [name for name in names if not (folder / name).exists()]
    lock, done = threading.Lock(), 0

    def advance(count: int) -> None:
        nonlocal done
        with lock:
            done += count
            on_progress("Downloading", min(done, total), total)

    def size_of(name: str) -> int:
        return hf_hub_download(repo, name, revision=folder.name, dry_run=True).file_size or 0

    def fetch(name: str) -> None:
        hf_hub_download(repo, name, revision=folder.name, tqdm_class=_counter(advance))

    with ThreadPoolExecutor(4) as threads:
        total = sum(threads.map(size_of, missing))
        if total > (free := shutil.disk_usage(folder).free):
            cache = constants.HF_HUB_CACHE
            raise ModelError("DiskFull", f"{repo} needs {size_text(total)}, but {cache} has {size_text(free)} free.")
        list(threads.map(fetch, missing))


def _counter(advance: Callable[[int], None]) -> Any:
    """A progress bar class that counts and draws nothing."""

    class Counter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, initial: int = 0, **kwargs: Any) -> None:
            super().__init__(disable=True)
            advance(initial)

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        # Without these two, a Xet download makes a second bar for the same bytes.
        def update_transfer(self, n: float | None = 1) -> None:
            pass

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            pass

    return Counter


def _cached(repo: str, revision: str | None) -> Path | None:
    """A snapshot that is whole. The weights are fetched last, so they vouch for the rest."""
    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    try:
        return Path(config).parent if all(file.exists() for file in weight_files(Path(config).parent)) else None
    except ModelError:
        return None


@contextmanager
def _plain_errors(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except HFValidationError:
        raise ModelError("ModelNotFound", f"{repo} is neither a folder nor a valid hub id.") from None
    except GatedRepoError:
        advice = "Accept its terms on the hub, and set HF_TOKEN to a token of that account."
        raise ModelError("AccessDenied", f"The model {repo} is gated. {advice}") from None
    except RevisionNotFoundError:
        raise ModelError("ModelNotFound", f"The model {repo} has no branch, tag or commit {revision}.") from None
    except Exception as error:  # the HTTP library's own errors come through, and it differs between hub versions
        # The hub does not tell a private model from one that does not exist.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            model = f"{repo} at the revision {revision}" if revision else repo
            advice = "Check the name, and for a private model set HF_TOKEN."
            raise ModelError("ModelNotFound", f"The model {model} was not found on the hub. {advice}") from None
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise ModelError("DiskFull", f"{constants.HF_HUB_CACHE} filled up while downloading {repo}.") from None
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
            cache = constants.HF_HUB_CACHE
            raise ModelError(
                "AccessDenied", f"The cache {cache} is not writable. Set HF_HOME to a folder that is."
            ) from None
        cause = f"it answers {error.response.status_code}" if isinstance(error, HfHubHTTPError) else one_line(error)
        raise ModelError("HubUnreachable", f"The hub cannot be reached to fetch {repo}: {cause}.") from None
