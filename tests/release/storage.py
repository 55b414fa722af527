"""Has the importable Hotseat store files, for the record. Like surface.py, this runs with a release's own Python."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading

from tests.support.faulty import faulty
from tests.support.hub import FaultyHub
from tests.support.s3 import running_s3
from tests.support.server import Server, manifest, wait_for

HUB_MODEL, S3_MODEL = "org/tiny", "s3://models/embedder"
# These checks keep a load going for long enough to kill the server during it.
SLOW_CHECKS = [{"prompt": f"{number}", "expect": "", "maxTokens": 200} for number in range(32)]
REQUESTS = """\
{"custom_id": "text", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Héllo\\u2028", "max_tokens": 2}}
not JSON
{"custom_id": "text", "url": "/v1/completions", "body": {"prompt": "A repeated id"}}

{"body": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}, "custom_id": "chât", \
"url": "/v1/chat/completions"}
{"custom_id": "refused", "url": "/v1/completions", "body": {"prompt": "Hi", "model": "unknown"}}
{"custom_id": "last", "url": "/v1/completions", "body": {"prompt": "The end", "max_tokens": 2, "temperature": 0.50}}
"""


def store_all(models, scratch, output):
    """`models` has the folders of a tiny generating model and a tiny embedding model."""
    path, cache, state = scratch / "chat.yaml", scratch / "cache", scratch / "state"
    path.write_text(manifest(S3_MODEL))
    with FaultyHub(models / "tiny") as hub, running_s3(scratch / "s3") as s3:
        upload(s3, models / "embedder", S3_MODEL)
        environment = s3.env | hub_environment(hub.url, scratch)
        with Server(scratch, "-f", path, "--cache-dir", cache, "--state-dir", state, env=environment) as server:
            answers = {"embedder": server.settled(), "vector": embed(server)}
            answers["generator"] = server.settled(server.edit(path, manifest(HUB_MODEL)))
            answers["logprobs"] = logprobs(server)
            _store_batches(server, scratch, output / "batch")
            server.edit(path, manifest(HUB_MODEL, rollout={"nonce": "killed", "checks": SLOW_CHECKS}))
            wait_for(lambda: server.status()["phase"] == "Checking")
            server.process.kill()
    shutil.copytree(state, output / "state")
    shutil.copy(path, output / "killed.yaml")
    (output / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    # An archive keeps the cache's symbolic links and empty folders, which a checkout may not.
    with tarfile.open(output / "cache.tar.xz", "w:xz") as archive:
        archive.add(cache, "cache", filter=_without_owner)


def upload(s3, folder, source):
    bucket, prefix = source.removeprefix("s3://").split("/", 1)
    for path in folder.rglob("*"):
        if path.is_file():
            s3.client.put_object(Bucket=bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())


def hub_environment(url, scratch):
    return {"HF_ENDPOINT": url, "HF_HOME": str(scratch / "hub"), "HF_HUB_OFFLINE": "0", "no_proxy": "*"}


def embed(server):
    return server.http.post("/v1/embeddings", json={"input": "Hello"}).json()["data"][0]["embedding"]


def logprobs(server):
    return server.complete(echo=True, max_tokens=0, logprobs=0).json()["choices"][0]["logprobs"]["token_logprobs"][1:]


def upload_name(url):
    """The file in the state folder that keeps the results for a URL. Its name depends on the URL's port."""
    return f"batch-{hashlib.sha256(url.encode()).hexdigest()[:12]}.jsonl"


def _without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def _store_batches(server, scratch, output):
    """Leaves a finished output, the output of a killed batch, and the results of a failed upload."""
    output.mkdir()
    (output / "requests.jsonl").write_text(REQUESTS, encoding="utf-8")

    def start(url, results):
        command = [sys.executable, "-m", "hotseat_server", "batch", "--max-concurrency=1", "--state-dir", scratch]
        arguments = ["-i", output / "requests.jsonl", "-o", results, "--server", url]
        return subprocess.Popen([*command, *arguments], env=os.environ | {"no_proxy": "*"})

    assert start(server.url, output / "finished.jsonl").wait() == 3

    with faulty(lambda call: (403, b"")) as store:
        assert start(server.url, f"{store}/out?signature=1").wait() == 1
    shutil.copy(scratch / upload_name(f"{store}/out"), output / "not-uploaded.jsonl")

    stalled, killed = threading.Event(), threading.Event()

    def relay_until_the_chat(call):
        if "chat" not in call.path:
            return 200, server.http.post(call.path, content=call.body).content
        stalled.set()
        killed.wait()
        return None

    with faulty(relay_until_the_chat) as url, start(url, output / "killed.jsonl") as batch:
        stalled.wait(60)
        batch.kill()
        killed.set()
