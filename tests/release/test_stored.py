"""The second promise, for a server and a batch: what a release stored opens whole."""

import json
import shutil
import tarfile

import pytest

from tests.release import storage
from tests.release.recorded import RELEASES
from tests.release.surface import s3_environment
from tests.support.batch import in_process, results
from tests.support.embedders import write_tiny_embedder
from tests.support.faulty import faulty
from tests.support.models import prepared
from tests.support.server import Server, manifest


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def stored(request, tmp_path, monkeypatch):
    """A copy, since opening changes the files."""
    monkeypatch.setenv("no_proxy", "*")
    return shutil.copytree(request.param / "stored", tmp_path / "stored")


@pytest.fixture
def cache(stored):
    with tarfile.open(stored / "cache.tar.xz") as archive:
        archive.extractall(stored, filter="data")
    return stored / "cache"


@pytest.fixture
def answers(stored):
    return json.loads((stored / "answers.json").read_text())


def test_a_server_goes_on_from_the_state_folder_and_the_weight_cache_with_its_sources_down(stored, cache, answers):
    path, entries = stored / "killed.yaml", sorted(cache.glob("models/*"))
    with faulty(lambda call: (503, b"")) as url:
        environment = s3_environment(url) | storage.hub_environment(url, stored)
        folders = ("--cache-dir", cache, "--state-dir", stored / "state")
        with Server(stored, "-f", path, *folders, env=environment) as server:
            # The release was killed while it loaded this manifest's model, and noted what had served before.
            status = server.wait_until(lambda status: status["phase"] in ("Serving", "Failed"))
            assert status["error"]["reason"] == "Killed"
            assert status["serving"].items() >= answers["generator"]["serving"].items()
            assert storage.logprobs(server) == pytest.approx(answers["logprobs"], abs=1e-3)
            assert (stored / "state/loading.json").exists(), "the next restart would load that model again"

            status = server.settled(server.edit(path, manifest(write_tiny_embedder(stored / "other"))))
            assert status["error"]["reason"] == "EmbeddingChanged"

            status = server.settled(server.edit(path, manifest(storage.S3_MODEL)))
            assert status["serving"].items() >= answers["embedder"]["serving"].items()
            assert status["vectorSpace"] == answers["embedder"]["vectorSpace"]
            assert storage.embed(server) == pytest.approx(answers["vector"], abs=1e-3)
    assert sorted(cache.glob("models/*")) == entries


def test_the_same_files_in_s3_have_the_commit_that_pods_are_pinned_to(s3, cache, answers, monkeypatch):
    (files,) = cache.glob("models/s3-*/files")
    storage.upload(s3, files, storage.S3_MODEL)
    for name, value in (s3.env | {"XDG_CACHE_HOME": str(cache / "empty")}).items():
        monkeypatch.setenv(name, value)
    assert prepared(storage.S3_MODEL).commit == answers["embedder"]["serving"]["commit"]


def resume(stored, output):
    """The exit code, and the bodies that were sent."""
    sent = []
    with faulty(lambda call: sent.append(call.body) or (200, {})) as url:
        arguments = ("-i", stored / "batch/requests.jsonl", "-o", output, "--state-dir", stored)
        return in_process(*arguments, "--server", url, "--resume"), sent


def test_a_finished_batch_has_nothing_left_to_do(stored):
    output = stored / "batch/finished.jsonl"
    before = output.read_bytes()
    assert resume(stored, output) == (3, [])
    assert output.read_bytes() == before


def test_a_killed_batch_is_completed_with_the_ids_that_the_release_would_give(stored):
    output = stored / "batch/killed.jsonl"
    before = output.read_bytes()
    code, sent = resume(stored, output)
    assert (code, len(sent)) == (3, 3)
    assert output.read_bytes().startswith(before)
    ours, theirs = (results(path.read_bytes()) for path in (output, stored / "batch/finished.jsonl"))
    assert sorted(each["id"] for each in ours) == sorted(each["id"] for each in theirs)


def test_results_that_were_not_uploaded_are_found_and_uploaded(stored):
    kept, uploads = (stored / "batch/not-uploaded.jsonl").read_bytes(), []
    with faulty(lambda call: (404, b"") if call.command == "GET" else uploads.append(call.body) or (201, b"")) as store:
        (stored / storage.upload_name(f"{store}/out")).write_bytes(kept)
        assert resume(stored, f"{store}/out?signature=2") == (3, [])
    assert uploads == [kept]
