"""Downloads a model from the Hugging Face Hub: only the files that we read, all from one commit."""

import functools
import logging
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from tqdm import tqdm

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.modules import MODULES_FILE
from hotseat_engine.loading.sources.cache import require_disk
from hotseat_engine.loading.sources.disk import cache_name, explaining_disk_errors
from hotseat_engine.loading.sources.download import Destination, FetchJob, RemoteFiles, download
from hotseat_engine.loading.sources.hub_errors import HubErrors
from hotseat_engine.loading.sources.locate import ADAPTER_ADVICE
from hotseat_engine.loading.sources.outline import write_outline
from hotseat_engine.loading.sources.partial import FileDownload, ResumableDownload
from hotseat_engine.loading.sources.refusals import RateLimit
from hotseat_engine.loading.sources.transfer import THREAD_NAME, AbandonedError, Advance, Transfer

logger = logging.getLogger(__name__)

# Either file tells whether a model generates or embeds.
_KIND_FILES = ("generation_config.json", MODULES_FILE)
_MAX_REVISION_BYTES = 255


def fetch(repo: str, revision: str | None, job: FetchJob) -> tuple[Path, str]:
    """The model's folder and its commit. A commit that is here already needs no network."""
    cache, folder = job.cache, None
    disk = cache_name(cache.root if cache.takes_hub_models else constants.HF_HUB_CACHE)
    with explaining_disk_errors(disk):
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            folder = _cached(repo, revision, job)
        # In the user's own cache, transformers may have left an embedding model without its pooling.
        is_in_doubt = folder and "config.json" in job.wanted.marker_files and not cache.takes_hub_models
        if folder and is_in_doubt and not any((folder / name).exists() for name in _KIND_FILES):
            folder = None
        try:
            folder = folder or _resolve_and_download(repo, revision, job, _transfer(repo, revision, job, disk))
        except ModelError as error:
            may_fall_back = error.transient and cache.offline_fallback
            if not may_fall_back or (folder := _cached(repo, revision, job)) is None:
                raise
            logger.warning("%s So the copy of %s that was downloaded before is used.", error, repo)
    return folder, folder.name


def outline(repo: str, revision: str | None, folder: Path, job: FetchJob) -> str:
    """Writes an outline in the folder, and gives its commit."""
    with explaining_disk_errors(disk := f"The folder {folder.parent}"):
        transfer = _transfer(repo, revision, job, disk)
        commit, files, _ = _resolve(repo, revision, job, transfer)
        write_outline(repo, files, functools.partial(_read, repo, commit), folder, job, transfer)
    return commit


def _transfer(repo: str, revision: str | None, job: FetchJob, disk: str) -> Transfer:
    # The cache keeps a revision as a file's name.
    if revision and (not revision.isprintable() or len(revision.encode()) > _MAX_REVISION_BYTES):
        raise ModelError("ModelNotFound", f"{revision[:80]!r} cannot be a branch, a tag or a commit of {repo}.")
    with explaining_disk_errors(f"The token's file {constants.HF_TOKEN_PATH}"):
        limit = RateLimit(job.cache.root, "HubUnreachable", constants.ENDPOINT, hf.get_token())
    limit.check()
    errors = HubErrors(repo, revision, job.wanted.kind, disk, limit)
    return Transfer(errors.explain, job.report, max(constants.HF_HUB_DOWNLOAD_TIMEOUT, constants.HF_HUB_ETAG_TIMEOUT))


def _resolve(repo: str, revision: str | None, job: FetchJob, transfer: Transfer) -> tuple[str, set[str], str]:
    """The commit, its files, and one of them that marks it as what is wanted."""
    info, wanted = transfer.call(lambda _: hf.HfApi().model_info(repo, revision=revision, timeout=15)), job.wanted
    files = {file.rfilename for file in info.siblings or ()}
    if (marker := next((name for name in wanted.marker_files if name in files), None)) is None:
        problem = f"{repo} has no {wanted.marker_files[0]}, so it holds no {wanted.kind} that Hotseat can read."
        advice = f" {ADAPTER_ADVICE}" if "adapter_config.json" in files else ""
        raise ModelError("UnsupportedModel", problem + advice)
    return str(info.sha), files, marker


