"""Starts the servers that are measured, on free loopback ports."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from hotseat_spec import API_VERSION, KIND

NAME = "measured"
# A start is timed too, so the polls are frequent and must be cheap.
_POLL_SECONDS = 0.005


@dataclass(frozen=True)
class Running:
    url: str
    pid: int

    def count(self, metric: str) -> float:
        lines = httpx.get(f"{self.url}/metrics", trust_env=False).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(metric))

    def processes(self) -> list[psutil.Process]:
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]


def hotseat(model: Path | str, *flags: str, python: str | Path = sys.executable) -> AbstractContextManager[Running]:
    return _run([python, "-m", "hotseat_server", "serve", model, "--served-model-name", NAME, *flags], "/ready")


@contextmanager
def hotseat_with(spec: dict[str, object]) -> Iterator[Running]:
    """A server for a ModelServer's spec, such as one with a list of models."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": NAME}, "spec": spec}, file)
        file.flush()
        with _run([sys.executable, "-m", "hotseat_server", "serve", "-f", file.name], "/ready") as running:
            yield running


def llama(program: Path, model: Path, threads: int, *flags: str) -> AbstractContextManager[Running]:
    """llama.cpp's server, with the fastest of the settings that were tried."""
    settings = ["-t", str(threads), "-np", "16", "-c", "32768", "-fa", "on", *flags]
    return _run([program, "-m", model, *settings], "/health")


@contextmanager
def _run(command: list[str | Path], probe: str) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while not _answers(port, probe):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} ended:\n{log.read()[-2000:]}")
                time.sleep(_POLL_SECONDS)
            yield Running(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.terminate()
            process.wait()


def _answers(port: int, probe: str) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", probe)
        return connection.getresponse().status == 200
    return False
