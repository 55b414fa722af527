"""What only real files and processes show of a switch. The supervisor's logic is tested in tests/hosting.

All tests share one server with small models, and each leaves `good` serving.
"""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.hub import COMMIT, FaultyHub
from tests.support.server import Server, Traffic, manifest, wait_for

pytestmark = pytest.mark.long

NEVER = [{"prompt": "Hello", "expect": "^no model says this$"}]


@dataclass
class Rig:
    server: Server
    hub: FaultyHub
    path: Path
    good: Path
    fingerprint: str = ""

    def ask(self, source, model=(), **spec):
        return self.server.edit(self.path, manifest(source, model, **spec))

    def switch(self, source, model=(), **spec):
        return self.server.settled(self.ask(source, model, **spec))

    def answered_by(self, **fields):
        return self.server.complete(**fields).json()["system_fingerprint"]

    @contextmanager
    def stuck_request(self):
        """A stream that has begun, on an engine that is frozen until the block ends."""
        (engine,) = self.server.workers()
        create = self.server.openai.completions.create
        stream = create(model="chat", prompt=["a"] * 200, max_tokens=250, stream=True, extra_body={"ignore_eos": True})
        engine.suspend()
        try:
            yield stream
        finally:
            try:
                engine.resume()
            except psutil.NoSuchProcess:
                stream.close()


@pytest.fixture(scope="module")
def started(tmp_path_factory, tiny, other_tiny):
    folder = tmp_path_factory.mktemp("supervisor")
    path, good = folder / "chat.yaml", shutil.copytree(tiny, folder / "good")
    path.write_text(manifest(good))
    with FaultyHub(other_tiny) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "0"}
        with Server(folder, "-f", path, "--memory-limit", "2Gi", "--device", "cpu", env=env) as server:
            yield Rig(server, hub, path, good, server.settled()["serving"]["id"])


@pytest.fixture
def rig(started):
    yield started
    started.hub.refusal, started.hub.commit = None, COMMIT
    started.hub.claimed_sizes.clear()
    started.hub.flowing.set()
    shutil.rmtree(started.path.parent / "cache", ignore_errors=True)
    status = started.switch(started.good)
    assert (status["serving"]["id"], status["error"]) == (started.fingerprint, None)
    assert len(started.server.workers()) == 1
    assert "Traceback" not in started.server.log


def test_a_bad_model_leaves_the_old_one_answering_and_says_why(rig, other_tiny, tmp_path):
    truncated, poisoned = (shutil.copytree(other_tiny, tmp_path / name) for name in ("truncated", "poisoned"))
    os.truncate(truncated / "model.safetensors", 50_000)
    weights = load_file(other_tiny / "model.safetensors")
    save_file({name: weight * torch.nan for name, weight in weights.items()}, poisoned / "model.safetensors")
    with Traffic(rig.server, clients=3) as traffic:
        for source, rollout, reason, words in (
            (tmp_path / "nope", {}, "ModelNotFound", "does not exist"),
            ("org/nope", {}, "ModelNotFound", "was not found on the hub"),
            (truncated, {}, "BadWeights", "is truncated"),
            (poisoned, {"strategy": "Replace"}, "BadWeights", "output is not a number"),
            (other_tiny, {"checks": NEVER}, "CheckFailed", "does not match '^no model says this$'"),
            (other_tiny, {"checks": [NEVER[0] | {"maxTokens": 999}]}, "CheckFailed", "context length is 256 tokens"),
        ):
            status = rig.switch(source, rollout=rollout)
            assert (status["serving"]["id"], status["phase"], status["ready"]) == (rig.fingerprint, "Serving", True)
            assert (status["error"]["reason"], status["error"]["revision"]) == (reason, status["wanted"]["id"])
            assert words in status["error"]["message"]
            traffic.wait_for_answers(rig.fingerprint, 3)
    traffic.assert_flawless()
    assert all(answer.fingerprints == {rig.fingerprint} for answer in traffic.answers)


def test_saving_again_retries_a_model_that_failed(rig, other_tiny, tmp_path):
    assert rig.switch(tmp_path / "late")["error"]["reason"] == "ModelNotFound"
    shutil.copytree(other_tiny, tmp_path / "late")
    assert rig.switch(tmp_path / "late")["serving"]["source"] == str(tmp_path / "late")


def test_auto_replaces_when_two_engines_do_not_fit_and_overlap_says_so(rig, other_tiny):
    large = {"kvCacheMemoryBytes": "1Gi"}
    assert rig.switch(rig.good, engine=large)["strategy"] == "Overlap"
    error = rig.switch(other_tiny, engine=large, rollout={"strategy": "Overlap"})["error"]
    assert (error["reason"], "do not fit in memory together" in error["message"]) == ("OutOfMemory", True)
    status = rig.switch(other_tiny, engine=large)
    assert (status["strategy"], status["error"]) == ("Replace", None)


