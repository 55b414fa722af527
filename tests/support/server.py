"""A real `hotseat serve` process on a free loopback port."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families


def wait_for(get, seconds=90):
    """The first true value that `get` returns."""
    deadline = time.monotonic() + seconds
    while not (value := get()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def manifest(source, model=(), **spec):
    fields = {"model": {"source": str(source), **dict(model)}, **spec}
    top = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelServer", "metadata": {"name": "chat"}, "spec": fields}
    return yaml.safe_dump(top, sort_keys=False)


class Server:
    def __init__(self, folder: Path, *arguments, env=(), key=None, verify=True, prefix=()):
        self._key, self._verify = key, verify
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        command = [*prefix, sys.executable, "-m", "hotseat_server", "serve", "--port", "0", *map(str, arguments)]
        with self._log.open("w") as log:
            environment = os.environ | {"XDG_STATE_HOME": str(folder)} | dict(env)
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def __enter__(self):
        try:
            self.url = self.wait_for_log(r"OpenAI API: (\S+)/v1")[1]
        except BaseException:
            self.process.kill()
            raise
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, verify=self._verify, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self._key or "none", max_retries=0, timeout=120)
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        self.http.close()
        self.openai.close()
        print(self.log)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern):
        def search():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_for(search)

    def status(self):
        return self.http.get("/status").json()

    def wait_until(self, holds):
        return wait_for(lambda: holds(status := self.status()) and status)

    def settled(self, attempt=0):
        """The status once the server has dealt with that attempt, for better or worse."""

        def is_settled(status):
            arrived = status["serving"] and status["serving"]["id"] == status["wanted"]["id"]
            at_rest = status["phase"] in ("Serving", "Failed")
            return at_rest and status["attempt"] >= attempt and (arrived or status["error"])

        return self.wait_until(is_settled)

    def edit(self, path, text):
        """Saves the manifest, and returns the attempt number that the server gives it."""
        before = self.status()["attempt"]
        path.write_text(text)
        return self.wait_until(lambda status: status["attempt"] > before)["attempt"]

    def complete(self, **fields):
        return self.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 4, "temperature": 0} | fields)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"there is no metric {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def standby(self):
        def is_standby(child):
            with suppress(psutil.NoSuchProcess):
                return "hotseat_engine.process.standby" in child.cmdline()

        # A grammar's compiler is a child too.
        (standby,) = filter(is_standby, psutil.Process(self.process.pid).children())
        return standby

    def workers(self):
        return self.standby().children()


@dataclass
class Answer:
    fingerprints: set
    finish_reason: str | None


class Traffic:
    """Clients that stream chats, one after another, and never retry."""

    def __init__(self, server, clients=8, max_tokens=12):
        self.answers, self.errors = [], []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=(server, max_tokens, n)) for n in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for_answers(self, fingerprint, count=8):
        start = len(self.answers)
        wait_for(lambda: self.errors or sum(fingerprint in a.fingerprints for a in self.answers[start:]) >= count)

    def assert_flawless(self):
        assert self.errors == []
        assert self.answers
        assert all(answer.finish_reason in ("stop", "length") for answer in self.answers)
        assert all(len(answer.fingerprints) == 1 for answer in self.answers)

    def _run(self, server, max_tokens, number):
        messages = [{"role": "user", "content": f"Count from {number} to 100."}]
        while not self._stop.is_set():
            try:
                create = server.openai.chat.completions.create
                chunks = list(create(model="chat", messages=messages, max_tokens=max_tokens + number, stream=True))
                self.answers.append(Answer({c.system_fingerprint for c in chunks}, chunks[-1].choices[0].finish_reason))
            except Exception as error:
                self.errors.append(error)
                return
