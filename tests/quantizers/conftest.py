import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.models import SMOL, change_config, change_weights, real

HERE = Path(__file__).parent
PYTHON = os.environ.get("QUANTIZERS_PYTHON", HERE.parents[1] / ".venv/quantizers/bin/python")
LAYERS = int(os.environ.get("QUANTIZERS_LAYERS", "2"))
"""How many of SmolLM2's 30 layers are kept."""
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    def drop_layers(weights):
        for name in [name for name in weights if ".layers." in name and int(name.split(".")[2]) >= LAYERS]:
            del weights[name]

    folder = shutil.copytree(real(SMOL), tmp_path_factory.mktemp("smol") / "model", copy_function=shutil.copyfile)
    return change_config(change_weights(folder, drop_layers), num_hidden_layers=LAYERS)


@pytest.fixture(scope="session")
def makers(tmp_path_factory):
    """Gives a maker's process, which starts when it is first needed and ends when its input is closed."""
    started = {}
    with contextlib.ExitStack() as stack:

        def process_of(maker):
            if maker not in started:
                process = subprocess.Popen(
                    [PYTHON, HERE / f"by_{maker}.py"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    cwd=tmp_path_factory.mktemp(maker),
                    env=os.environ | OFFLINE | {"OMP_NUM_THREADS": "1"},
                )
                started[maker] = stack.enter_context(process)
            return started[maker]

        yield process_of


@pytest.fixture
def quantize(makers, tmp_path):
    """Gives the folders of the maker's checkpoint, and of the floats that the maker reads back from it."""

    def quantize(maker, source, recipe):
        process = makers(maker)
        print(json.dumps([str(source), recipe, str(tmp_path)]), file=process.stdin, flush=True)
        answer = next((line for line in process.stdout if line.startswith("ANSWER ")), None)
        assert answer, f"{maker} ended"
        if failure := json.loads(answer.removeprefix("ANSWER ")):
            pytest.fail(failure, pytrace=False)
        return tmp_path / "quantized", tmp_path / "plain"

    yield quantize
    shutil.rmtree(tmp_path)
