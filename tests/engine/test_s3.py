import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotseat_engine import LLM, ModelError, SamplingParams
from hotseat_engine.loading.sources import s3 as source
from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.loading.sources.download import FetchJob
from hotseat_engine.spec.prepared import no_progress
from tests.support.models import write_tiny


@pytest.fixture
def fetch(s3, tmp_path, monkeypatch):
    for name, value in (s3.env | {"XDG_CACHE_HOME": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)

    def fetch(url, commit=None, report=no_progress):
        return source.fetch(url, commit, FetchJob(report=report))

    return fetch


@pytest.fixture
def outage(monkeypatch):
    """Points the client at a port of ours where nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield lambda: monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def refusal(fetch, *arguments):
    with pytest.raises(ModelError) as raised:
        fetch(*arguments)
    return f"{raised.value.reason}: {raised.value}"


def test_a_sharded_model_runs_as_it_does_from_a_folder(fetch, s3, tmp_path):
    folder = write_tiny(tmp_path / "model", shard_size="50KB")
    url, greedy = s3.upload(folder, "team/sharded"), SamplingParams(temperature=0, max_tokens=8, logprobs=1)
    assert LLM(f"{url}/").generate(["Hi"], greedy) == LLM(folder).generate(["Hi"], greedy)


def test_servers_that_start_together_download_once(fetch, s3, tiny):
    url, finished = s3.upload(tiny, "together"), []
    size = (tiny / "model.safetensors").stat().st_size

    def report(step, done, total):
        finished.append(done == total == size)

    with ThreadPoolExecutor(4) as threads:
        ((folder, _),) = set(threads.map(lambda _: fetch(url, report=report), range(4)))
    assert (contents(folder), sum(finished)) == (contents(tiny), 1)


def test_an_interrupted_download_is_finished_by_the_next(fetch, s3, tiny):
    url, size = s3.upload(tiny, "interrupted"), (tiny / "model.safetensors").stat().st_size

    def interrupt(step, done, total):
        if done > 0 and total == size:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(url, None, interrupt)
    (commit,) = WeightCache().commits(url)
    assert contents(fetch(url, commit)[0]) == contents(tiny)


def test_a_pinned_revision_is_the_same_files_or_an_error(fetch, s3, tiny, other_tiny, tmp_path, monkeypatch):
    url = s3.upload(tiny, "moving")
    _, first = fetch(url)
    s3.upload(other_tiny, "moving")
    folder, second = fetch(url)
    assert (first != second, contents(folder)) == (True, contents(other_tiny))
    assert contents(fetch(url, first)[0]) == contents(tiny)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another pod"))
    assert "have changed since this revision began" in refusal(fetch, url, first)


def test_an_outage_passes_and_what_was_downloaded_needs_no_server(fetch, s3, tiny, outage):
    url = s3.upload(tiny, "kept")
    before = fetch(url)
    outage()
    assert fetch(url) == before
    with pytest.raises(ModelError) as raised:
        fetch("s3://models/never-fetched")
    assert raised.value.transient


def test_what_is_missing_or_forbidden_is_said_plainly(fetch, monkeypatch):
    assert (
        refusal(fetch, "s3://models/nothing")
        == "ModelNotFound: s3://models/nothing holds no model: it has no config.json."
    )
    assert refusal(fetch, "s3://nothing/a").startswith("ModelNotFound: s3://nothing/a does not exist.")
    assert "no valid bucket name" in refusal(fetch, "s3://")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert refusal(fetch, "s3://models/a").startswith("AccessDenied: S3 refuses access")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert refusal(fetch, "s3://models/a").startswith("AccessDenied: There are no credentials")
