"""Downloads a model from s3://BUCKET/FOLDER. Credentials, region and endpoint are found as the AWS tools find them.

A folder has no commits, so a fingerprint of its files' ETags stands in for one.
"""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError, NoCredentialsError, ParamValidationError, PartialCredentialsError

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.sources.download import Advance, FetchJob, FileFilter, RemoteFiles, disk_error, download
from hotseat_engine.loading.sources.outline import write_outline

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

logger = logging.getLogger(__name__)

_FILES = "files"


def fetch(source: str, commit: str | None, job: FetchJob) -> tuple[Path, str]:
    """The model's folder and its fingerprint. Given a fingerprint, it never fetches other files than those."""

    def complete_in(entry: Path) -> Path | None:
        return entry / _FILES if job.wanted.is_complete(entry / _FILES) else None

    try:
        with _as_model_errors(source, job.cache.root):
            if commit and (folder := complete_in(job.cache.hold(source, commit))):
                return folder, commit
            return _list_and_download(source, commit, job)
    except ModelError as error:
        may_fall_back = error.transient and job.cache.offline_fallback and commit is None
        if not (may_fall_back and (found := job.cache.find(source, complete_in))):
            raise
        logger.warning("S3 cannot be reached, so the copy of %s that was downloaded before is used.", source)
        return found


def outline(source: str, folder: Path, job: FetchJob) -> str:
    """Writes an outline in the folder, and gives its fingerprint."""

    def read(name: str, span: range | None) -> tuple[bytes, int]:
        size = listed[name][1]
        span = span or range(size)
        if span.start >= size:
            return b"", size
        answer = client.get_object(Bucket=bucket, Key=prefix + name, Range=f"bytes={span.start}-{span.stop - 1}")
        return answer["Body"].read(), size

    with _as_model_errors(source, folder):
        client, bucket, prefix = _connect(source)
        listed = _list(client, bucket, prefix)
        fingerprint = _fingerprint(source, listed, job.wanted)
        write_outline(source, listed, read, folder, job)
    return fingerprint


def _connect(source: str) -> tuple["S3Client", str, str]:
    """A client, the bucket, and what the folder's keys start with."""
    bucket, _, path = source.removeprefix("s3://").partition("/")
    # The supervisor has its own back-off, and says meanwhile what is wrong.
    config = Config(connect_timeout=10, retries={"mode": "standard", "total_max_attempts": 2}, max_pool_connections=40)
    return boto3.Session().client("s3", config=config), bucket, f"{path.strip('/')}/".lstrip("/")


def _fingerprint(source: str, listed: dict[str, tuple[str, int]], wanted: FileFilter) -> str:
    # The fingerprint covers every file that might be read, so that allowing code or pickles does not change it.
    read = replace(wanted, code=True, pickles=not any(name.endswith(".safetensors") for name in listed))
    objects = {name: facts for name, facts in listed.items() if read.is_metadata(name) or read.may_be_payload(name)}
    if not objects.keys() & wanted.marker_files:
        raise ModelError("ModelNotFound", f"{source} holds no {wanted.kind}: it has no {wanted.marker_files[0]}.")
    return hashlib.sha256(repr(sorted(objects.items())).encode()).hexdigest()[:40]


def _list_and_download(source: str, pinned: str | None, job: FetchJob) -> tuple[Path, str]:
    client, bucket, prefix = _connect(source)
    listed = _list(client, bucket, prefix)
    commit = _fingerprint(source, listed, job.wanted)
    if pinned and commit != pinned:
        advice = "Change rollout.nonce to move every replica to the new ones."
        raise ModelError("ModelNotFound", f"The files at {source} have changed since this revision began. {advice}")
    entry = job.cache.hold(source, commit)
    folder, parts = entry / _FILES, entry / "parts"

    def get(name: str, advance: Advance) -> None:
        for parent in (folder, parts):
            (parent / name).parent.mkdir(exist_ok=True)
        client.download_file(bucket, prefix + name, str(parts / name), Callback=advance)
        if client.head_object(Bucket=bucket, Key=prefix + name)["ETag"].strip('"') != listed[name][0]:
            raise ModelError("StorageUnreachable", f"{name} at {source} was overwritten during the download.")
        (parts / name).rename(folder / name)

    with job.cache.downloading(entry):
        shutil.rmtree(parts, ignore_errors=True)
        parts.mkdir()
        folder.mkdir(exist_ok=True)
        remote = RemoteFiles(source, listed, lambda name: listed[name][1], get)
        download(remote, folder, lambda size: job.cache.make_room(entry, size), job)
    return folder, commit


def _list(client: "S3Client", bucket: str, prefix: str) -> dict[str, tuple[str, int]]:
    """The ETag and size of each file in the folder, and in that of an embedding model's pooling."""
    files = {}
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
        for item in page.get("Contents", ()):
            files[item["Key"].removeprefix(prefix)] = (item["ETag"].strip('"'), item["Size"])
        for inner in (each["Prefix"] for each in page.get("CommonPrefixes", ())):
            if inner.endswith("_Pooling/"):
                for name, facts in _list(client, bucket, inner).items():
                    files[inner.removeprefix(prefix) + name] = facts
    return files


@contextmanager
def _as_model_errors(source: str, disk: Path) -> Iterator[None]:
    keys = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (on a cluster, in the Secret that credentials.secretName names)"
    try:
        yield
    except ModelError:
        raise
    except (NoCredentialsError, PartialCredentialsError):
        raise ModelError("AccessDenied", f"There are no credentials for {source}. Set {keys}.") from None
    except ParamValidationError:
        raise ModelError("ModelNotFound", f"{source} has no valid bucket name. Write s3://BUCKET/FOLDER.") from None
    except Exception as error:  # boto3, its transfer library and urllib3 each have their own
        status = isinstance(error, ClientError) and error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status == 404:
            raise ModelError("ModelNotFound", f"{source} does not exist. {one_line(error)}.") from None
        if status in (400, 401, 403):
            problem = f"S3 refuses access to {source}. {one_line(error)}. Check {keys}."
            raise ModelError("AccessDenied", problem) from None
        unreachable = ModelError("StorageUnreachable", f"S3 cannot be reached to fetch {source}: {one_line(error)}.")
        raise disk_error(error, disk) or unreachable from None
