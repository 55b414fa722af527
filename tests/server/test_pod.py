"""A server as the operator runs it: with assignments, keys from a Secret, and a bounded cache."""

import itertools
import re
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import openai
import pytest

from hotseat_engine.loading.sources.cache import WeightCache
from hotseat_engine.process.environment import Environment
from hotseat_server.hosting.follow import assignment_of
from hotseat_spec.manifest import parse_spec
from hotseat_spec.settings import ModelSettings
from tests.support.adapters import write_lora
from tests.support.embedders import write_tiny_embedder
from tests.support.hub import COMMIT, FaultyHub
from tests.support.server import Server, wait_for

REPLACE = {"strategy": "Replace"}


@dataclass
class Pod:
    folder: Path
    hub: FaultyHub
    server: Server = None
    attempts: itertools.count = field(default_factory=itertools.count)

    def assign(self, source, mode="hold", fallback=None, commit=None, attempt=None, previous=None, **spec):
        commits, vector_space = spec.pop("adapter_commits", {}), spec.pop("vector_space", None)
        attempt = next(self.attempts) if attempt is None else attempt
        assignment = assignment_of(parse_spec({"model": {"source": str(source)}, **spec}), "chat", attempt)
        wanted = assignment.wanted.pinned(commit, commits)
        assignment = assignment.model_copy(
            update={
                "wanted": wanted,
                "mode": mode,
                "fallback": fallback,
                "previous": previous,
                "vector_space": vector_space,
            }
        )
        (self.folder / "next").write_text(assignment.to_json())
        (self.folder / "next").rename(self.folder / "assignment")
        return assignment

    def switch(self, source, **more):
        return self.server.settled(self.assign(source, **more).attempt)

    def set_secret(self, **files):
        """As the kubelet does."""
        keys = self.folder / "keys"
        old, new = (keys / "..data").resolve(), keys / f"..{time.monotonic_ns()}"
        new.mkdir(parents=True)
        for name, content in files.items():
            (new / name).write_text(content)
        (keys / "..tmp").symlink_to(new.name)
        (keys / "..tmp").rename(keys / "..data")
        shutil.rmtree(old, ignore_errors=True)

    def code_for(self, **headers):
        return httpx.get(f"{self.server.url}/v1/models", headers=headers, trust_env=False).status_code


@pytest.fixture(scope="module")
def pod(tmp_path_factory, tiny, other_tiny):
    folder = tmp_path_factory.mktemp("pod")
    with FaultyHub(other_tiny) as hub:
        pod = Pod(folder, hub)
        pod.assign(tiny)
        pod.set_secret(key="none")
        flags = ["--assignment", folder / "assignment", "--api-keys-dir", folder / "keys", "--status-port", 0]
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_for_tests", "TRITON_CACHE_DIR": ""}
        with Server(folder, *flags, "--cache-dir", folder / "cache", env=env) as pod.server:
            pod.server.http.headers["x-api-key"] = "none"
            pod.server.settled()
            yield pod


def test_only_probes_and_metrics_need_no_key(pod):
    def code(path):
        return httpx.get(pod.server.url + path, trust_env=False).status_code

    assert [code(path) for path in ("/health", "/ready", "/metrics", "/status", "/v1/models")] == [200] * 3 + [401] * 2
    assert [pod.code_for(authorization=value) for value in ("bearer none", "Basic none", "Bearer", b"\xff")] == [
        200,
        401,
        401,
        401,
    ]
    with pytest.raises(openai.AuthenticationError, match="not valid"):
        pod.server.openai.with_options(api_key="wrong").completions.create(model="chat", prompt="a")


def test_keys_rotate_with_no_restart_and_none_lets_nobody_in(pod):
    probes = pod.server.wait_for_log(r"Probes: (\S+)/health")[1]
    try:
        pod.set_secret(team="\ufefffirst-key\r\n\r\n  second-key \n", other="third-key")
        wait_for(lambda: pod.code_for(authorization="Bearer none") == 401)
        assert {pod.code_for(authorization=f"Bearer {n}-key") for n in ("first", "second", "third")} == {200}
        pod.set_secret(team="\n")
        wait_for(lambda: httpx.get(f"{probes}/ready").status_code == 503)
        assert httpx.get(f"{probes}/status").json()["error"]["reason"] == "NoApiKeys"
        assert pod.code_for() == pod.code_for(**{"x-api-key": ""}) == 401
    finally:
        pod.set_secret(key="none")
        wait_for(lambda: pod.code_for(authorization="Bearer none") == 200)
    assert "first-key" not in pod.server.log


def test_old_connections_are_closed_and_idle_ones_as_set(pod, tiny):
    pod.switch(tiny, server={"maxConnectionAge": "300ms", "timeoutKeepAlive": 1})
    time.sleep(0.2)
    with httpx.Client(base_url=pod.server.url, trust_env=False) as client:
        assert "connection" not in client.get("/health").headers
        time.sleep(0.3)
        assert client.get("/health").headers["connection"] == "close"
        connection = client.get("/health").extensions["network_stream"].get_extra_info("socket").dup()
        with connection:
            connection.settimeout(20)
            assert connection.recv(1) == b""
    pod.switch(tiny)


