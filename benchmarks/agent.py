"""Counts the small tasks in which the OpenAI Agents SDK, on SmolLM2-1.7B, calls a tool and answers from its result.

    python -m benchmarks.agent [--rounds N] [flags of hotseat serve]

The SDK comes from .venv/clients, which `make clients` installs. It has its default settings, so answers are sampled
at temperature 1. The exit code is 1 if fewer than 8 in 10 succeed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks import servers

_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_PYTHON = Path(__file__).parents[1] / ".venv/clients/bin/python"
_ROUND_SECONDS = 900
_MIN_SHARE = 0.8


def run_tasks(url: str) -> list[dict]:
    environment = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    command = [_PYTHON, Path(__file__).with_name("agent_tasks.py"), servers.NAME]
    return json.loads(subprocess.check_output(command, env=environment, timeout=_ROUND_SECONDS))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1, help="how often to run the ten tasks")
    options, flags = parser.parse_known_args()
    if not _PYTHON.exists():
        sys.exit(f"{_PYTHON} is missing. Run `make clients`.")
    outcomes = []
    with servers.hotseat(_MODEL, "--max-model-len", "2048", *flags) as server:
        for _ in range(options.rounds):
            tasks = run_tasks(server.url)
            for task in tasks:
                verdict = "ok    " if task["succeeded"] else "FAILED"
                print(verdict, task["question"], task["calls"], repr(task["answer"][:160]))
            outcomes += [task["succeeded"] for task in tasks]
            print(f"{sum(outcomes)} of {len(outcomes)} so far", flush=True)
    return int(sum(outcomes) < _MIN_SHARE * len(outcomes))


if __name__ == "__main__":
    sys.exit(main())
