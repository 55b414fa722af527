"""Downloads a model from the Hugging Face Hub: only the files that we read, all from one commit."""

import functools
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi, constants, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.pooling import MODULES_FILE
from hotseat_engine.loading.sources.cache import WeightCache, require_disk
from hotseat_engine.loading.sources.download import Advance, FetchJob, FileFilter, RemoteFiles, disk_error, download
from hotseat_engine.loading.sources.locate import ADAPTER_ADVICE, similar_folder
from hotseat_engine.loading.sources.outline import write_outline

logger = logging.getLogger(__name__)

# Either file tells whether a model generates or embeds.
_KIND_FILES = ("generation_config.json", MODULES_FILE)


def fetch(repo: str, revision: str | None, job: FetchJob) -> tuple[Path, str]:
    """The model's folder and its commit. A commit that is here already needs no network."""
    cache, wanted, folder = job.cache, job.wanted, None
    try:
        with _as_model_errors(repo, revision, wanted, cache.root if cache.takes_hub_models else constants.HF_HUB_CACHE):
            if revision and re.fullmatch("[0-9a-f]{40}", revision):
                folder = _cached(repo, revision, cache, wanted)
            # In the user's own cache, transformers may have left an embedding model without its pooling.
            is_in_doubt = folder and "config.json" in wanted.marker_files and not cache.takes_hub_models
            if folder and is_in_doubt and not any((folder / name).exists() for name in _KIND_FILES):
                folder = None
            folder = folder or _resolve_and_download(repo, revision, job)
    except ModelError as error:
        may_fall_back = error.transient and cache.offline_fallback
        if not may_fall_back or (folder := _cached(repo, revision, cache, wanted)) is None:
            raise
        logger.warning("The hub cannot be reached, so the copy of %s that was downloaded before is used.", repo)
    return folder, folder.name


def outline(repo: str, revision: str | None, folder: Path, job: FetchJob) -> str:
    """Writes an outline in the folder, and gives its commit."""
    with _as_model_errors(repo, revision, job.wanted, folder):
        commit, files, _ = _resolve(repo, revision, job.wanted)
        write_outline(repo, files, functools.partial(_read, repo, commit), folder, job)
    return commit


def _resolve(repo: str, revision: str | None, wanted: FileFilter) -> tuple[str, set[str], str]:
    """The commit, its files, and one of them that marks it as what is wanted."""
    info = HfApi().model_info(repo, revision=revision, timeout=15)
    files = {file.rfilename for file in info.siblings or ()}
    if (marker := next((name for name in wanted.marker_files if name in files), None)) is None:
        problem = f"{repo} has no {wanted.marker_files[0]}, so it holds no {wanted.kind} that Hotseat can read."
        advice = f" {ADAPTER_ADVICE}" if "adapter_config.json" in files else ""
        raise ModelError("UnsupportedModel", problem + advice)
    return str(info.sha), files, marker


