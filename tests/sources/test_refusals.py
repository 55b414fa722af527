"""The hub's, S3's and the disk's own reasons reach the user, and a wait that is asked for is kept."""

import datetime
import errno
import fcntl
import os
import time
from email.utils import formatdate
from pathlib import Path

import botocore.auth
import pytest

from hotseat_engine.adapters.read import read_adapter
from hotseat_engine.loading.sources import hub as hub_source
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.disk import disk_error
from hotseat_engine.loading.sources.download import FetchJob
from hotseat_spec.settings import AdapterSettings
from tests.support.models import prepared
from tests.support.sources import WEIGHTS, S3Relay, failure, fetch

TOKEN = "not-a-real-token"


def only(method, part, *answer):
    return lambda request: answer if request.command == method and part in request.path else None


@pytest.mark.parametrize("stage", [("GET", "/api/"), ("HEAD", WEIGHTS), ("GET", WEIGHTS)])
@pytest.mark.parametrize(
    ("status", "words", "reason"),
    [
        (403, "This fine-grained token may not read gated repositories", "AccessDenied"),
        (401, "The token ci is expired", "AccessDenied"),
        (429, "Too many requests from this address", "HubUnreachable"),
    ],
)
def test_the_hubs_reason_is_passed_on(hub, cache, monkeypatch, stage, status, words, reason):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.interfere = only(*stage, status, {"X-Error-Message": words})
    error = failure(fetch, "org/tiny", cache)
    assert (error.reason, words in str(error)) == (reason, True)
    assert "Check the name" not in str(error)


def test_with_no_token_a_401_is_a_model_that_is_missing_or_private(hub, cache):
    hub.interfere = lambda request: (401, {"X-Error-Message": "Invalid username or password."})
    assert failure(fetch, "org/tiny", cache).reason == "ModelNotFound"


def test_the_hubs_words_are_one_short_line_with_no_secret(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    words = f"No \x1b[2J {TOKEN} hf_{'z' * 34} https://me:zzz@cdn.example/a?Signature=zzz " + "long " * 2000
    hub.interfere = lambda request: (403, {"X-Error-Message": words})
    message = str(failure(hub_source.outline, "org/tiny", None, tmp_path / "outline", FetchJob()))
    assert ("long" in message, message.isprintable(), len(message) < 600) == (True, True, True)
    assert (TOKEN in message, "zzz" in message) == (False, False)


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, lambda: {"RateLimit": '"pages";r=9;t=900, "api";r=0;t=200'}),
        (429, lambda: {"RateLimit": '"api";r=5;t=900', "Retry-After": "200"}),
        (503, lambda: {"Retry-After": formatdate(time.time() + 200, usegmt=True)}),
    ],
)
def test_nobody_with_the_same_cache_asks_before_the_wait_is_over(hub, cache, tiny, monkeypatch, status, headers):
    hub.interfere = lambda request: (status, headers())
    first = failure(fetch, "org/tiny", cache)
    assert (first.transient, 150 < first.retry_after <= 200, "not asked again before" in str(first)) == (True,) * 3
    hub.interfere = lambda request: None
    adapter = failure(
        read_adapter, AdapterSettings(name="a", source="org/tiny"), prepared(tiny), WeightCache(cache.root)
    )
    assert (str(first) in str(adapter), adapter.retry_after > 0, len(hub.requests)) == (True, True, 1)
    later = time.time() + 201
    monkeypatch.setattr(time, "time", lambda: later)
    assert (fetch("org/tiny", cache) / WEIGHTS).exists()


def test_a_download_that_has_begun_waits_and_says_so(hub, cache):
    times, steps = [], set()

    def limit(request):
        # The second HEAD is the library's own, which it would repeat at once.
        if request.command == "HEAD" and WEIGHTS in request.path:
            times.append(time.monotonic())
            return (429, {"RateLimit": '"resolvers";r=0;t=1'}) if len(times) == 2 else None
        return None

    hub.interfere = limit
    assert (fetch("org/tiny", cache, lambda step, done, total: steps.add(step)) / WEIGHTS).exists()
    assert (times[2] - times[1] > 0.99, steps) == (True, {"Downloading", "Waiting for a rate limit"})


