"""A server that keeps switching between models with large tokenizers stays the same size, and leaves nothing behind.

SWITCHES=100 gives the figure in the docs. Run it with -rP to see the sizes.
"""

import itertools
import os
import random
import shutil
import string
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.adapters import write_lora
from tests.support.large_tokenizer import write_with_large_tokenizer
from tests.support.server import Server, manifest, wait_for

SWITCHES = int(os.environ.get("SWITCHES", "9"))
CLIENTS = 8
MIB = 2**20


@pytest.fixture
def folder(tmp_path):
    first = write_with_large_tokenizer(tmp_path / "a")
    write_lora(tmp_path / "lora", first)
    (tmp_path / "listed.yaml").write_text(manifest(shutil.copytree(first, tmp_path / "b")))
    (tmp_path / "temporary").mkdir()
    return tmp_path


def use_every_route(server):
    """Good requests, bad ones and one that is abandoned. Many different words on many threads fill any cache."""
    rng, post = random.Random(0), server.http.post
    words = " ".join("".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(2000))
    with ThreadPoolExecutor(CLIENTS) as pool:
        assert all(pool.map(lambda _: post("/v1/tokenize", json={"prompt": words}).is_success, range(CLIENTS)))
    answers = [
        server.complete(logprobs=2),
        server.complete(stream=True, guided_choice=["yes", "no"]),
        post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}),
        post("/api/v1/generate", json={"prompt": "Hi", "max_length": 2}),
        post("/v1/detokenize", json={"tokens": [1000]}),
        server.complete(prompt=words),
        post("/api/v1/generate", json={"prompt": "Hi", "logit_bias": {"999999": 1}}),
        post("/v1/embeddings", json={"input": "Hi"}),
    ]
    assert [answer.status_code for answer in answers] == [200] * 5 + [400] * 3
    with server.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "max_tokens": 200, "stream": True}):
        pass


def changes(server, folder):
    """Changes the model in another way each time that it is advanced. Each time, a new tokenizer is loaded."""

    def load(name, **settings):
        return server.http.post("/v1/model/load", json={"model": str(folder / name), **settings}).is_success

    failing = [{"prompt": "Hi", "expect": "^never$", "maxTokens": 1}]
    yield load("a")
    for number in itertools.count():
        # The name makes another revision, and other series.
        yield load("b", served_model_name=f"b-{number}", max_num_seqs=8)
        yield load("a", strategy="Replace")
        yield not load("b", checks=failing)
        yield not load("b", checks=failing, strategy="Replace")
        assert server.http.post("/v1/lora/load", json={"name": "x", "path": str(folder / "lora")}).is_success
        server.workers()[0].kill()
        wait_for(lambda killed=number + 1: server.metric("hotseat_engine_deaths_total") == killed)
        yield server.complete(model="x").is_success
        assert server.http.delete("/v1/lora/unload?lora_name=x").is_success
        yield server.complete(model="chat").is_success
        # The listed model would stay loaded beside the next one.
        assert server.http.delete("/v1/model/unload").is_success
        yield load("a")


def at_rest(server, folder):
    """What the server holds once its old engine has gone and its second trim has run."""
    wait_for(lambda: len(server.workers()) == 1)
    time.sleep(4)
    process = psutil.Process(server.process.pid)
    # The clients' connections come and go.
    return {
        "MiB": process.memory_info().rss // MIB,
        "standby MiB": server.standby().memory_info().rss // MIB,
        "descriptors": process.num_fds() - len(process.net_connections("tcp")),
        "standby descriptors": server.standby().num_fds(),
        "processes": len(process.children(recursive=True)),
        "temporary files": len(list((folder / "temporary").rglob("*"))),
        "threads": process.num_threads(),
    }


@pytest.mark.timeout(30 * SWITCHES)
def test_switches_leave_nothing_behind(folder):
    flags = ("--admin-key", "root", "--cpu-threads", 1, "--disable-log-requests", "--allow-inline-model-loading")
    temporary = {"TMPDIR": str(folder / "temporary")}
    with Server(folder, *flags, "--models", folder / "listed.yaml", key="root", env=temporary) as server:
        for number, went_as_meant in zip(range(1, SWITCHES + 1), changes(server, folder), strict=False):
            assert went_as_meant, f"change {number}"
            use_every_route(server)
            if number == 2:
                early = at_rest(server, folder)
        late, log = at_rest(server, folder), server.log
    print(f"After 2 switches: {early}\nAfter {SWITCHES}: {late}")
    assert "Traceback" not in log
    assert late.pop("MiB") <= 1.2 * early.pop("MiB")
    assert late.pop("standby MiB") <= 1.05 * early.pop("standby MiB")
    # The pool of threads fills as requests happen to overlap.
    assert late.pop("threads") <= early.pop("threads") + CLIENTS
    assert late == early
