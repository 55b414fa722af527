"""lm-evaluation-harness scores a model through the server as it does by itself."""

import json
import re
import shlex
import shutil

import pytest

from tests.clients.tools import HERE, ROOT, run_tool
from tests.support.models import SMOL, real

pytestmark = pytest.mark.xdist_group("real model")

TASKS = "choose,write"
TOLERANCE = 1e-3


def documented_command(url):
    (command,) = re.findall(r"```sh\n(lm_eval .*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    return shlex.split(command.replace("\\\n", "").replace("TASK", TASKS).replace("http://127.0.0.1:8000", url))


def evaluate(folder, *command):
    """The scores, each choice's logprob and whether it is the greedy one, and the generated texts."""
    shutil.copytree(HERE / "tasks", folder)
    options = ("--include_path", folder, "--log_samples", "--output_path", "out")
    run_tool(*command, *options, cwd=folder, env={"OMP_NUM_THREADS": "1"})

    def read(pattern):
        (path,) = folder.glob(f"out/*/{pattern}")
        return path.read_text()

    def answers(task):
        samples = sorted(map(json.loads, read(f"samples_{task}_*").splitlines()), key=lambda sample: sample["doc_id"])
        return [answer for sample in samples for answer in sample["filtered_resps"]]

    logprobs, greedy = zip(*answers("choose"), strict=True)
    return json.loads(read("results_*"))["results"], list(map(float, logprobs)), greedy, answers("write")


def test_local_completions_scores_as_the_hf_back_end_does(server, tmp_path):
    scores, logprobs, greedy, texts = evaluate(tmp_path / "ours", *documented_command(server.url))
    own = ("--model", "hf", "--model_args", f"pretrained={real(SMOL)},dtype=float32", "--device", "cpu")
    expected = evaluate(tmp_path / "theirs", "lm_eval", "run", "--tasks", TASKS, "--batch_size", 12, *own)
    their_scores, their_logprobs, their_greedy, their_texts = expected
    print(scores, texts, "differ by", max(abs(a - b) for a, b in zip(logprobs, their_logprobs, strict=True)))

    assert len(logprobs) == 36
    assert logprobs == pytest.approx(their_logprobs, abs=TOLERANCE)
    assert greedy == their_greedy
    assert len(set(greedy)) == 2
    assert texts == their_texts
    assert len(set(texts)) > 6
    assert scores == their_scores
