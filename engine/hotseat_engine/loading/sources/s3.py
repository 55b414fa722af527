"""Downloads a model from s3://BUCKET/FOLDER. Credentials, region and endpoint are found as the AWS tools find them.

A folder has no commits, so a fingerprint of its files' ETags stands in for one.
"""

import functools
import glob
import hashlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import boto3
from botocore.config import Config

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.modules import MODULE_KINDS
from hotseat_engine.loading.sources.disk import cache_name, explaining_disk_errors
from hotseat_engine.loading.sources.download import Destination, FetchJob, FileFilter, RemoteFiles, download
from hotseat_engine.loading.sources.outline import write_outline
from hotseat_engine.loading.sources.partial import FileDownload, ResumableDownload
from hotseat_engine.loading.sources.refusals import RateLimit
from hotseat_engine.loading.sources.s3_errors import explain
from hotseat_engine.loading.sources.transfer import Advance, Transfer

logger = logging.getLogger(__name__)

_FILES = "files"
_INNER_FOLDERS = (*(f"_{kind}/" for kind in MODULE_KINDS), "additional_chat_templates/")
# An earlier release did not read these files, and left them out of the fingerprints that revisions are pinned to.
_LATER_FILES = re.compile(
    r"chat_template\.json|tekken\.json|tiktoken\.model|(additional_chat_templates|\d+_(Normalize|Dense|LogitScore))/.*"
)
# S3 limits the speed of each connection, so a file comes in pieces.
_PIECE_BYTES = 16 << 20
_THREADS = 16
_CHUNK_BYTES = 1 << 20
# The transfer does the retries, since botocore's ignore Retry-After.
_CONFIG = Config(
    connect_timeout=10,
    read_timeout=15,
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=_THREADS,
)


def fetch(source: str, commit: str | None, job: FetchJob) -> tuple[Path, str]:
    """The model's folder and its fingerprint. Given a fingerprint, it never fetches other files than those."""

    def complete_in(entry: Path) -> Path | None:
        return entry / _FILES if job.wanted.is_complete(entry / _FILES) else None

    with explaining_disk_errors(disk := cache_name(job.cache.root)):
        if commit and (folder := complete_in(job.cache.hold(source, commit, job.report))):
            return folder, commit
        try:
            return _download(_RemoteFolder(source, job, disk), commit, job)
        except ModelError as error:
            may_fall_back = error.transient and job.cache.offline_fallback and commit is None
            if not (may_fall_back and (found := job.cache.find(source, complete_in, job.report))):
                raise
            logger.warning("%s So the copy of %s that was downloaded before is used.", error, source)
            return found


def outline(source: str, folder: Path, job: FetchJob) -> str:
    """Writes an outline in the folder, and gives its fingerprint."""

    def read(name: str, span: range | None, advance: Advance) -> tuple[bytes, int]:
        size, content = remote.listed[name][1], bytearray()
        span = span or range(size)
        for chunk in remote.stream(name, span, advance) if span.start < size else ():
            advance(len(chunk), is_new=False)
            content += chunk
        return bytes(content), size

    with explaining_disk_errors(disk := f"The folder {folder.parent}"):
        remote = _RemoteFolder(source, job, disk)
        write_outline(source, remote.listed, read, folder, job, remote.transfer)
    return remote.fingerprint


