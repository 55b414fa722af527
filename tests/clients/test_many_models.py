"""A real server with a list of models, and memory for one of them at a time."""

from concurrent.futures import ThreadPoolExecutor

import yaml

from tests.support.models import write_tiny
from tests.support.server import Server, manifest

PROMPT = list(range(3, 83))


def list_manifest(sources, **spec):
    document = yaml.safe_load(manifest("unused", **spec))
    del document["spec"]["model"]
    document["spec"]["models"] = [{"name": name, "source": str(source)} for name, source in sources.items()]
    return yaml.safe_dump(document)


def test_models_are_parked_woken_unloaded_and_edited_under_load(tmp_path, tiny, other_tiny):
    def states():
        return {model["name"]: model["state"] for model in server.status()["models"]}

    def answer(name):
        response = server.complete(model=name, prompt=PROMPT)
        assert response.is_success, response.text
        body = response.json()
        return body["choices"][0]["text"], body["usage"]["prompt_tokens_details"]["cached_tokens"]

    def save(sources, **spec):
        attempt = server.edit(path, list_manifest(sources, **spec))
        return settled(attempt)

    def settled(attempt=0):
        def is_settled(status):
            models = status["models"]
            return (
                models and all(each["attempt"] == attempt and not each["isBusy"] for each in models) and status["ready"]
            )

        return {model["name"]: model for model in server.wait_until(is_settled)["models"]}

    path, sources = tmp_path / "models.yaml", {"a": tiny, "b": other_tiny, "missing": tmp_path / "missing"}
    path.write_text(list_manifest(sources))
    # The cache is only reserved, so it makes the tiny models large in the ledger and nowhere else.
    flags = ("--memory-limit", "1500Mi", "--kv-cache-memory-bytes", "500Mi", "--cpu-threads", 1)
    with Server(tmp_path, "-f", path, *flags) as server:
        assert settled()["missing"]["error"]["reason"] == "ModelNotFound"
        assert "missing cannot be loaded" in server.complete(model="missing").text
        texts = {name: answer(name)[0] for name in "ab"}
        assert (texts["a"] != texts["b"], states()) == (True, {"a": "Parked", "b": "Loaded", "missing": "Failed"})
        for route in ("/v1/models", "/metrics", "/ready"):
            assert server.http.get(route).is_success
        assert states()["a"] == "Parked"

        # The same process answers, from its prefix cache.
        workers = set(server.workers())
        text, num_cached = answer("a")
        assert (text, num_cached > 0, set(server.workers())) == (texts["a"], True, workers)

        with ThreadPoolExecutor(4) as threads:
            answers = threads.map(answer, "ab" * 20)
            models = save(sources | {"b": tmp_path / "gone", "missing": write_tiny(tmp_path / "third", seed=2)})
            assert [text for text, _ in answers] == [*texts.values()] * 20
        assert (models["b"]["error"]["reason"], models["missing"]["error"]) == ("ModelNotFound", None)

        save({"a": tiny, "b": other_tiny}, sharing={"idleTimeout": "100ms", "hostMemory": 1})
        server.wait_until(lambda status: not server.workers())
        assert (states(), server.complete(model="missing").status_code) == (dict.fromkeys("ab", "Unloaded"), 404)
        assert answer("b") == (texts["b"], 0)
        assert "a: Woke in" in server.log
        assert "Traceback" not in server.log