def test_minio_gives_its_reasons(bucket, cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SESSION_TOKEN", TOKEN)
        assert "Renew the temporary credentials" in str(failure(fetch, "s3://models/a", cache))
    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: datetime.datetime(2020, 1, 1))
    error = failure(fetch, "s3://models/a", cache)
    assert (error.reason, "RequestTimeTooSkewed" in str(error), "clock" in str(error)) == ("AccessDenied", True, True)


@pytest.mark.parametrize(
    ("status", "code", "reason", "advice"),
    [
        (400, "ExpiredToken", "AccessDenied", "Renew"),
        (400, "InvalidRegion", "AccessDenied", "AWS_DEFAULT_REGION"),
        (400, "RequestTimeout", "StorageUnreachable", "cannot give"),
        (503, "SlowDown", "StorageUnreachable", "not asked again before"),
    ],
)
def test_s3s_reason_is_passed_on(bucket, cache, monkeypatch, status, code, reason, advice):
    body = f"<Error><Code>{code}</Code><Message>Its own words.</Message></Error>".encode()
    with S3Relay(bucket).used(monkeypatch) as relay:
        relay.interfere = lambda request: (status, body, {"Retry-After": "99"} if status == 503 else {})
        error = failure(fetch, "s3://models/a", cache)
        assert (error.reason, f"{code}: Its own words" in str(error), advice in str(error)) == (reason, True, True)
        if status == 503:
            assert (str(failure(fetch, "s3://models/a", cache)), len(relay.requests)) == (str(error), 1)


def test_a_missing_aws_profile_is_not_an_outage(bucket, cache, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    error = failure(fetch, "s3://models/a", cache)
    assert (error.transient, "nobody" in str(error)) == (False, True)


@pytest.mark.parametrize("kind", ["hub", "s3"])
@pytest.mark.parametrize(
    ("number", "owner", "function"),
    [
        (errno.EIO, os, "fdopen"),
        (errno.ESTALE, os, "fdopen"),
        (errno.EROFS, Path, "mkdir"),
        (errno.EACCES, Path, "write_text"),
        (errno.ENOLCK, fcntl, "flock"),
    ],
    ids=lambda value: errno.errorcode[value] if isinstance(value, int) else "",
)
def test_a_failing_disk_is_named_and_loses_nothing(request, cache, tiny, monkeypatch, kind, number, owner, function):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    request.getfixturevalue("hub")
    source = "org/tiny" if kind == "hub" else request.getfixturevalue("bucket").upload(tiny, "disk")
    (other := cache.root / "models/other@1").mkdir(parents=True)
    (other / WEIGHTS).write_text("kept")
    with monkeypatch.context() as patch:
        patch.setattr(owner, function, fail)
        error = failure(fetch, source, cache)
    assert (error.transient, f"{cache.root} cannot be used: {os.strerror(number)}" in str(error)) == (False, True)
    assert (fetch(source, cache) / WEIGHTS).read_bytes() == (tiny / WEIGHTS).read_bytes()
    assert (other / WEIGHTS).read_text() == "kept"


def test_a_socket_that_cannot_be_made_is_no_outage(hub, cache, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    monkeypatch.setattr("socket.create_connection", fail)
    error = failure(fetch, "org/tiny", cache)
    assert (error.reason, "limit on open files" in str(error)) == ("FileSystemError", True)


def test_the_networks_errors_are_not_the_disks():
    assert disk_error(RuntimeError("I/O error: Input/output error (os error 5)"), "It").reason == "FileSystemError"
    for error in (ConnectionResetError(errno.ECONNRESET, ""), RuntimeError("refused (os error 111)"), TimeoutError()):
        assert disk_error(error, "It") is None
