"""Loading and unloading through the admin routes, and by the `model` of requests."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import write_lora
from tests.support.models import write_tiny
from tests.support.server import Server, Traffic, manifest

SUCCESS = {"status": "success"}


def load(server, model=None, **settings):
    return server.http.post("/v1/model/load", json={"model": model and str(model), **settings})


def names(server):
    return [model.id for model in server.openai.models.list()]


def test_a_server_with_no_model_answers_503_and_unloading_frees_the_engine(empty, tiny):
    for _ in range(2):
        assert empty.wait_until(lambda status: status["phase"] == "Idle")["ready"] is False
        assert (empty.complete().status_code, names(empty), empty.workers()) == (503, [], [])
        assert empty.http.post("/api/v1/generate", json={}).json()["detail"]["type"] == "service_unavailable"
        assert empty.http.get("/api/v1/model").json() == {"result": "ReadOnly"}
        assert load(empty, tiny).json() == SUCCESS
        assert (empty.complete().status_code, len(empty.workers())) == (200, 1)
        assert empty.http.delete("/v1/model/unload").json() == SUCCESS
    assert empty.http.delete("/v1/model/unload").json() == SUCCESS


def test_settings_come_from_a_file_and_a_field_and_the_flags_still_hold(empty, tiny):
    config = f"\ufeffmodel: {tiny}\r\nmax-model-len: 64 # short\r\nserved_model_name: one\r\nenable_lora: true\r\n"
    form = {"files": {"config_file": ("model.yaml", config)}, "data": {"request": json.dumps({"max_model_len": 32})}}
    assert empty.http.post("/v1/model/load", **form).json() == SUCCESS
    assert [(model.id, model.max_model_len) for model in empty.openai.models.list()] == [("one", 32), ("tiny", 32)]
    assert empty.http.get("/api/v1/config/max_length").json() == {"value": 7}
    only_field = {"request": (None, json.dumps({"model": str(tiny), "trust_remote_code": False}))}
    assert empty.http.post("/v1/model/load", files=only_field).json() == SUCCESS
    assert names(empty) == ["tiny"]


def test_a_load_fails_no_request_and_a_bad_one_changes_nothing(empty, tiny, other_tiny, tmp_path):
    assert load(empty, tiny, served_model_name="chat").json() == SUCCESS
    never = [{"prompt": "a", "expect": "$^."}]
    with Traffic(empty, clients=2) as traffic:
        for settings, status, words in (
            ({"model": tmp_path / "nope"}, 404, "does not exist"),
            ({"model": other_tiny, "checks": never, "strategy": "Replace"}, 400, "failed a check"),
            ({"model": other_tiny, "kv_cache_memory_bytes": "1000Ti"}, 507, "more than"),
            ({"model": other_tiny, "trust_remote_code": True}, 400, "trust_remote_code cannot be turned on"),
            ({"model": other_tiny, "trust-remote-code": "yes"}, 400, "trust_remote_code cannot be turned on"),
            ({"model": other_tiny, "allow_pickle": True}, 400, "started with --allow-pickle"),
            ({"model": other_tiny, "max_model_length": 5}, 400, "did you mean max_model_len?"),
            ({"model": other_tiny, "max_num_seqs": 0}, 400, "maxNumSeqs"),
            (
                {"model": other_tiny, "sampling_defaults": {"temp": 1}},
                400,
                "temp is not a known field",
            ),
            ({}, 400, "model is required"),
        ):
            response = load(empty, **settings)
            assert (response.status_code, response.json()["status"]) == (status, "error")
            assert words in response.json()["message"]
        assert empty.status()["wanted"] == empty.status()["serving"]
        assert load(empty, other_tiny, served_model_name=["chat"]).json() == SUCCESS
        traffic.wait_for_answers(empty.status()["serving"]["id"], 2)
    traffic.assert_flawless()
    assert empty.http.post("/v1/model/load", files={"config_file": ("a", "- a list")}).status_code == 400


def test_loads_that_come_together_each_get_their_own_outcome(empty, tiny, other_tiny, tmp_path):
    with ThreadPoolExecutor() as threads:
        responses = threads.map(lambda model: load(empty, model), [tiny, tmp_path / "nope", other_tiny])
        assert [response.status_code for response in responses] == [200, 404, 200]


def test_admin_routes_are_closed_without_a_key(inline):
    response = inline.http.delete("/v1/model/unload")
    assert (response.status_code, "--admin-key" in response.json()["message"]) == (403, True)


@pytest.fixture(scope="module")
def inline(tmp_path_factory, tiny, other_tiny):
    folder = tmp_path_factory.mktemp("inline")
    (folder / "models").mkdir()
    own = {"samplingDefaults": {"maxNewTokens": 7}, "noUi": True}
    broken = shutil.copytree(tiny, folder / "broken")
    (broken / "model.safetensors").write_bytes(b"")
    adapters = [{"name": "tuned", "source": str(write_lora(folder / "tuned", other_tiny))}]
    (folder / "models/chat.yaml").write_text(
        manifest(other_tiny, {"maxModelLen": 200}, adapters=adapters, rollout={"strategy": "Replace"}, server=own)
    )
    models = (folder / "models", write_tiny(folder / "third", seed=2), broken)
    with Server(folder, tiny, "--allow-inline-model-loading", "--models", *models) as server:
        server.settled()
        yield server
        assert "Traceback" not in server.log


def test_a_name_switches_the_model_and_any_other_unloads_nothing(inline, other_tiny):
    def serving():
        return inline.status()["serving"]["source"].rpartition("/")[2]

    assert names(inline) == ["tiny", "chat", "third", "broken", "other", "tuned"]
    assert (inline.complete(model="chat").json()["model"], serving(), names(inline)[0]) == ("chat", "other", "chat")
    assert (inline.complete().json()["model"], inline.complete(model="other").status_code) == ("chat", 200)
    assert inline.http.post("/tokenize", json={"model": "tiny", "prompt": "a"}).json()["count"] == 1
    assert (inline.complete(model="tiny").status_code, serving()) == (200, "tiny")
    states = {model["name"]: model["state"] for model in inline.status()["models"]}
    assert list(states.values()) == ["Loaded", "Loaded", "Unloaded", "Unloaded"]
    for name in ("gpt-4", str(other_tiny), "../other"):
        assert "Valid names: tiny, chat" in inline.complete(model=name).json()["error"]["message"]
    failures = inline.metric("hotseat_switches_total", result="failed")
    for _ in range(3):
        response = inline.complete(model="broken")
        assert (response.status_code, "broken cannot be loaded" in response.text, serving()) == (503, True, "tiny")
    assert inline.metric("hotseat_switches_total", result="failed") == failures + 1


def test_an_adapters_name_switches_to_its_model(inline):
    texts = [inline.complete(model=name).json()["choices"][0]["text"] for name in ("tuned", "chat:tuned", "chat")]
    assert texts[0] == texts[1] != texts[2]
    assert inline.complete(model="tiny:tuned").status_code == 404


def test_a_manifests_settings_are_for_its_model_alone(inline):
    def length(name):
        return inline.complete(model=name, max_tokens=None, ignore_eos=True).json()["usage"]["completion_tokens"]

    assert length("tiny") == 16
    with ThreadPoolExecutor() as threads:
        switching = threads.submit(length, "chat")
        while not switching.done() and inline.status()["serving"]:
            assert length("tiny") == 16
    assert (switching.result(), length("chat"), inline.http.get("/").status_code) == (7, 7, 200)