def test_a_pod_that_is_to_leave_goes_unready_and_closes_connections_until_it_is_told_to_hold(pod, tiny, other_tiny):
    old = pod.switch(tiny)["serving"]["id"]
    leaving = pod.assign(other_tiny, "leave", rollout=REPLACE)
    pod.server.wait_until(lambda status: status["phase"] == "Leaving")
    answer = pod.server.complete()
    assert (answer.json()["system_fingerprint"], answer.headers["connection"]) == (old, "close")
    assert pod.server.http.get("/ready").status_code == 503

    pod.assign(other_tiny, "hold", attempt=leaving.attempt, rollout=REPLACE)
    assert pod.server.wait_until(lambda status: status["phase"] != "Leaving")["ready"]
    assert pod.server.settled(leaving.attempt)["serving"]["id"] == leaving.wanted.id
    assert "connection" not in pod.server.complete().headers


def test_a_pod_answers_to_the_names_that_other_replicas_may_have(pod, tiny):
    good = assignment_of(parse_spec({"model": {"source": "org/good", "aliases": ["steady"]}})).wanted
    pod.server.settled(pod.assign(tiny, fallback=good, previous=ModelSettings(source="/models/before")).attempt)
    names = ("org/good", "steady", "before", "never")
    assert [pod.server.complete(model=name).status_code for name in names] == [200, 200, 200, 404]


def test_a_nonce_resolves_again_and_the_cache_keeps_what_serves_and_the_fallback(pod):
    size, cache = sum(map(len, pod.hub.files.values())), WeightCache(pod.folder / "cache")

    def publish(letter, **more):
        pod.hub.commit = letter * 40
        return pod.switch("org/tiny", rollout={"nonce": letter}, cache={"size": int(size * 3.5)}, **more)

    pod.hub.commit = COMMIT
    good = pod.assign("org/tiny", commit=COMMIT)
    assert pod.server.settled(good.attempt)["serving"]["commit"] == COMMIT
    assert pod.hub.tokens == {"Bearer hf_for_tests"}
    for letter in "abd":
        assert publish(letter, fallback=good.wanted)["serving"]["commit"] == letter * 40
    assert sorted(cache.commits("org/tiny")) == ["b" * 40, COMMIT, "d" * 40]

    pod.hub.commit = "e" * 40
    status = pod.switch("org/tiny", rollout={"nonce": "e"}, cache={"size": int(size * 2.5)}, fallback=good.wanted)
    assert (status["error"]["reason"], status["serving"]["commit"]) == ("DiskFull", "d" * 40)

    # As a replica that follows the first is told.
    assert publish("f", fallback=good.wanted, commit="f" * 40)["serving"]["commit"] == "f" * 40

    pod.hub.refusal = 500, "Down"
    assert publish("1", fallback=good.wanted)["error"]["reason"] == "HubUnreachable"
    assert pod.switch("org/tiny", commit=COMMIT)["serving"]["commit"] == COMMIT
    assert pod.server.complete().json()["system_fingerprint"] == good.wanted.id
    assert "was downloaded before is used" not in pod.server.log


def test_declared_adapters_are_pinned_checked_and_rolled_back_with_no_reload(pod, tiny, tmp_path, monkeypatch):
    def switch(nonce, commits=(), **more):
        adapters = [{"name": "tuned", "source": "org/tiny", "nonce": nonce}]
        return pod.switch(tiny, adapters=adapters, adapter_commits=dict(commits), **more)

    def publish(letter, seed):
        files = write_lora(tmp_path / letter, tiny, seed).iterdir()
        monkeypatch.setattr(pod.hub, "files", {file.name: file.read_bytes() for file in files})
        pod.hub.commit, pod.hub.refusal = letter * 40, None

    def text():
        return pod.server.complete(model="tuned").json()["choices"][0]["text"]

    pod.switch(tiny)
    engines = pod.server.workers()
    publish("2", seed=0)
    status, first = switch("a"), text()
    assert (status["adapters"], status["serving"]["adapterCommits"]) == (["tuned"], {"tuned": "2" * 40})

    publish("3", seed=1)
    check = {"prompt": "Hello", "maxTokens": 4, "expect": f"^{re.escape(first)}$", "adapter": "tuned"}
    failed = switch("b", rollout={"checks": [check]})
    assert (failed["serving"], text()) == (status["serving"], first)
    assert "The adapter tuned failed a check" in failed["error"]["message"]
    assert (switch("b")["error"], text() != first) == (None, True)

    # As a replica that follows the first is told.
    pod.hub.refusal = 500, "Down"
    switch("b", {"tuned": "2" * 40})
    wait_for(lambda: text() == first)
    assert pod.server.workers() == engines


def test_a_pod_that_never_ran_the_last_good_embedder_refuses_another(pod, tmp_path):
    error = pod.switch(write_tiny_embedder(tmp_path), vector_space="of another")["error"]
    assert (error["reason"], pod.server.complete().status_code) == ("EmbeddingChanged", 200)


def test_compiled_kernels_are_kept_with_the_weights(pod, monkeypatch):
    kernels = WeightCache(pod.folder / "cache").kernels
    assert pod.server.standby().environ()["TRITON_CACHE_DIR"] == str(kernels / "triton")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "/mine")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    environment = Environment(pod.folder / "assignment/is no folder")
    spare = Path(environment.variables["TRITON_CACHE_DIR"]).parent
    assert (environment.variables["TORCHINDUCTOR_CACHE_DIR"], spare.is_dir()) == ("/mine", True)
    environment.close()
    assert not spare.exists()
