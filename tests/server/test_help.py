import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
SLOW = {
    "torch",
    "transformers",
    "triton",
    "numpy",
    "fastapi",
    "starlette",
    "uvicorn",
    "huggingface_hub",
    "boto3",
    "rich",
}


@pytest.mark.parametrize("arguments", [["--help"], ["check", "--offline", EXAMPLES]], ids=["help", "offline check"])
def test_nothing_slow_is_imported(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "hotseat_server", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "hotseat_spec" in imported
    assert imported & SLOW == set()
