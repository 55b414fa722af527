"""A server whose two ranks are on two hosts. Those are network namespaces, joined by a cable, so it needs root."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from hotseat_engine import LLM
from tests.support.models import greedy
from tests.support.server import manifest
from tests.support.server import wait_for as wait_up_to

pytestmark = pytest.mark.slow

ADDRESSES = ("192.0.2.1", "192.0.2.2")
ENGINE = {"tensorParallelSize": 2, "device": "cpu"}


def wait_for(get):
    """Four programs import torch at once, perhaps on busy cores."""
    return wait_up_to(lambda: get() or time.sleep(0.3), 400)


@pytest.fixture
def hosts():
    if not (os.environ.get("CI") or (os.geteuid() == 0 and shutil.which("ip"))):
        pytest.skip("needs root and iproute2")
    names = [f"hotseat-{os.getpid()}-{index}" for index in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    with contextlib.ExitStack() as undo:
        for name in names:
            ip("netns", "add", name)
            undo.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in ("cable", "lo"):
                ip("-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name] for name in names]


@contextlib.contextmanager
def torchrun(host, index, path):
    command = [*host, sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
    command += [f"--master-addr={ADDRESSES[0]}", "-m", "hotseat_server", "serve", "-f", str(path)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "XDG_STATE_HOME": str(path.parent)}
    with subprocess.Popen(command, env=env) as agent:
        try:
            yield psutil.Process(agent.pid)
        finally:
            for each in [*psutil.Process(agent.pid).children(recursive=True), agent]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def test_two_hosts_give_one_processs_tokens_recover_from_a_lost_rank_and_switch(hosts, tiny, other_tiny, tmp_path):
    def ask(route, body=None):
        data = ["--json", json.dumps(body)] if body else []
        command = [*hosts[0], "curl", "--noproxy", "*", "-sfm", "120", f"http://127.0.0.1:8000/{route}", *data]
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout or "null")

    def assert_serves(folder):
        wait_for(
            lambda: (status := ask("status")) and status["phase"] == "Serving" and str(folder) in str(status["serving"])
        )
        asked = {"prompt": "Hello", "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        found = ask("v1/completions", asked | {"return_tokens_as_token_ids": True})["choices"][0]["logprobs"]["tokens"]
        assert found == [
            f"token_id:{each}" for each in LLM(folder, device="cpu").generate(["Hello"], greedy(12))[0].tokens
        ]

    path = tmp_path / "chat.yaml"
    path.write_text(manifest(tiny, engine=ENGINE, server={"stepTimeout": 10}))
    with torchrun(hosts[0], 0, path), torchrun(hosts[1], 1, path) as second:
        assert_serves(tiny)
        (waiting,) = second.children()
        (rank,) = waiting.children()
        rank.send_signal(signal.SIGKILL)
        wait_for(lambda: [each for each in waiting.children() if each != rank])
        assert_serves(tiny)
        (rank,) = waiting.children()
        rank.suspend()
        # The request waits until rank 0 has been ended, and is then run again.
        assert_serves(tiny)
        wait_for(lambda: not rank.is_running())
        path.write_text(manifest(other_tiny, engine=ENGINE))
        assert_serves(other_tiny)
        wait_for(lambda: len(waiting.children()) == 1)
