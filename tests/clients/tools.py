"""Runs the programs of requirements.txt, which have an environment of their own."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BIN = ROOT / ".venv" / "clients" / "bin"
# They need nothing but the server under test, and report to nobody.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "*"}


def run_tool(name, *arguments, cwd, env=()):
    """What it printed, if it succeeded."""
    assert (BIN / name).exists(), f"{name} is not installed. Run `make clients`."
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(cwd / "datasets")} | dict(env)
    command = [BIN / name, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