@contextmanager
def _get(repo: str, commit: str, name: str, span: range | None) -> Iterator[Any]:
    """The answer, with its body unread. A mirror may ignore the range and send the whole file."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
    url, timeout = hf.hf_hub_url(repo, name, revision=commit), constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hf.get_session().stream("GET", url, headers=headers, timeout=timeout) as answer:
        if answer.status_code != 416:
            hf_raise_for_status(answer)
        yield answer


def _read(repo: str, commit: str, name: str, span: range | None, advance: Advance) -> tuple[bytes, int]:
    with _get(repo, commit, name, span) as answer:
        if answer.status_code == 416:
            return b"", 0
        is_part, content = answer.status_code == 206, bytearray()
        # Of a whole file that was sent in place of a range, only the start is worth waiting for.
        for chunk in answer.iter_bytes() if is_part or not (span and span.start) else ():
            advance(len(chunk), is_new=False)
            content += chunk
            if span and len(content) >= len(span):
                break
        if span is None:
            return bytes(content), len(content)
        size = answer.headers["Content-Range"].rpartition("/")[2] if is_part else answer.headers["Content-Length"]
        return bytes(content[: len(span)]), int(size)


def _stream(repo: str, commit: str, name: str, rest: range, advance: Advance) -> Iterator[bytes]:
    with _get(repo, commit, name, rest if rest.start else None) as answer:
        unwanted = 0 if answer.status_code == 206 else rest.start
        for chunk in answer.iter_bytes():
            skipped = min(unwanted, len(chunk))
            unwanted -= skipped
            advance(skipped, is_new=False)
            yield chunk[skipped:]


def _resolve_and_download(repo: str, revision: str | None, job: FetchJob, transfer: Transfer) -> Path:
    cache = job.cache
    commit, files, marker = _resolve(repo, revision, job, transfer)
    # In our own cache each commit is a Hugging Face cache of its own, so that evicting it is deleting one folder.
    root = cache.hold(repo, commit, job.report) if cache.takes_hub_models else Path(constants.HF_HUB_CACHE)
    stored = root / f"models--{repo.replace('/', '--')}"
    folder, locks = stored / "snapshots" / commit, root / ".locks" / stored.name

    def get(name: str, advance: Advance, at: str | None = commit) -> None:
        hooks = hf.get_session().event_hooks["response"]
        if _stop_library_retries not in hooks:
            hooks.append(_stop_library_retries)
        with _counter(advance) as counter:
            hf.hf_hub_download(repo, name, revision=at, cache_dir=root, tqdm_class=counter)

    def plan(name: str) -> FileDownload:
        file = hf.get_hf_file_metadata(hf.hf_hub_url(repo, name, revision=commit))
        blob = stored / "blobs" / str(file.etag)
        uses_xet = file.xet_file_data is not None and not constants.HF_HUB_DISABLE_XET
        if uses_xet or not file.size or not re.fullmatch(r"[0-9a-f]+", file.etag or "") or blob.exists():
            return FileDownload(file.size or 0, [functools.partial(get, name)])
        # The library neither resumes a file nor reports less than 10 MiB. Given the blob, it only links to it.
        part = blob.with_name(f"{blob.name}-hotseat.incomplete")

        def link(advance: Advance) -> None:
            if part.exists():
                part.replace(blob)
            get(name, advance)

        return ResumableDownload(part, file.size, file.size, functools.partial(_stream, repo, commit, name), link)

    def make_room(size: int) -> None:
        _remove_abandoned_parts(stored, locks)
        if cache.takes_hub_models:
            cache.make_room(root, size, job.report)
        else:
            require_disk(root, size, shutil.disk_usage(root).free)

    entry, lock = (root, None) if cache.takes_hub_models else (stored, locks / "hotseat.lock")
    destination = Destination(folder, make_room, lambda: cache.downloading(entry, job.report, lock))
    download(RemoteFiles(repo, files, plan, transfer), destination, job)
    # Asking by branch makes the cache record its commit, for offline starts. So the files must all be here first.
    if revision != commit:
        transfer.run([functools.partial(get, marker, at=revision)])
    return folder


class _NotRetriedError(Exception):
    """Carries a refusal of the hub past the library's retries."""


def _stop_library_retries(response: Any) -> None:
    """After a 429 the library would ask again at once, and then sleep unseen. Its other users are left alone."""
    if threading.current_thread().name == THREAD_NAME and (response.status_code == 429 or response.is_server_error):
        try:
            hf_raise_for_status(response)
        except HfHubHTTPError as error:
            raise _NotRetriedError from error


def _remove_abandoned_parts(stored: Path, locks: Path) -> None:
    """The library, if killed, leaves BLOB.RANDOM.incomplete, which nothing resumes. A live download holds its lock."""
    for part in stored.glob("blobs/*.*.incomplete"):
        with suppress(OSError), FileLock(locks / f"{part.name.partition('.')[0]}.lock", timeout=0):
            part.unlink()


@contextmanager
def _counter(advance: Advance) -> Iterator[Any]:
    """A progress bar class that counts and draws nothing."""
    counted = 0

    class Counter(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            nonlocal counted
            counted += int(n or 0)
            # Xet would only print the error, and go on.
            with suppress(AbandonedError):
                advance(int(n or 0))

        # Xet tells here of the bytes that have arrived, which it may write much later.
        def update_transfer(self, n: float | None = 1) -> None:
            with suppress(AbandonedError):
                advance(int(n or 0), is_new=False)

        def set_transfer_postfix_str(self, postfix: str, refresh: bool = False) -> None:
            pass

    try:
        yield Counter
    except Exception:
        # The library has deleted what it had of the file.
        advance(-counted)
        raise


def _cached(repo: str, revision: str | None, job: FetchJob) -> Path | None:
    """The newest complete snapshot of the revision."""
    wanted, cache = job.wanted, job.cache

    def complete_in(entry: Path | None) -> Path | None:
        with suppress(HFValidationError):
            for name in wanted.marker_files:
                file = hf.try_to_load_from_cache(repo, name, cache_dir=entry, revision=revision)
                if isinstance(file, str) and wanted.is_complete(Path(file).parent):
                    return Path(file).parent
        return None

    if not cache.takes_hub_models:
        return complete_in(None)
    found = cache.find(repo, complete_in, job.report)
    return found[0] if found else None
