"""Every wait of a download has an end, a slow download has none, and what has arrived is kept."""

import socket
import sys
import threading
import time

import pytest
from huggingface_hub import constants

from hotseat_engine.loading.sources import hub as hub_source
from hotseat_engine.loading.sources import locks, s3, transfer
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.download import FetchJob
from tests.support.hub import COMMIT
from tests.support.sources import WEIGHTS, S3Relay, failure, fetch


@pytest.fixture
def shorten(monkeypatch):
    """Shortens the deadline when it is called. A server calls it as its fault begins, so that load cannot trip it."""
    transfers, init = [], transfer.Transfer.__init__

    def remember(self, *arguments):
        init(self, *arguments)
        transfers.append(self)

    def shorten(seconds=0.3):
        transfers[-1]._stall_seconds = transfers[-1]._answer_seconds = seconds

    monkeypatch.setattr(transfer.Transfer, "__init__", remember)
    monkeypatch.setattr(transfer, "_TICK_SECONDS", 0.02)
    return shorten


@pytest.fixture(params=["hub", "s3"])
def remote(request, tiny, monkeypatch):
    if request.param == "hub":
        hub = request.getfixturevalue("hub")
        hub.source, hub.takes_ranges = "org/tiny", True
        hub.flowing.clear()
        hub.send = lambda request, body: request.wfile.write(body)
        yield hub
    else:
        bucket = request.getfixturevalue("bucket")
        with S3Relay(bucket).used(monkeypatch) as relay:
            relay.source = bucket.upload(tiny, "stalls")
            yield relay


def trickle(request, flowing, content):
    for byte in content:
        request.wfile.write(bytes([byte]))
        if flowing.wait(0.01):
            return


def ranges(remote):
    return [each.headers["Range"] for each in remote.requests if each.command == "GET" and WEIGHTS in each.path]


@pytest.mark.parametrize("trickles", [False, True])
def test_a_body_that_stops_or_trickles_fails_and_is_resumed(remote, cache, tiny, shorten, trickles):
    def stall(request, body):
        request.wfile.write(body[:100_000])
        trickle(request, remote.flowing, body[100_000:]) if trickles else remote.flowing.wait()

    def report(step, done, total):
        if done >= 100_000:
            shorten()

    remote.send = stall
    error = failure(fetch, remote.source, cache, report)
    assert (error.transient, "has made no progress" in str(error)) == (True, True)
    remote.send = lambda request, body: request.wfile.write(body)
    remote.requests.clear()
    assert (fetch(remote.source, cache) / WEIGHTS).read_bytes() == (tiny / WEIGHTS).read_bytes()
    (asked,) = ranges(remote)
    assert 100_000 <= int(asked.removeprefix("bytes=").partition("-")[0]) < 110_000
    assert not [*cache.root.rglob("*.reached"), *cache.root.rglob("*.incomplete")]


def test_headers_that_never_end(remote, cache, shorten):
    def drag(request):
        shorten()
        trickle(request, remote.flowing, b"HTTP/1.1 200 OK\r\nPadding: " + b"a" * 30_000)

    remote.interfere = drag
    assert "has made no progress" in str(failure(fetch, remote.source, cache))


@pytest.mark.parametrize(("stage", "seconds"), [("HEAD", 0.4), ("GET", 0.2)])
def test_a_mirrors_long_timeouts_give_a_file_more_time_to_begin_but_not_for_ever(
    hub, cache, monkeypatch, stage, seconds
):
    def hang(request, body=None):
        if (request.command, WEIGHTS in request.path) == (stage, True) and (body or stage == "HEAD"):
            request.wfile.write((body or b"")[:5000])
            hub.flowing.wait()

    def report(step, done, total):
        if done == 5000 or (stage == "HEAD" and WEIGHTS in hub.requests[-1].path):
            transfers[0]._stall_seconds, transfers[0]._answer_seconds = 0.2, min(transfers[0]._answer_seconds, 0.4)

    hub.flowing.clear()
    hub.interfere = hub.send = hang
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    transfers = [hub_source._transfer("org/tiny", None, FetchJob(report=report), "")]
    monkeypatch.setattr(hub_source, "_transfer", lambda *arguments: transfers[0])
    assert transfers[0]._answer_seconds == 300
    assert f"no progress for {seconds} s" in str(failure(fetch, "org/tiny", cache))


