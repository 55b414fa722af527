"""What becomes of requests when their engine dies.

The real routes, pipeline, gate and supervisor run on a simulated clock. The engine is a fake, so that it dies at a
chosen step. tests/clients/test_poison.py kills real ones.
"""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hotseat_engine.api.request import Delta, Sample
from hotseat_engine.process.client import EngineGone
from hotseat_server.apis.app import make_app
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.generation.admission import AdmissionQueue
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.inline import InlineLoading
from hotseat_server.hosting.manager import ModelManager
from hotseat_server.http.record import LogRequests
from hotseat_server.metrics.server import Metrics
from hotseat_spec.settings import ServerSettings
from tests.support.embedders import write_tiny_embedder
from tests.support.fake_engine import HANG, FakeEngine, FakeLoader, FakeServer, SimulatedLoop, assignment_for
from tests.support.models import prepared

A, B, EMBEDDER = "org/a", "org/b", "org/embedder"
COMPLETE, CHAT, KOBOLD = "/v1/completions", "/v1/chat/completions", "/api/v1/generate"
KOBOLD_STREAM = "/api/extra/generate/stream"
PREFILL_SECONDS, TOKEN_SECONDS, FREEZE_SECONDS = 1, 0.1, 120
HI = {"messages": [{"role": "user", "content": "Hi"}]}


class MortalEngine(FakeEngine):
    """Writes its model's last letter over and over. The prompt `poison` kills it, and `freeze` does so slowly."""

    def __init__(self, loader, asked):
        super().__init__(loader, asked)
        self.prepared, self._is_frozen = loader.models[self.source], False

    def perform(self, step):
        return self._loader.perform(step, self.asked.revision)

    async def generate(self, prompts, client=""):
        letter, (first, params) = self.source[-1], prompts[0]
        self._loader.runs.append(bytes(first[-6:]))
        if bytes(first[-6:]) == b"freeze":
            self._is_frozen = True
            asyncio.get_running_loop().call_later(FREEZE_SECONDS, self.die)
        await self._step(PREFILL_SECONDS)
        if bytes(first[-6:]) == b"poison":
            self.die()
        lengths = [1 if bytes(tokens[-5:]) == b"short" else params.max_tokens or 1 for tokens, _ in prompts]
        for count in range(1, max(lengths) + 1):
            await self._step(TOKEN_SECONDS)
            vector = bytes(4 * self.prepared.config.hidden_size) if self.prepared.config.pooling else None
            for index in [index for index, length in enumerate(lengths) if count <= length]:
                reason = "length" if count == lengths[index] else None
                sample = Sample(ord(letter), -1.0, [(ord(letter), -1.0), (ord("z"), -9.0)])
                yield index, Delta(index, sample, letter, reason, 0, embedding=vector)

    async def _step(self, seconds):
        await asyncio.wait([self._ended], timeout=seconds)
        if self._is_frozen:
            await asyncio.wait([self._ended])
        if self.gone is not None:
            raise EngineGone(self.gone, self._has_died)
        self.stats.generated_tokens += 1


class MortalLoader(FakeLoader):
    def __init__(self, models):
        super().__init__()
        self.models, self.runs = models, []

    async def prepare(self, revision, fetch, on_progress):
        fake = await super().prepare(revision, fetch, on_progress)
        fake.tokenizer = self.models[revision.model.source].tokenizer
        return fake

    async def load(self, asked, on_progress):
        await self.perform("load", asked.revision)
        self.engines.append(engine := MortalEngine(self, asked))
        return engine


class Rig(FakeServer):
    def __init__(self, loop, models):
        super().__init__(loop, MortalLoader(models))
        self.advance, self.metrics = loop.advance, Metrics(self.host)
        self.pipeline = Pipeline(self.host, self.metrics, ServerSettings)
        routers = [router for dialect in DIALECTS for router in dialect.make_routers(self.pipeline, False)]
        transport = httpx.ASGITransport(LogRequests(make_app(routers), ServerSettings))
        self._client = httpx.AsyncClient(transport=transport, base_url="http://test")

    def serve(self, source, **spec):
        assert self._loop.run(self.supervisor.settle(assignment_for(source, **spec))) is None
        self.loader.runs.clear()

    def send(self, path=COMPLETE, **fields):
        """A task that has come as far as it can without time passing."""
        task = self._loop.create_task(self._client.post(path, json={"prompt": "Hi", "max_tokens": 20} | fields))
        self.advance(0.001)
        return task

    def wait(self, task):
        return self._loop.run(task)

    def kill_after(self, seconds):
        self.advance(seconds)
        self.engine.die()
        self.advance(0.001)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.metrics.render().decode())
        samples = [each for family in families for each in family.samples if each.name == name]
        assert samples
        return sum(each.value for each in samples if labels.items() <= each.labels.items())


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    generator = prepared(tiny, chat_template="{{ messages[-1].content }}")
    return {A: generator, B: generator, EMBEDDER: prepared(write_tiny_embedder(tmp_path_factory.mktemp("embedder")))}


@pytest.fixture
def idle(models):
    with SimulatedLoop() as loop:
        rig = Rig(loop, models)
        yield rig
        assert len(rig.pipeline.queue) == rig.host.default.gate.num_held == 0


@pytest.fixture
def rig(idle):
    idle.serve(A)
    return idle


def events(response):
    payloads = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(payload) for payload in payloads if payload != "[DONE]"]


def content(response):
    """The answer, without what differs between any two requests."""
    assert response.status_code == 200, response.text
    bodies = events(response) or [response.json()]
    return [{name: value for name, value in body.items() if name not in ("id", "created")} for body in bodies]


def error(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize(
    ("path", "fields", "seconds"),
    [
        (COMPLETE, {"n": 2, "logprobs": 1}, 2),
        (COMPLETE, {"stream": True, "echo": True, "stream_options": {"include_usage": True}}, 0.5),
        (COMPLETE, {"stream": True, "best_of": 3}, 2),
        (COMPLETE, {"stream": True, "use_beam_search": True, "best_of": 2, "max_tokens": 4}, 2),
        (CHAT, HI, 2),
        (CHAT, HI | {"stream": True}, 0.5),
        (KOBOLD, {"max_length": 20, "n": 2, "logprobs": True}, 2),
        (KOBOLD_STREAM, {"max_length": 20}, 0.5),
        ("/v1/embeddings", {"input": [[5], [6, 7]]}, 0.5),
    ],
)
def test_a_client_that_has_had_nothing_gets_the_answer_that_it_would_have_got(idle, path, fields, seconds):
    idle.serve(EMBEDDER if "input" in fields else A)
    undisturbed, request = content(idle.wait(idle.send(path, **fields))), idle.send(path, **fields)
    idle.advance(seconds)
    assert not request.done()
    idle.kill_after(0)
    assert content(idle.wait(request)) == undisturbed


@pytest.mark.parametrize("path", [COMPLETE, KOBOLD_STREAM])
def test_a_stream_that_has_begun_ends_with_an_error(rig, path):
    request = rig.send(path, stream=True, max_length=20)
    rig.kill_after(2)
    *tokens, last = events(rig.wait(request))
    assert (len(tokens), last["error"]["message"]) == (10, "The engine's process was killed.")
    assert len(rig.loader.runs) == 1


def test_a_second_run_counts_once_and_the_log_names_it(rig, caplog):
    caplog.set_level(logging.INFO)
    request = rig.send()
    rig.kill_after(2)
    assert rig.wait(request).json()["usage"]["completion_tokens"] == 20
    counts = ("vllm:time_to_first_token_seconds", "vllm:e2e_request_latency_seconds", "hotseat_request_held_seconds")
    assert [rig.metric(f"{name}_count") for name in (*counts, "hotseat_request_validation_seconds")] == [1] * 4
    assert (rig.metric("vllm:request_success_total"), rig.metric("vllm:request_generation_tokens_sum")) == (1, 20)
    (line,) = [message for message in caplog.messages if message.startswith("Request ")]
    assert {"rerun=true", "completion_tokens=20", "finish_reason=length", "held_seconds=2.0"} <= set(line.split())


def test_a_choice_that_had_finished_before_the_death_counts_once(rig):
    request = rig.send(prompt=["short", "Hi"])
    rig.advance(2)
    assert rig.metric("vllm:request_success_total") == 1
    rig.kill_after(0)
    assert (rig.wait(request).json()["usage"]["completion_tokens"], rig.metric("vllm:request_success_total")) == (21, 2)


def test_after_a_switch_the_new_revision_gives_the_whole_answer(rig):
    request, old = rig.send(max_tokens=100), rig.engine
    rig.serve(B)
    old.die()
    answer = rig.wait(request).json()
    assert (answer["choices"][0]["text"], answer["model"]) == ("b" * 100, B)
    assert answer["system_fingerprint"] == rig.status().serving.id


def test_a_model_that_was_loaded_inline_is_loaded_again(idle):
    manager, loop = ModelManager(idle.host, None), idle._loop
    catalog = {source: assignment_for(source, rollout={"maxHeldRequests": 1}) for source in (A, B)}
    idle.host.policy = InlineLoading(idle.host, manager, catalog)
    idle.tasks = [loop.create_task(manager.start())]
    idle.wait(idle.send(model=B))
    requests = [idle.send(model=B), idle.send(model=B), idle.send()]
    idle.kill_after(2)
    assert [idle.wait(request).json()["choices"][0]["text"] for request in requests] == ["b" * 20] * 3


def test_a_request_that_was_admitted_is_not_refused_by_a_full_gate_or_queue(idle):
    idle.serve(A, rollout={"maxHeldRequests": 1})
    requests = [idle.send() for _ in range(3)]
    idle.kill_after(2)
    assert error(idle.wait(idle.send())) == (503, "model_unavailable")
    idle.pipeline.queue = AdmissionQueue(lambda model: 1)
    with idle.pipeline.queue.enter(idle.host.latest(), 1, 0, ""):
        assert [idle.wait(request).status_code for request in requests] == [200] * 3


def test_the_wait_for_the_next_engine_ends_at_the_hold_timeout(idle):
    idle.serve(A, rollout={"holdTimeout": 30})
    idle.loader.faults["load", A], request = HANG, idle.send()
    idle.kill_after(2)
    idle.advance(29)
    assert not request.done()
    idle.advance(2)
    assert error(request.result()) == (503, "model_unavailable")
    assert "The engine died, and no other was ready within 30 s." in request.result().text
    assert idle.metric("vllm:request_success_total", finished_reason="abort") == 1


@pytest.mark.parametrize(("seconds", "runs"), [(1, 4), (3, 5)], ids=["held", "one runs and one waits for its turn"])
def test_clients_that_hang_up_meanwhile_keep_no_other_waiting(rig, seconds, runs):
    *leaving, staying = [rig.send() for _ in range(3)]
    rig.kill_after(2)
    rig.advance(seconds)
    for request in leaving:
        request.cancel()
    rig.advance(4.5)
    assert (staying.result().status_code, len(rig.loader.runs)) == (200, runs)
    assert rig.metric("vllm:request_success_total", finished_reason="abort") == 2
    rig.serve(B)
    rig.advance(1)
    assert [engine.source for engine in rig.loader.engines] == [B]


def test_a_request_that_was_cut_off_on_purpose_is_not_run_again(rig):
    request = rig.send(max_tokens=100)
    rig.serve(B, rollout={"drainTimeout": 1})
    assert (error(rig.wait(request)), rig.loader.runs) == ((503, "engine_gone"), [])


def test_a_death_during_shutdown_is_an_ordinary_error(rig):
    request = rig.send()
    rig.host.stop()
    rig.kill_after(2)
    assert error(request.result()) == (503, "engine_gone")


@pytest.mark.parametrize("prompt", ["poison", "freeze"])
def test_a_request_that_kills_two_engines_is_blamed_and_takes_no_other_with_it(rig, prompt):
    """The innocent requests are too many to all have a turn, and the older ones had got tokens."""
    older = [rig.send(max_tokens=100) for _ in range(5)]
    rig.advance(2)
    killer, younger = rig.send(prompt=prompt), [rig.send(max_tokens=100) for _ in range(5)]
    answer = rig.wait(killer)
    assert (error(answer), answer.headers["x-should-retry"]) == ((500, "engine_died_twice"), "false")
    assert "died twice" in answer.json()["error"]["message"]
    assert [rig.wait(request).status_code for request in older + younger] == [200] * 10
    assert (rig.loader.runs.count(prompt.encode()), rig.metric("hotseat_engine_deaths_total")) == (2, 2)


def test_second_runs_start_together_after_a_while_and_may_be_retried_if_they_die_together(rig):
    requests = [rig.send(max_tokens=200) for _ in range(3)]
    rig.kill_after(2)
    rig.advance(11)
    assert (len(rig.loader.runs), rig.metric("vllm:num_requests_waiting")) == (4, 2)
    rig.kill_after(3)
    for answer in map(rig.wait, requests):
        assert (error(answer), "x-should-retry" in answer.headers) == ((503, "engine_died_twice"), False)


def test_second_runs_that_come_to_an_engine_late_start_together_too(rig, monkeypatch):
    early = rig.send()
    rig.advance(0.1)
    late, calls, bind_again = [rig.send(max_tokens=200) for _ in range(3)], [], rig.pipeline.rerunner._bind_again

    @asynccontextmanager
    async def all_but_the_first_are_slow(*arguments):
        calls.append(arguments)
        await asyncio.sleep(32 if len(calls) > 1 else 0)
        async with bind_again(*arguments):
            yield

    monkeypatch.setattr(rig.pipeline.rerunner, "_bind_again", all_but_the_first_are_slow)
    rig.kill_after(0.5)
    rig.advance(30)
    assert (early.result().status_code, len(rig.loader.runs)) == (200, 5)
    rig.advance(15)
    assert len(rig.loader.runs) == 8
    assert [rig.wait(request).status_code for request in late] == [200] * 3


class TestKoboldJobs:
    @pytest.fixture
    def job(self, rig):
        return rig.send(KOBOLD, genkey="k", max_length=20)

    def call(self, rig, route):
        return rig.wait(rig.send(f"/api/extra/{route}", genkey="k")).json()

    def test_a_poll_shows_only_the_second_run(self, rig, job):
        assert self.call(rig, "generate/check") == {"results": [{"text": ""}]}
        rig.kill_after(2)
        assert self.call(rig, "generate/check") == {"results": [{"text": ""}]}
        rig.advance(3.35)
        assert self.call(rig, "generate/check") == {"results": [{"text": "aaa"}]}
        assert rig.wait(job).json()["results"][0]["text"] == "a" * 20

    def test_text_that_a_poll_has_shown_counts_as_sent(self, rig, job):
        rig.advance(1.35)
        assert self.call(rig, "generate/check") == {"results": [{"text": "aaa"}]}
        rig.kill_after(0)
        assert (rig.wait(job).status_code, len(rig.loader.runs)) == (503, 1)

    @pytest.mark.parametrize(("seconds", "text"), [(1, ""), (3.35, "aaa")], ids=["held", "running again"])
    def test_an_abort_ends_it(self, rig, job, seconds, text):
        rig.kill_after(2)
        rig.advance(seconds)
        assert self.call(rig, "abort")["success"] == "true"
        assert rig.wait(job).json()["results"][0]["text"] == text
