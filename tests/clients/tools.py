"""Runs the programs of requirements.txt and package.json, which have an environment of their own."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BIN = ROOT / ".venv" / "clients" / "bin"
NODE_MODULES = BIN.parent / "node" / "node_modules"
# They need nothing but the server under test, and report to nobody.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "LITELLM_OFFLINE_MODE": "true",
    "NO_PROXY": "*",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def run_tool(name, *arguments, cwd, env=()):
    """What it printed, if it succeeded."""
    assert (BIN / name).exists(), f"{name} is not installed. Run `make clients`."
    environment = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(cwd / "datasets")} | dict(env)
    return _run([BIN / name, *arguments], cwd, environment)


def run_agent(*command, home, env=()):
    """Runs `python`, `node` or `codex` in `home`, with none of the user's settings, keys or proxies."""
    assert NODE_MODULES.exists(), "The clients are not installed. Run `make clients`."
    path = os.pathsep.join([str(BIN), str(NODE_MODULES / ".bin"), os.environ["PATH"]])
    return _run(command, home, OFFLINE | {"HOME": str(home), "PATH": path, "NODE_PATH": str(NODE_MODULES)} | dict(env))


def _run(command, cwd, environment):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
