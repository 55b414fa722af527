"""The page and `hotseat batch` with spec.models, on real engines."""

import re
import subprocess

import pytest
import yaml
from playwright.sync_api import expect

from tests.clients.browser import Tab, running_chromium
from tests.support.adapters import write_lora
from tests.support.batch import COMMAND, jsonl, request, results
from tests.support.embedders import write_tiny_embedder, write_tiny_reranker
from tests.support.server import Server, wait_for


@pytest.fixture
def entries(tiny, other_tiny, tmp_path):
    adapters = [{"name": "noisy", "source": str(write_lora(tmp_path / "lora", other_tiny))}]
    return [
        {"name": "first", "source": str(tiny), "maxModelLen": 200, "pinned": True},
        {"name": "broken", "source": str(tmp_path / "<b>missing")},
        {"name": "second", "source": str(other_tiny), "maxModelLen": 100, "aliases": ["2nd"], "adapters": adapters},
        {"name": "search", "source": str(write_tiny_embedder(tmp_path / "embedder"))},
        {"name": "rank", "source": str(write_tiny_reranker(tmp_path / "reranker"))},
    ]


def write_manifest(path, entries, **spec):
    spec |= {"models": entries, "engine": {"cpuThreads": 1}}
    top = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelServer", "metadata": {"name": "team"}, "spec": spec}
    path.write_text(yaml.safe_dump(top))
    return path


def test_the_page_shows_each_state_and_only_a_request_wakes_a_model(entries, tmp_path):
    path = write_manifest(tmp_path / "team.yaml", entries, sharing={"idleTimeout": 1})
    with Server(tmp_path, "-f", path) as server, running_chromium() as browser:
        tab = Tab(browser.new_context(), server.url)
        choice = tab.field("Model")
        states = ["first · loaded", "broken · failed", "second · parked", "noisy · parked", "search · parked"]
        states.append("rank · parked")
        expect(choice.locator("option")).to_have_text(states)
        expect(choice.locator("optgroup[label='Embedding models'] option")).to_have_text(states[-2:-1])
        expect(tab.state).to_have_text("Ready")
        expect(tab.page.locator("#chat-about")).to_contain_text("first, with a context of 200 tokens")

        choice.select_option("broken")
        expect(tab.notice).to_contain_text(re.compile("Could not load broken.*<b>missing", re.DOTALL))
        choice.select_option("noisy")
        expect(tab.notice).to_contain_text("second is parked")
        expect(tab.page.locator("#chat-about")).to_contain_text("noisy, with a context of 100 tokens")
        assert server.metric("hotseat_model_move_seconds_count", move="wake") == 0

        paused = []
        tab.page.route("**/completions", lambda route: paused.append(route), times=1)  # noqa: PLW0108
        tab.set({"Max tokens": 3})
        tab.send("Hi")
        expect(tab.notes).to_have_text("Waking second")
        wait_for(lambda: tab.page.title() and paused)[0].continue_()
        expect(tab.notes).to_contain_text("second + noisy · ")
        assert server.metric("hotseat_model_move_seconds_count", move="wake", model_name="second") == 1

        for name, about in ("rank", "model's score"), ("search", "cosine"):
            choice.select_option(name)
            expect(tab.draft).to_have_count(0)
            tab.button("Compare").click()
            expect(tab.page.locator("#compare-about")).to_contain_text(about)
            expect(tab.page.locator("#compare-ranking li")).to_have_count(3)
        tab.page.reload()
        expect(choice).to_have_value("search")
        assert tab.errors == []
    assert "Traceback" not in server.log


def test_a_batch_loads_each_needed_model_once_and_resumes_those_that_failed(entries, tiny, tmp_path):
    names = ["second", None, "noisy", "team", "broken", "2nd", "first", "typo", "2nd:noisy"]
    source, output = tmp_path / "in", tmp_path / "out"
    ranking = request("rank", "/v1/rerank") | {"body": {"model": "rank", "query": "a", "documents": ["b"]}}
    source.write_text(jsonl(ranking, *(request(str(name), model=name) for name in names), "{"))

    def run():
        path = write_manifest(tmp_path / "team.yaml", entries, rollout={"maxHeldRequests": 0})
        arguments = ["-i", source, "-o", output, "--resume", "-f", path]
        done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)
        return done.returncode, re.findall(r"Serving .* as: (.*)", done.stderr), done.stderr

    code, served, log = run()
    assert [set(each.split(", ")) for each in served] == [{"first"}, {"second", "2nd", "noisy"}, {"rank"}], log
    assert code == 1
    assert "No request was run for broken, which did not load. 10 of 11 requests done" in log

    entries[1]["source"] = str(tiny)
    code, served, log = run()
    assert (code, served) == (3, ["broken"]), log
    found = {each["custom_id"]: each for each in results(output.read_bytes())}
    assert [found.pop(name)["error"]["code"] for name in ("typo", None)] == ["model_not_found", "invalid_json"]
    answered_by = {name: each["response"]["body"]["model"] for name, each in found.items()}
    assert answered_by == {name: name for name in found} | {"None": "first", "team": "first"}
