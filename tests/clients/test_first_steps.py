"""What a new user types first, and gets wrong first."""

import os
import re
import shutil
import socket
import subprocess
import sys

from tests.clients.tools import ROOT
from tests.support.hub import FaultyHub
from tests.support.models import SMOL, real


def hotseat(*arguments, cwd=None, env=()):
    command = [sys.executable, "-m", "hotseat_server", *map(str, arguments)]
    environment = os.environ | dict(env)
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120, check=False)


def complaint(*arguments, **options):
    """The one line that is not news of the start."""
    done = hotseat("serve", *arguments, **options)
    (line,) = (line for line in (done.stdout + done.stderr).splitlines() if " INFO " not in line)
    assert done.returncode == 1
    return line


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        advice = "Stop what listens there, or choose another with --port."
        assert complaint("org/tiny", "--port", port) == f"hotseat: Port {port} is in use. {advice}"


def test_a_mistyped_model(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "models/llama")
    with FaultyHub(tiny) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        for source, words in (
            ("org/tinny", "The model org/tinny was not found on the hub. Check the name"),
            ("./models/lama", f"does not exist. Did you mean {folder}?"),
        ):
            assert words in complaint(source, "--port", 0, cwd=tmp_path, env=env)


def test_too_little_memory(tiny):
    line = complaint(tiny, "--port", 0, "--device", "cpu", "--memory-limit", "300Mi")
    assert re.search(r"Give it a total of \d+ MiB or more, or choose a smaller model", line)


def test_check_reads_a_real_model_from_the_hub_and_keeps_nothing(tmp_path):
    real(SMOL)
    env = {"HF_HUB_CACHE": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
    done = hotseat("check", ROOT / "examples/chat.yaml", "--memory-limit", "2Gi", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "llama, 135M parameters" in done.stdout
    assert "8,192 of the model's 8,192 tokens" in done.stdout
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
