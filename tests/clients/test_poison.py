"""Requests that really kill their engine, on a server and in a batch."""

import subprocess
from pathlib import Path

import openai
import pytest

from tests.support.adapters import write_lora
from tests.support.batch import jsonl, request, results, started
from tests.support.embedders import write_tiny_embedder
from tests.support.server import Server

pytestmark = pytest.mark.xdist_group("poison")


class Poison:
    def __init__(self, folder):
        self.once, self._deaths = folder / "once", folder / "deaths"
        hook = Path(__file__).with_name("poison")
        self.env = {"PYTHONPATH": str(hook), "POISON_ONCE": str(self.once), "POISON_DEATHS": str(self._deaths)}

    def take_deaths(self):
        """How many engines have died since the last call."""
        count = len(self._deaths.read_text())
        self._deaths.write_text("")
        return count


@pytest.fixture(scope="module")
def poison(tmp_path_factory):
    return Poison(tmp_path_factory.mktemp("poison"))


@pytest.fixture
def mortal(tiny, poison, tmp_path):
    """Each test has a server of its own, since restarts slow down after many deaths in a row."""
    adapter = f"tuned={write_lora(tmp_path / 'tuned', tiny)}"
    with Server(tmp_path, tiny, "--cpu-threads", 1, "--lora-modules", adapter, env=poison.env) as server:
        server.settled()
        yield server
        assert "Traceback" not in server.log


def test_a_second_run_gives_the_same_answer_and_only_a_killer_is_refused(mortal, poison):
    for fields in (
        {"model": "tuned", "n": 2, "temperature": 1, "seed": 1},
        {"guided_regex": "[ab]{3}"},
        {"use_beam_search": True, "best_of": 2},
    ):
        undisturbed = mortal.complete(**fields).json()["choices"]
        poison.once.touch()
        assert (mortal.complete(**fields).json()["choices"], poison.take_deaths()) == (undisturbed, 1)

    with pytest.raises(openai.InternalServerError, match="died twice") as raised:
        mortal.openai.with_options(max_retries=2).completions.create(model="tuned", prompt="poison", stream=True)
    assert (raised.value.code, poison.take_deaths()) == ("engine_died_twice", 2)
    assert mortal.complete().status_code == 200
    assert mortal.log.count("rerun=true") == 4


def run_batch(poison, folder, lines, *arguments):
    """Runs the lines, of which those named `poison...` must fail, and then resumes."""
    source, output = folder / "in", folder / "out"
    source.write_text(jsonl(*lines))
    killers = {line["custom_id"] for line in lines if line["custom_id"].startswith("poison")}
    for deaths in (4 * len(killers), 0):
        flags = ("-i", source, "-o", output, "--resume", *arguments)
        with started(*flags, env=poison.env, stderr=subprocess.PIPE, text=True) as batch:
            said = batch.communicate(timeout=600)[1]
        assert batch.returncode == 3, said
        assert f"{len(lines) - len(killers)} succeeded, {len(killers)} failed" in said
        written = results(output.read_bytes())
        failed = {each["custom_id"]: each["error"]["code"] for each in written if each["error"]}
        assert (len(written), failed) == (len(lines), dict.fromkeys(killers, "engine_died_twice"))
        # Two killers may share a death.
        assert deaths * 3 // 4 <= poison.take_deaths() <= deaths


def names(*killers):
    return [f"poison{number}" if number in killers else str(number) for number in range(40)]


def test_a_remote_batch_gives_its_killers_error_lines_and_all_others_results(mortal, poison, tmp_path):
    lines = [request(name, max_tokens=16, ignore_eos=True) for name in names(5, 14)]
    run_batch(poison, tmp_path, lines, "--server", mortal.url, "--max-concurrency", 8)


def test_a_batch_with_its_own_engine_does_the_same(poison, tmp_path):
    lines = [request(name, url="/v1/embeddings", input=name) for name in names(20)]
    run_batch(poison, tmp_path, lines, write_tiny_embedder(tmp_path / "embedder"), "--cpu-threads", 1)