class _RemoteFolder:
    """Making one finds the credentials and lists the folder."""

    def __init__(self, source: str, job: FetchJob, disk: str) -> None:
        self.source = source
        self._bucket, _, path = source.removeprefix("s3://").partition("/")
        self._prefix = f"{path.strip('/')}/".lstrip("/")
        limit = RateLimit(job.cache.root, "StorageUnreachable", os.environ.get("AWS_ENDPOINT_URL"), self._bucket)
        limit.check()
        self.transfer = Transfer(functools.partial(explain, source, disk, limit), job.report)
        self._client = self.transfer.call(lambda _: boto3.Session().client("s3", config=_CONFIG))
        self.listed = self._list(self._prefix)
        """The ETag and size of each file in the folder, and in the inner folders that have settings."""
        self.fingerprint = _fingerprint(source, self.listed, job.wanted)

    def stream(self, name: str, span: range, advance: Advance) -> Iterator[bytes]:
        wanted = f"bytes={span.start}-{span.stop - 1}"
        answer = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name, Range=wanted)
        body: Any
        with answer["Body"] as body:
            if answer["ETag"].strip('"') != self.listed[name][0]:
                raise ModelError("StorageUnreachable", f"{name} at {self.source} was overwritten during the download.")
            if span.start and "ContentRange" not in answer:
                raise ConnectionError("it sent a whole file in place of a range")
            # Unlike read, read1 does not wait for a whole chunk, so a slow download shows its progress.
            yield from iter(lambda: body.read1(_CHUNK_BYTES), b"")

    def _list(self, prefix: str) -> dict[str, tuple[str, int]]:
        def list_pages(advance: Advance) -> list[Any]:
            pages, paginator = [], self._client.get_paginator("list_objects_v2")
            for page in paginator.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                advance(len(str(page)), is_new=False)
                pages.append(page)
            return pages

        files = {}
        for page in self.transfer.call(list_pages, retries=1):
            for item in page.get("Contents", ()):
                files[item["Key"].removeprefix(self._prefix)] = (item["ETag"].strip('"'), item["Size"])
            for inner in (each["Prefix"] for each in page.get("CommonPrefixes", ())):
                if inner.endswith(_INNER_FOLDERS):
                    files |= self._list(inner)
        return files


def _fingerprint(source: str, listed: dict[str, tuple[str, int]], wanted: FileFilter) -> str:
    # The fingerprint covers every file that might be read, so that allowing code or pickles does not change it.
    read = replace(wanted, code=True, pickles=not any(name.endswith(".safetensors") for name in listed))
    objects = {name: facts for name, facts in listed.items() if read.is_metadata(name) or read.may_be_payload(name)}
    if not objects.keys() & wanted.marker_files:
        raise ModelError("ModelNotFound", f"{source} holds no {wanted.kind}: it has no {wanted.marker_files[0]}.")
    return hashlib.sha256(repr(sorted(objects.items())).encode()).hexdigest()[:40]


def _download(remote: _RemoteFolder, pinned: str | None, job: FetchJob) -> tuple[Path, str]:
    source, cache = remote.source, job.cache
    commit = pinned or remote.fingerprint
    earlier = {name: facts for name, facts in remote.listed.items() if not _LATER_FILES.fullmatch(name)}
    if commit != remote.fingerprint and commit != _fingerprint(source, earlier, job.wanted):
        advice = "Change rollout.nonce to move every replica to the new ones."
        raise ModelError("ModelNotFound", f"The files at {source} have changed since this revision began. {advice}")
    entry = cache.hold(source, commit, job.report)

    def plan(name: str) -> FileDownload:
        part, file = entry / "parts" / name, entry / _FILES / name
        # An earlier release, if it was killed, has left NAME.RANDOM, which nothing resumes.
        for abandoned in part.parent.glob(f"{glob.escape(part.name)}.{'[0-9a-fA-F]' * 8}"):
            abandoned.unlink()

        def move(advance: Advance) -> None:
            file.parent.mkdir(parents=True, exist_ok=True)
            part.rename(file)

        stream = functools.partial(remote.stream, name)
        return ResumableDownload(part, remote.listed[name][1], _PIECE_BYTES, stream, move)

    destination = Destination(
        folder=entry / _FILES,
        make_room=lambda size: cache.make_room(entry, size, job.report),
        lock=lambda: cache.downloading(entry, job.report),
    )
    download(RemoteFiles(source, remote.listed, plan, remote.transfer, _THREADS), destination, job)
    return destination.folder, commit
