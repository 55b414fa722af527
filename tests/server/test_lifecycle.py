"""Starting, stopping and being killed."""

import socket
import subprocess
import sys
import time

import httpx
import psutil
import pytest

from hotseat_server.hosting.follow import assignment_of
from hotseat_spec.manifest import parse_spec
from tests.support.hub import FaultyHub
from tests.support.server import Server, manifest, wait_for

pytestmark = pytest.mark.long


def run(*arguments):
    command = [sys.executable, "-m", "hotseat_server", "serve", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def all_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_for(lambda: all(map(is_gone, processes)), 20)


def test_what_cannot_start_says_why_in_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "is in use. Stop what listens there" in run("model", "--port", busy.getsockname()[1])
    assert "chat.yaml cannot be read: No such file" in run("-f", tmp_path / "chat.yaml", "--port", 0)
    (tmp_path / "keyed.yaml").write_text(manifest("model", auth={"secretName": "keys"}))
    assert "must come from --api-keys-dir" in run("-f", tmp_path / "keyed.yaml", "--port", 0)
    assert "--max-num-seqs: Input should be greater than or equal to 1" in run("model", "--max-num-seqs", 0)
    assert "--checks: needs either expect or" in run("model", "--checks", '{"prompt": "a"}')
    assert f"The model folder {tmp_path}/nope does not exist." in run(tmp_path / "nope", "--port", 0)


def test_sigterm_lets_streams_finish_and_leaves_no_process(tmp_path, tiny):
    with Server(tmp_path, tiny, "--status-port", 0, "--backend", "reference") as server:
        assert server.settled()["backend"] == "reference"
        assert [model.id for model in server.openai.models.list()] == ["tiny"]
        probes = server.wait_for_log(r"Probes: (\S+)/health")[1]
        assert httpx.get(f"{probes}/v1/models").status_code == 404
        (engine,), standby = server.workers(), server.standby()
        body = {"prompt": ["a"] * 4, "max_tokens": 120, "stream": True, "ignore_eos": True}
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            engine.suspend()
            server.process.terminate()
            wait_for(lambda: httpx.get(f"{probes}/ready").json() == {"ready": False, "phase": "Stopping"})
            engine.resume()
            assert stream.read().count(b'"finish_reason":"length"') == 4
        time.sleep(0.3)
        # The connection that has just been used is not closed under a client that uses it again.
        assert server.http.get("/v1/models").headers["connection"] == "close"
        assert server.process.wait(20) == 0
        assert all_gone([engine, standby])


@pytest.mark.parametrize("moment", ["importing", "downloading"])
def test_sigterm_interrupts_loading(tmp_path, tiny, moment):
    with FaultyHub(tiny) as hub:
        hub.flowing.clear()
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        with Server(tmp_path, "org/tiny", env=env) as server:
            assert [server.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
            assert "still loading" in server.complete().json()["error"]["message"]
            if moment == "downloading":
                wait_for(lambda: "model.safetensors" in hub.downloaded)
            else:
                server.standby().suspend()
            children = psutil.Process(server.process.pid).children(recursive=True)
            server.process.terminate()
            assert server.process.wait(20) == 0
            assert all_gone(children)


def test_a_server_that_is_killed_while_loading_comes_back_on_the_fallback(tmp_path, tiny, other_tiny):
    first = assignment_of(parse_spec({"model": {"source": str(tiny)}}), "chat")
    rollout = {"strategy": "Replace", "checks": [{"prompt": "a", "expect": "", "maxTokens": 250}] * 300}
    second = assignment_of(parse_spec({"model": {"source": str(other_tiny)}, "rollout": rollout}), "chat", attempt=1)
    second = second.model_copy(update={"fallback": first.wanted})
    initial, assigned = tmp_path / "initial", tmp_path / "assigned"
    initial.write_text(first.to_json())
    assigned.touch()
    arguments = ("--assignment", assigned, "--initial-assignment", initial, "--state-dir", tmp_path / "state")

    with Server(tmp_path, *arguments) as server:
        assert server.settled()["serving"]["id"] == first.wanted.id
        assigned.write_text(second.to_json())
        server.wait_until(lambda status: status["phase"] == "Checking")
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
        assert all_gone(children)

    with Server(tmp_path, *arguments) as server:
        status = server.settled(attempt=1)
        assert (status["serving"]["id"], status["wanted"]["id"]) == (first.wanted.id, second.wanted.id)
        assert (status["error"]["reason"], status["error"]["attempt"]) == ("Killed", 1)
        assert server.complete(model="chat").json()["system_fingerprint"] == first.wanted.id

        # A revision that was good before is not checked again.
        never = parse_spec(
            {"model": {"source": "-"}, "rollout": {"checks": [{"prompt": "a", "expect": "$^."}]}}
        ).rollout
        assigned.write_text(
            second.model_copy(update={"attempt": 2, "fallback": second.wanted, "rollout": never}).to_json()
        )
        assert server.settled(attempt=2)["serving"]["id"] == second.wanted.id