def _read(repo: str, commit: str, name: str, span: range | None) -> tuple[bytes, int]:
    headers = build_hf_headers()
    if span:
        headers |= {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", hf_hub_url(repo, name, revision=commit), headers=headers, timeout=30) as answer:
        if answer.status_code == 416:
            return b"", 0
        hf_raise_for_status(answer)
        if span is None:
            return (whole := answer.read()), len(whole)
        if answer.status_code == 206:
            return answer.read(), int(answer.headers["Content-Range"].rpartition("/")[2])
        # A mirror may ignore the range and send the whole file. Only its start is worth waiting for.
        start = b"" if span.start else next(answer.iter_bytes(len(span)), b"")
        return start, int(answer.headers["Content-Length"])


def _resolve_and_download(repo: str, revision: str | None, job: FetchJob) -> Path:
    cache = job.cache
    commit, files, marker = _resolve(repo, revision, job.wanted)
    # In our own cache each commit is a Hugging Face cache of its own, so that evicting it is deleting one folder.
    entry = cache.hold(repo, commit) if cache.takes_hub_models else None

    def get(name: str, advance: Advance = lambda count: None, at: str | None = commit) -> Path:
        return Path(hf_hub_download(repo, name, revision=at, cache_dir=entry, tqdm_class=_counter(advance)))

    def size_of(name: str) -> int:
        return hf_hub_download(repo, name, revision=commit, cache_dir=entry, dry_run=True).file_size or 0

    def make_room(size: int) -> None:
        if entry:
            cache.make_room(entry, size)
        else:
            require_disk(folder, size, shutil.disk_usage(folder).free)

    with cache.downloading(entry) if entry else nullcontext():
        folder = get(marker).parent
        _remove_abandoned_parts(folder.parents[1])
        download(RemoteFiles(repo, files, size_of, get), folder, make_room, job)
        # Asking by branch makes the cache record its commit, for offline starts. So the files must all be here first.
        if revision != commit:
            get(marker, at=revision)
    return folder


def _remove_abandoned_parts(repo_folder: Path) -> None:
    """A download that was killed leaves BLOB.RANDOM.incomplete, which nothing resumes. A live one holds its lock."""
    for part in repo_folder.glob("blobs/*.*.incomplete"):
        lock = repo_folder.parent / ".locks" / repo_folder.name / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            part.unlink()


def _counter(advance: Advance) -> Any:
    """A progress bar class that counts and draws nothing."""

    class Counter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, initial: int = 0, **kwargs: Any) -> None:
            super().__init__(disable=True)
            advance(initial)

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        # Without these two methods, a Xet download makes a second bar for the same bytes.
        def update_transfer(self, n: float | None = 1) -> None:
            pass

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            pass

    return Counter


def _cached(repo: str, revision: str | None, cache: WeightCache, wanted: FileFilter) -> Path | None:
    """The newest complete snapshot of the revision."""

    def complete_in(entry: Path | None) -> Path | None:
        found = (try_to_load_from_cache(repo, name, cache_dir=entry, revision=revision) for name in wanted.marker_files)
        return next(filter(wanted.is_complete, (Path(file).parent for file in found if isinstance(file, str))), None)

    if not cache.takes_hub_models:
        return complete_in(None)
    found = cache.find(repo, complete_in)
    return found[0] if found else None


@contextmanager
def _as_model_errors(repo: str, revision: str | None, wanted: FileFilter, disk: Path | str) -> Iterator[None]:
    token = "HF_TOKEN (on a cluster, in the Secret that credentials.secretName names)"
    named = f"The {wanted.kind} {repo}"
    try:
        yield
    except ModelError:
        raise
    except HFValidationError:
        problem = f"{repo} is neither a folder nor a valid hub id. Write it as OWNER/NAME."
        raise ModelError("ModelNotFound", problem) from None
    except GatedRepoError:
        advice = f"Accept its terms on the hub, and give a token of that account as {token}."
        raise ModelError("AccessDenied", f"{named} is gated. {advice}") from None
    except RevisionNotFoundError:
        raise ModelError("ModelNotFound", f"{named} has no branch, tag or commit {revision}.") from None
    except Exception as error:  # the HTTP library's own errors come through, and it differs between hub versions
        # The hub does not tell a private model from one that does not exist.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            at = f" at the revision {revision}" if revision else ""
            advice = f"Check the name, or for a private {wanted.kind} set {token}."
            # A relative path that is mistyped reads as a hub id.
            if like := similar_folder(Path(repo)):
                advice = f"Did you mean the folder {like}?"
            raise ModelError("ModelNotFound", f"{named}{at} was not found on the hub. {advice}") from None
        cause = f"it answers {error.response.status_code}" if isinstance(error, HfHubHTTPError) else one_line(error)
        unreachable = ModelError("HubUnreachable", f"The hub cannot be reached to fetch {repo}: {cause}.")
        raise disk_error(error, disk) or unreachable from None