def test_replace_cuts_off_a_stream_at_the_drain_timeout_and_answers_the_held_request(rig, other_tiny):
    with rig.stuck_request() as stream, ThreadPoolExecutor() as threads:
        attempt = rig.ask(other_tiny, rollout={"strategy": "Replace", "drainTimeout": 3, "maxHeldRequests": 1})
        rig.server.wait_until(lambda status: status["phase"] == "Draining")
        held = threads.submit(rig.answered_by)
        wait_for(lambda: rig.server.metric("hotseat_held_requests") == 1)
        refused = rig.server.complete()
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
        with pytest.raises(openai.APIError, match="did not finish within the 3 s"):
            list(stream)
        assert held.result() == rig.server.settled(attempt)["serving"]["id"] != rig.fingerprint


def test_overlap_answers_new_requests_while_the_old_engine_finishes_its_own(rig, other_tiny):
    with rig.stuck_request() as stream:
        rig.ask(other_tiny, rollout={"strategy": "Overlap"})
        status = rig.server.wait_until(lambda status: status["phase"] == "Draining")
        assert rig.answered_by() == status["serving"]["id"] != rig.fingerprint
        assert len(rig.server.workers()) == 2
    # iter_lines also splits at U+0085 and its like, which a random model writes soon enough.
    chunks = [json.loads(line[6:]) for line in stream.response.iter_lines() if line.startswith("data: {")]
    assert {chunk["system_fingerprint"] for chunk in chunks} == {rig.fingerprint}
    assert sum(chunk["choices"][0]["finish_reason"] == "length" for chunk in chunks) == 200


def test_when_the_engine_dies_its_requests_get_an_error_and_another_starts(rig):
    deaths = rig.server.metric("hotseat_engine_deaths_total")
    with rig.stuck_request() as stream:
        rig.server.workers()[0].kill()
        with pytest.raises(openai.APIError, match="was killed"):
            list(stream)
    assert (rig.answered_by(), rig.server.metric("hotseat_engine_deaths_total")) == (rig.fingerprint, deaths + 1)


def test_weights_that_were_overwritten_must_pass_the_checks_again(rig, tiny, other_tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "retrained")
    check = {"prompt": "Hello", "expect": f"^{re.escape(rig.server.complete().json()['choices'][0]['text'])}$"}
    assert rig.switch(folder, rollout={"checks": [check | {"maxTokens": 4}]})["error"] is None
    shutil.copyfile(other_tiny / "model.safetensors", folder / "model.safetensors")
    rig.server.workers()[0].kill()
    assert rig.server.wait_until(lambda status: status["phase"] == "Failed")["error"]["reason"] == "CheckFailed"


def test_a_download_shows_progress_and_a_newer_edit_cancels_it(rig, tiny):
    rig.hub.flowing.clear()
    rig.ask("org/tiny")
    size = len(rig.hub.files["model.safetensors"])
    status = rig.server.wait_until(lambda status: (status["progress"] or {}).get("totalBytes") == size)
    assert (status["phase"], status["progress"]["step"]) == ("Preparing", "Downloading")
    assert rig.answered_by() == rig.fingerprint
    wait_for(lambda: list(rig.path.parent.glob("cache/*/blobs/*.incomplete")))
    assert rig.switch(tiny)["serving"]["source"] == str(tiny)

    rig.hub.flowing.set()
    assert rig.switch("org/tiny")["error"] is None
    assert not list(rig.path.parent.glob("cache/*/blobs/*.incomplete"))


def test_an_unreachable_hub_is_retried_and_a_cached_model_needs_none(rig):
    rig.hub.refusal = 503, "Down"
    error = rig.switch("org/tiny")["error"]
    assert (error["reason"], error["transient"]) == ("HubUnreachable", True)
    rig.hub.refusal = None
    assert rig.server.wait_until(lambda status: not status["error"])["serving"]["commit"] == COMMIT

    # The branch moves on, and its download fails halfway.
    rig.switch(rig.good)
    rig.hub.commit, rig.hub.claimed_sizes["model.safetensors"] = "f" * 40, 2**60
    assert rig.switch("org/tiny")["error"]["reason"] == "DiskFull"
    rig.hub.refusal = 503, "Down"
    assert rig.switch("org/tiny")["serving"]["commit"] == COMMIT
    assert "the copy of org/tiny that was downloaded before is used" in rig.server.log


def test_weights_that_cannot_be_had_or_used_are_not_downloaded(rig):
    rig.hub.downloaded.clear()
    rig.hub.refusal = 401, "GatedRepo"
    assert "is gated" in rig.switch("org/tiny")["error"]["message"]
    rig.hub.refusal = 404, "RevisionNotFound"
    assert "has no branch, tag or commit v9" in rig.switch("org/tiny", {"revision": "v9"})["error"]["message"]
    rig.hub.refusal = None
    assert rig.switch("org/tiny", engine={"kvCacheMemoryBytes": "9Gi"})["error"]["reason"] == "OutOfMemory"
    rig.hub.claimed_sizes["model.safetensors"] = 2**60
    assert rig.switch("org/tiny")["error"]["reason"] == "DiskFull"
    assert "config.json" in rig.hub.downloaded
    assert "model.safetensors" not in rig.hub.downloaded


def test_the_standby_has_no_threads_and_is_replaced_if_it_dies(rig, other_tiny):
    standby, (engine,) = rig.server.standby(), rig.server.workers()
    assert standby.num_threads() == 1
    standby.kill()
    assert rig.answered_by() == rig.fingerprint
    assert rig.switch(other_tiny, rollout={"strategy": "Replace"})["error"] is None
    assert not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE
