"""The routes and the metrics of a list of models, on fake engines and a simulated clock."""

import gc
import weakref

import httpx
import pytest

from hotseat_engine.api.errors import ModelError
from hotseat_server.apis.app import make_api
from hotseat_server.generation.admission import AdmissionQueue
from hotseat_server.http.access import Keys
from hotseat_server.metrics import server as server_metrics
from hotseat_server.page.facts import model_facts
from tests.hosting.test_metrics import scrape, values
from tests.server.test_rerun import CHAT, KOBOLD, A, B, Rig
from tests.support.fake_engine import SimulatedLoop, list_for
from tests.support.models import prepared

KOBOLD_INFO = ("/api/v1/model", "/api/v1/config/max_context_length", "/api/v1/config/soft_prompts_list", "/props")
TEMPLATE_B = "bb{{ messages[-1].content }}"
PARKING, UNLOADING = {"idleTimeout": 60}, {"idleTimeout": 60, "hostMemory": 1}


class ListRig(Rig):
    """It has all the middleware, so that responses are counted."""

    def __init__(self, loop, models):
        super().__init__(loop, models)
        app = make_api(self.pipeline, [], Keys([], [], None), [], max_requests=1000)
        self._client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")

    def serve_list(self, *entries, seconds=30, **spec):
        self.host.assign(list_for(*entries, **spec))
        self.advance(seconds)

    def get(self, path):
        return self.wait(self._client.get(path)).json()

    def post(self, *path, **fields):
        return self.wait(self.send(*path, **fields))

    def states(self):
        return {each["id"]: each["state"] for each in self.get("/v1/models")["data"]}


@pytest.fixture(scope="module")
def models(tiny):
    return {A: prepared(tiny, chat_template="a{{ messages[-1].content }}"), B: prepared(tiny, chat_template=TEMPLATE_B)}


@pytest.fixture
def rig(models):
    with SimulatedLoop() as loop:
        yield ListRig(loop, models)


def test_questions_about_parked_models_are_answered_by_the_right_one_and_wake_none(rig):
    rig.serve_list("a", {"name": "b", "aliases": ["bee"]}, sharing=PARKING, seconds=100)
    assert rig.states() == {"a": "Parked", "b": "Parked", "bee": "Parked"}
    assert rig.get("/v1/models/bee")["state"] == "Parked"
    chat = {"prompt": None, "messages": [{"role": "user", "content": "x"}]}
    counts = [rig.post("/tokenize", model=name, **chat).json()["count"] for name in (None, "server", "a", "bee")]
    assert counts == [2, 2, 2, 3]
    assert rig.post("/v1/messages/count_tokens", model="bee", **chat).json() == {"input_tokens": 3}
    assert rig.post("/detokenize", model="b", tokens=[104]).json() == {"prompt": "h"}
    assert rig.post("/api/extra/tokencount").json()["value"] == 2
    assert rig.get("/tokenizer_info?model=b")["chat_template"] == TEMPLATE_B
    assert rig.get("/props")["chat_template"] == rig.get("/tokenizer_info")["chat_template"] != TEMPLATE_B
    assert rig.get("/tokenizer_info?model=c")["error"]["code"] == "model_not_found"
    assert [each["kind"] for each in model_facts(rig.host)] == ["chat"] * 3
    assert values(rig.metrics, "hotseat_revision_info").keys() == {"a", "b"}
    assert set(rig.states().values()) == {"Parked"}
    assert rig.metric("hotseat_model_move_seconds_count", move="wake") == 0


def test_kobold_describes_an_unloaded_first_model_and_generates_with_any(rig):
    rig.serve_list("a", "b", sharing=UNLOADING)
    *before, properties = map(rig.get, KOBOLD_INFO)
    rig.advance(100)
    assert list(map(rig.get, KOBOLD_INFO)) == [*before, properties | {"chat_template": ""}]
    assert before[0] == {"result": "hotseat/a"}
    assert rig.states() == {"a": "Unloaded", "b": "Unloaded"}
    texts = [rig.post(KOBOLD, max_length=1, model=name).json()["results"][0]["text"] for name in (None, "b")]
    assert texts == ["a", "b"]


def test_an_unloaded_model_leaves_no_tokenizer_or_engine_behind(rig):
    rig.serve_list("a", "b", sharing=UNLOADING)
    request = rig.send(CHAT, messages=[{"role": "user", "content": "x"}])
    rig.kill_after(0.5)
    assert rig.wait(request).is_success and rig.post(KOBOLD).is_success and rig.post("/tokenize").is_success
    parts = [weakref.ref(rig.host.latest().tokenizer), weakref.ref(rig.engine)]
    rig.metrics.render()
    rig.advance(100)
    gc.collect()
    assert [part() for part in parts] == [None, None]


def test_a_flood_on_one_model_refuses_no_request_for_another(rig):
    rig.serve_list("a", "b")
    rig.pipeline.queue = AdmissionQueue(lambda model: 2)
    requests = [rig.send(model=name) for name in "aaabb"]
    answers = list(map(rig.wait, requests))
    assert [answer.status_code for answer in answers] == [200, 200, 429, 200, 200]
    assert "for the model a" in answers[2].json()["error"]["message"]
    assert rig.metric("hotseat_responses_total", model_name="a", status="429") == 1


def test_a_death_reruns_the_requests_of_its_own_model_and_counts_under_it(rig):
    rig.serve_list("a", "b")
    requests = [rig.send(model=name, max_tokens=5) for name in "ab"]
    rig.host.peek("b").engine.die()
    assert [rig.wait(request).json()["choices"][0]["text"] for request in requests] == ["aaaaa", "bbbbb"]
    assert len(rig.loader.runs) == 3
    assert values(rig.metrics, "hotseat_model_engine_deaths_total") == {"a": 0, "b": 1}


def test_series_are_by_entry_and_go_with_it(rig, caplog):
    caplog.set_level("INFO")
    rig.loader.faults["prepare", B] = ModelError("BadWeights", "They are bad.")
    rig.serve_list("a", {"name": "twin", "source": A}, "b", sharing=PARKING, seconds=100)
    assert [rig.post(model=name).status_code for name in ("twin", "b", "c")] == [200, 503, 404]
    lines = [line for line in caplog.messages if line.startswith("Request ")]
    assert ["entry=twin " in lines[0], "entry=b " in lines[1], "entry" in lines[2]] == [True, True, False]
    states = values(rig.metrics, "hotseat_model_state", by="state")
    assert (states.keys(), rig.metric("hotseat_model_state", model_name="b", state="Failed")) == (
        {"Loaded", "Parked", "Failed"},
        1,
    )
    assert rig.metric("hotseat_model_parked_bytes", model_name="a") > 0
    assert values(rig.metrics, "hotseat_revision_responses_total") == {"twin": 1}
    assert rig.metric("hotseat_responses_total", model_name="b", status="503") == 1
    assert rig.metric("hotseat_model_switches_total", model_name="b", result="failed") == 1
    woke = rig.metric("hotseat_model_move_seconds_sum", model_name="twin", move="wake")
    assert woke == pytest.approx(rig.loader.seconds["wake"])
    assert rig.metric("hotseat_request_held_seconds_sum", model_name="twin") == pytest.approx(woke, abs=0.05)
    assert rig.metrics.by_model()["twin"].generated_tokens > rig.metrics.by_model()["a"].generated_tokens == 0

    rig.serve_list("a", sharing=PARKING)
    assert {each.labels.get("model_name") for each in scrape(rig.metrics)} == {"a", None}


def test_only_loaded_and_lately_used_models_have_histograms(rig, monkeypatch):
    monkeypatch.setattr(server_metrics, "MAX_IDLE_WITH_HISTOGRAMS", 2)
    rig.serve_list(*({"name": name, "source": A} for name in "abcdef"), sharing=PARKING)
    for name in "fdbc":
        assert rig.post(model=name).is_success
    rig.advance(100)
    assert values(rig.metrics, "vllm:e2e_request_latency_seconds_count") == {"a": 0, "b": 1, "c": 1}
    assert values(rig.metrics, "vllm:generation_tokens_total").keys() == set("abcdef")
