"""A revision must do what it offers: broken templates, trial requests, checks with messages, and lost capabilities."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import yaml

from hotseat_spec.assignment import Assignment, Revision
from hotseat_spec.manifest import parse_spec
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.embedders import write_tiny_embedder
from tests.support.models import TEMPLATE, change_weights, write_sayer, write_tiny
from tests.support.server import Server, Traffic

pytestmark = pytest.mark.long

HI = [{"role": "user", "content": "Hi"}]
BROKEN = "{% for m in messages %}{{ m.contnet.strip() }}{% endfor %}"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Paris", "days": 2}}</tool_call>'


def revision(source, model=(), **spec):
    return Revision.of(parse_spec({"model": {"source": str(source), **dict(model)}, **spec}))


@dataclass
class Pod:
    server: Server
    path: Path
    attempt: int = 0

    def assign(self, wanted, **fields):
        """The status once the server has dealt with it."""
        self.attempt += 1
        staged = self.path.with_suffix(".new")
        staged.write_text(Assignment(name="chat", wanted=wanted, attempt=self.attempt, **fields).to_json())
        staged.replace(self.path)
        return self.server.settled(self.attempt)

    def chat(self, **fields):
        return self.server.http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 1} | fields)

    def last_event(self):
        return [None, *self.server.status()["events"]][-1]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("revisions")
    (folder / "assignment").touch()
    with Server(folder, "--assignment", folder / "assignment") as server:
        yield Pod(server, folder / "assignment")
        assert "Traceback" not in server.log


@pytest.fixture
def pod(started, tiny):
    """Serves the tiny chat model."""
    assert started.assign(revision(tiny))["capabilities"] == ["chat", "completions"]
    return started


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("models")
    (shutil.copytree(tiny, folder / "plain") / "chat_template.jinja").unlink()
    (shutil.copytree(tiny, folder / "broken") / "chat_template.jinja").write_text(BROKEN)
    # Only the template writes this token, so the engine's warm-up and plain completions work.
    nan = shutil.copytree(tiny, folder / "nan")
    change_weights(nan, lambda weights: weights["model.embed_tokens.weight"][ord("[")].fill_(torch.nan))
    write_tiny(folder / "few", vocab_size=64, eos_token_id=0, bos_token_id=0)
    write_tiny_embedder(folder / "embedder")
    write_sayer(folder / "caller", ["<think>Hm</think>", "Looking. ", CALL])
    return folder


def test_a_revision_with_no_working_chat_is_refused_before_the_old_one_is_unloaded(pod, tiny, models):
    guard = [{"messages": HI, "expect": "."}]
    cases = [
        (revision(tiny, {"chatTemplate": BROKEN}), [], "BadTokenizer", "from model.chatTemplate .* 'contnet'"),
        (revision(models / "broken"), [], "BadTokenizer", f"from {models}/broken .* or to none"),
        (revision(tiny, {"chatTemplate": "{{ 'a' * 10**10 }}"}), [], "BadTokenizer", "takes more than 128 MiB"),
        (revision(models / "plain"), guard, "CheckFailed", "has no chat. It has no chat template"),
    ]
    engines = pod.server.workers()
    with Traffic(pod.server, clients=1, max_tokens=1) as traffic:
        for wanted, checks, reason, cause in cases:
            error = pod.assign(wanted, rollout={"strategy": "Replace", "checks": checks})["error"]
            assert error["reason"] == reason and re.search(cause, error["message"]), error
    traffic.assert_flawless()
    assert pod.server.workers() == engines


def test_what_would_fail_every_request_fails_the_revision_with_no_checks(pod, tiny, models, tmp_path):
    bad = write_lora(tmp_path / "bad", tiny, size=1e30)
    for wanted, cause in (
        (revision(models / "nan"), "The model failed a trial request to /v1/chat/completions. .* not a number"),
        (revision(models / "few", {"chatTemplate": "none"}), "trial request to /v1/completions. Token id 72"),
        (revision(tiny, adapters=[{"name": "bad", "source": str(bad)}]), "The adapter bad failed a trial request"),
    ):
        assert re.search(cause, pod.assign(wanted)["error"]["message"])
        assert pod.chat().json()["system_fingerprint"] == revision(tiny).id


def test_trials_fit_a_tiny_context_and_are_not_logged_or_counted(pod, tiny, tmp_path):
    def seen():
        return pod.server.log.count("Request id="), pod.server.metric("vllm:e2e_request_latency_seconds_count")

    before, soft = seen(), {"name": "soft", "source": str(write_soft_prompt(tmp_path / "soft", tokens=1))}
    wanted = revision(tiny, {"chatTemplate": "{{ messages[-1].content }}", "maxModelLen": 3}, adapters=[soft])
    settings = {"samplingDefaults": {"maxNewTokens": 999}, "maxWaitingRequests": 0}
    assert pod.assign(wanted, server=settings)["error"] is None
    assert seen() == before


def test_a_check_with_messages_goes_through_the_chat_route_and_its_parsers(pod, models):
    def error(**fields):
        check = {"messages": HI, "tools": [WEATHER]} | fields
        failure = pod.assign(revision(models / "caller"), rollout={"checks": [check]})["error"]
        return failure and failure["message"]

    assert "and not with a call of weather with" in error(expectCall={"name": "weather", "arguments": {"city": "Rome"}})
    assert pod.server.status()["serving"]["id"] != revision(models / "caller").id
    assert error(expect=r"^Looking\.$", expectCall={"name": "weather", "arguments": {"city": "Paris"}}) is None
    for fields, words in (
        ({"expect": "Hm"}, "answered 'Hi' with 'Looking.' and a call of weather"),
        ({"expectCall": {"name": "weather"}, "maxTokens": 2}, "cut off at maxTokens, 2"),
        ({"expect": ".", "maxTokens": 9999}, "cannot be run on this model. This model's maximum context length is"),
    ):
        # The model serves by now, so its status is at rest before the new check has failed.
        error(**fields)
        assert words in pod.server.wait_until(lambda status: status["error"])["error"]["message"]


def test_a_check_with_messages_uses_its_adapter(pod, tiny, tmp_path):
    adapters = [{"name": "sql", "source": str(write_lora(tmp_path / "sql", tiny))}]
    pod.assign(revision(tiny, adapters=adapters))
    said = pod.chat(model="sql", max_tokens=8, temperature=0).json()["choices"][0]["message"]["content"]
    check = {"messages": HI, "expect": f"^{re.escape(said)}$", "maxTokens": 8}
    for alias, more, passes in (("a", {}, False), ("b", {"adapter": "sql"}, True)):
        status = pod.assign(revision(tiny, {"aliases": [alias]}, adapters=adapters), rollout={"checks": [check | more]})
        assert (status["error"] is None) == passes


def test_a_switch_that_loses_something_works_and_names_the_check_that_would_refuse_it(pod, tiny, models):
    for source, offered, lost in (
        (models / "plain", ["completions"], "no chat"),
        (models / "embedder", ["embeddings"], "no completions"),
        (tiny, ["chat", "completions"], "no embeddings"),
    ):
        assert pod.assign(revision(source))["capabilities"] == offered
        event = pod.last_event()
        assert (event["reason"], f"offers {lost}," in event["message"]) == ("CapabilityLost", True)
        assert event["message"] in pod.server.log
        guard = yaml.safe_load(event["message"].partition("rollout.checks: ")[2])
        status = pod.assign(revision(source, rollout={"nonce": "again"}), rollout={"checks": [guard]})
        assert status["error"]["reason"] == "CheckFailed"


def test_the_last_good_revision_and_a_model_for_completions_serve_with_a_broken_template(pod, tiny, models):
    last_good = revision(tiny, {"chatTemplate": "User: {{ messages[-1].contnet }}"})
    for wanted, fields in ((last_good, {"fallback": last_good}), (revision(models / "broken"), {})):
        status = pod.assign(wanted, **fields)
        assert (status["error"], status["capabilities"]) == (None, ["completions"])
        assert (pod.last_event()["reason"], pod.server.complete().status_code) == ("BadChatTemplate", 200)
        assert pod.chat().status_code == 500


def test_a_templates_own_fault_is_not_blamed_on_the_client(pod, tiny):
    template = (
        "{{ raise_exception('Not that') if messages[0].content == 'that' }}"
        "{{ messages[2].contnet.strip() if messages | length > 2 }}{{ mood.upper() if mood is defined }}"
    )
    assert pod.assign(revision(tiny, {"chatTemplate": template + TEMPLATE}))["error"] is None
    three_turns = [*HI, {"role": "assistant", "content": "a"}, *HI]
    for fields, status, words in (
        ({"messages": three_turns}, 500, "line 1: 'dict object' has no attribute 'contnet'"),
        ({"messages": [{"role": "user", "content": "that"}]}, 400, "refused the messages: Not that"),
        ({"chat_template_kwargs": {"mood": 1}}, 400, "has no attribute 'upper'"),
    ):
        answer = pod.chat(**fields)
        assert (answer.status_code, words in answer.json()["error"]["message"]) == (status, True), answer.text
