"""Loading, choosing and unloading adapters over HTTP, on a small model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hotseat_server.cli.arguments import make_parser
from hotseat_server.hosting import follow
from hotseat_server.terminal import flags
from hotseat_spec.manifest import SpecError
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.server import manifest, wait_for

SUCCESS = {"status": "success"}
PROMPT = "A prompt that fills more than two blocks."


@pytest.fixture(scope="module")
def tuned(empty, tiny, tmp_path_factory):
    """With adapters whose folders are gone."""
    folder = tmp_path_factory.mktemp("adapters")
    adapters = {
        "lora_modules": [
            f"one={write_lora(folder / 'one', tiny)}",
            {"name": "v:2", "path": str(write_lora(folder / "two", tiny, seed=1)), "base_model_name": "any"},
        ],
        "prompt_adapters": f"soft={write_soft_prompt(folder / 'soft')}",
    }
    settings = {"model": str(tiny), "served_model_name": ["chat", "chat:one"]} | adapters
    assert empty.http.post("/v1/model/load", json=settings).json() == SUCCESS
    shutil.rmtree(folder)
    return empty


def scores(server, **fields):
    """They tell the adapters apart."""
    answer = server.complete(**{"prompt": PROMPT, "logprobs": 0} | fields)
    assert answer.status_code == 200, answer.text
    return [tuple(choice["logprobs"]["token_logprobs"]) for choice in answer.json()["choices"]]


def test_model_or_lora_path_chooses(tuned):
    base, one, two, soft = (scores(tuned, model=name)[0] for name in ("chat", "one", "v:2", "soft"))
    assert len({base, one, two, soft}) == 4
    assert [scores(tuned, model=name)[0] for name in ("tiny:one", "chat:v:2", "chat:one")] == [one, two, base]
    assert scores(tuned, lora_path="one") == scores(tuned, model="one", lora_path="v:2") == [one]
    assert scores(tuned, prompt=[PROMPT] * 3, lora_path=["soft", None, "v:2"]) == [soft, base, two]
    assert scores(tuned, model="one", use_beam_search=True, max_tokens=1) == [one[:1]]
    answer = tuned.openai.chat.completions.create(
        model="one", messages=[{"role": "user", "content": "a"}], max_tokens=1
    )
    assert answer.model == "one"
    chat = {"model": "v:2", "input": "a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for path in ("/v1/responses", "/v1/messages"):
        assert tuned.http.post(path, json=chat).json()["model"] == "v:2"
        assert tuned.metric("hotseat_revision_responses_total", adapter="v:2", route=path, status="200") == 1
    assert tuned.http.post("/v1/messages/count_tokens", json=chat).is_success
    for fields, status, words in (
        ({"model": "chat:three"}, 404, "Valid names: chat, chat:one, tiny, one, soft, v:2"),
        ({"lora_path": "three"}, 404, "Valid names: one, soft, v:2"),
        ({"lora_path": ["one", "one"]}, 400, "2 entries, for 1 prompts"),
    ):
        response = tuned.complete(**fields)
        assert (response.status_code, words in response.text) == (status, True), response.text
    listed = [(model.id, model.parent, model.max_model_len) for model in tuned.openai.models.list()]
    assert listed[2:] == [("tiny", None, 256), ("one", "chat", 256), ("soft", "chat", 236), ("v:2", "chat", 256)]


def test_a_soft_prompt_takes_its_room_in_the_context(tuned):
    def total(**fields):
        return tuned.complete(model="soft", ignore_eos=True, **fields).json()["usage"]["total_tokens"]

    assert total(prompt="a" * 230, max_tokens=None) == total(prompt="a" * 999, truncate_prompt_tokens=-1) == 236
    assert "context length is 236 tokens" in tuned.complete(model="soft", prompt="a" * 233).text


def test_kobold_clients_choose_a_soft_prompt_each_for_themselves(tuned):
    def generate(client):
        fields = {"prompt": "a" * 999, "max_length": 3, "temperature": 0}
        return client.post("/api/v1/generate", json=fields).json()["results"][0]["prompt_tokens"]

    route = "/api/v1/config/soft_prompt"
    assert tuned.http.get(f"{route}s_list").json() == {"values": [{"value": "soft"}]}
    assert tuned.http.put(route, json={"value": "one"}).status_code == 400
    assert tuned.http.put(route, json={"value": "soft"}).json() == {}
    with httpx.Client(base_url=tuned.url, trust_env=False) as other:
        assert [client.get(route).json()["value"] for client in (tuned.http, other)] == ["soft", ""]
        assert (generate(tuned.http), generate(other)) == (233, 253)
        assert other.post("/v1/lora/load", json={}).status_code == 401
    tuned.http.put(route, json={"value": ""})
    assert generate(tuned.http) == 253


def test_the_routes_of_aphrodite_and_vllm(tuned, tiny, tmp_path):
    http, path, engines = tuned.http, str(write_lora(tmp_path / "new", tiny, seed=2)), tuned.workers()
    with ThreadPoolExecutor() as threads:
        first, second, third = threads.map(
            lambda route, body: http.post(f"/v1/{route}", json=body),
            ["lora/load", "soft_prompt/load", "load_lora_adapter"],
            [{"name": "a", "path": path}, {"name": "b", "local_path": path}, {"lora_name": "c", "lora_path": path}],
        )
    assert (first.json(), second.json()) == (SUCCESS, SUCCESS)
    assert third.text == "Success: LoRA adapter 'c' added successfully."
    for fields, status, words in (
        ({"name": "a"}, 400, "loaded already"),
        ({"name": "chat"}, 400, "a name of the model itself"),
        ({"name": "x,y"}, 400, "no comma"),
        ({"name": None}, 400, "name is required"),
        ({"base_model_name": "other"}, 404, "'other' is not served here"),
        ({"path": str(tmp_path / "nope")}, 404, "does not exist"),
        ({"path": str(write_lora(tmp_path / "dora", tiny, use_dora=True))}, 400, "it is DoRA"),
    ):
        response = http.post("/v1/lora/load", json={"name": "d", "path": path} | fields)
        assert (response.status_code, words in response.json()["message"]) == (status, True), response.text
    assert http.delete("/v1/lora/unload", params={"lora_name": "a"}).json() == SUCCESS
    assert http.delete("/v1/soft_prompt/unload", params={"soft_prompt_name": "b"}).json() == SUCCESS
    assert [tuned.complete(model=name).status_code for name in "abc"] == [404, 404, 200]
    unloads = [http.post("/v1/unload_lora_adapter", json={"lora_name": "c"}) for _ in range(2)]
    assert (unloads[0].text, unloads[1].status_code) == ("Success: LoRA adapter 'c' removed successfully.", 404)
    assert tuned.workers() == engines


def test_a_request_ends_on_the_weights_that_it_began_with_and_new_ones_share_no_cache(tuned, tiny, tmp_path):
    def load(seed):
        body = {"lora_name": "live", "lora_path": str(write_lora(tmp_path, tiny, seed)), "load_inplace": True}
        assert tuned.http.post("/v1/load_lora_adapter", json=body).is_success

    def cached():
        return tuned.complete(model="live", prompt=PROMPT).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    load(3)
    # Beams come back to the engine for each token.
    long = {"model": "live", "max_tokens": 60, "ignore_eos": True, "use_beam_search": True, "best_of": 2}
    before, (engine,) = scores(tuned, **long), tuned.workers()
    assert cached() == 32
    engine.suspend()
    with ThreadPoolExecutor() as threads:
        try:
            running = threads.submit(scores, tuned, **long)
            wait_for(lambda: tuned.metric("vllm:lora_requests_info", waiting_lora_adapters="live", max_lora="4"))
            assert tuned.http.delete("/v1/lora/unload", params={"lora_name": "live"}).json() == SUCCESS
        finally:
            engine.resume()
        load(4)
    assert (running.result(), cached()) == (before, 0)


def test_adapters_survive_the_engine(tuned):
    before, deaths = scores(tuned, model="one"), tuned.metric("hotseat_engine_deaths_total")
    tuned.workers()[0].kill()
    wait_for(lambda: tuned.metric("hotseat_engine_deaths_total") > deaths)
    assert scores(tuned, model="one") == before


def test_flags_add_to_a_manifest_and_mistakes_in_them_are_named(tmp_path, capsys):
    def given(*arguments):
        return flags.given_settings(make_parser().parse_args(["serve", *arguments]))

    path = tmp_path / "chat.yaml"
    path.write_text(manifest("a/b", adapters=[{"name": "a", "source": "/old"}, {"name": "b", "source": "/b"}]))
    overrides = given("--lora-modules", "a=/x=y", json.dumps({"name": "c", "path": "/c"}), "--prompt-adapters", "d=o/d")
    adapters = follow.read_manifest(path, overrides, False).wanted.adapters
    assert {each.name: each.source for each in adapters} == {"a": "/x=y", "b": "/b", "c": "/c", "d": "o/d"}
    with pytest.raises(SpecError, match="Two adapters have the name a"):
        given("--lora-modules", "a=/x", "a=/y")
    for text, words in (("model", "neither NAME=PATH"), ('{"name": "a"}', "source: Field required"), ("{", "JSON")):
        with pytest.raises(SystemExit):
            given("--lora-modules", text)
        assert words in capsys.readouterr().err