def test_a_check_has_the_same_deadline(hub, tmp_path, shorten):
    hub.flowing.clear()
    hub.send = lambda request, body: (shorten(), hub.flowing.wait())
    assert "has made no progress" in str(
        failure(hub_source.outline, "org/tiny", None, tmp_path / "outline", FetchJob())
    )


def test_a_slow_download_outlasts_the_deadline(remote, cache, tiny, shorten):
    ticked, ticks = threading.Semaphore(0), []

    def report(step, done, total):
        if threading.current_thread() is threading.main_thread():
            ticks.append(done)
            ticked.release()

    def slowly(request, body):
        while ticked.acquire(blocking=False):
            ticks.clear()
        shorten(40 * transfer._TICK_SECONDS)
        for start in range(0, 50 * 600, 600):
            request.wfile.write(body[start : start + 600])
            ticked.acquire(timeout=30)
        shorten(30)
        request.wfile.write(body[50 * 600 :])

    remote.send = slowly
    assert (fetch(remote.source, cache, report) / WEIGHTS).read_bytes() == (tiny / WEIGHTS).read_bytes()
    assert len(ticks) > 40


def test_connections_that_keep_breaking_add_up_to_the_file(remote, cache, tiny, monkeypatch):
    monkeypatch.setattr(s3, "_PIECE_BYTES", 150_000)
    remote.send = lambda request, body: request.wfile.write(body[:30_000])
    assert (fetch(remote.source, cache) / WEIGHTS).read_bytes() == (tiny / WEIGHTS).read_bytes()
    assert len(ranges(remote)) == 10


def test_a_mirror_with_no_ranges_is_resumed_but_not_for_ever(hub, tiny):
    hub.send = lambda request, body: request.wfile.write(body[:100_000])
    assert failure(fetch, "org/tiny", WeightCache()).reason == "HubUnreachable"
    hub.send = None
    folder = fetch("org/tiny", WeightCache())
    assert (folder / WEIGHTS).read_bytes() == (tiny / WEIGHTS).read_bytes()
    assert folder.is_relative_to(constants.HF_HUB_CACHE)


def test_a_credential_helper_that_hangs(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "STALL_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = silent.getsockname()
        (tmp_path / "helper.py").write_text(f"import socket; socket.create_connection({address}).recv(1)")
        (tmp_path / "config").write_text(f"[default]\ncredential_process = {sys.executable} {tmp_path}/helper.py\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{address[1]}")
        assert "has made no progress" in str(failure(fetch, "s3://models/any", cache))


def test_a_lock_is_waited_for_while_its_holder_lives_and_no_longer(hub, cache, monkeypatch):
    monkeypatch.setattr(locks, "_POLL_SECONDS", 0.002)
    monkeypatch.setattr(locks, "FROZEN_SECONDS", 0.06)
    holder, steps = WeightCache(cache.root), []
    with holder.downloading(holder.hold("org/tiny", COMMIT)) as show_alive:

        def report(step, done, total):
            steps.append(step)
            if len(steps) < 12:
                time.sleep(0.005)
                show_alive()

        error = failure(fetch, "org/tiny", cache, report)
    assert (error.transient, "Another process holds the lock" in str(error), len(steps) >= 12) == (True, True, True)
    assert (fetch("org/tiny", cache) / WEIGHTS).exists()


def test_evicting_reports_progress(tmp_path):
    cache, reports = WeightCache(tmp_path, 100), []
    (old := tmp_path / "models/old@1").mkdir(parents=True)
    for name in "abc":
        (old / name).write_bytes(bytes(30))
    with cache.downloading(entry := cache.hold("new", "1")):
        cache.make_room(entry, 50, lambda *progress: reports.append(progress))
    assert (old.exists(), len(reports)) == (False, 3)
