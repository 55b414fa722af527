"""Twelve models on three one-GPU replicas that have room for two each, behind one Service."""

import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from tests.e2e import kube
from tests.e2e.kube import eventually
from tests.e2e.setup import GPU, GPUS
from tests.e2e.toolbox import service_url
from tests.e2e.traffic import ask, chat, connect

NAMES = list("abcdefghijkl")
CLIENTS, REQUESTS = 6, 1000
FAILING = [{"prompt": "Hello", "expect": "Timbuktu"}]


def entries(**changes):
    return [{"name": name, "source": f"pvc://models/tiny-{name}"} | changes.get(name, {}) for name in NAMES]


@pytest.fixture(scope="module")
def dozen(toolbox):
    # The caches are what makes these tiny models large. They cost no real memory until they are filled.
    server = kube.ModelServer(
        "dozen",
        models=entries(),
        engine={"device": "cpu", "cpuThreads": 1, "kvCacheMemoryBytes": "1Gi"},
        resources={"requests": {"memory": "1Gi"}, "limits": {GPU: 1, "memory": "3800Mi"}},
        replicas=GPUS,
    )
    server.apply().wait()
    yield server
    server.delete()


def revisions(server):
    return {model["name"]: model["revision"] for model in server.status()["models"]}


def names_in(state, pod_status):
    return {model["name"] for model in pod_status.get("models", ()) if model["state"] == state}


@contextmanager
def skewed_traffic(url):
    """Yields the answers by model, and the errors. The nth model gets one nth of the requests that the first gets."""
    answers, errors, stop = defaultdict(list), [], threading.Event()

    def client(index):
        choose = random.Random(index).choices
        with connect(url) as kept:
            used = kept.with_options(default_headers={"Connection": "close"}) if index % 3 == 0 else kept
            while not stop.wait(0.15):
                (name,) = choose(NAMES, [1 / rank for rank in range(1, len(NAMES) + 1)])
                try:
                    answers[name].append(chat(used, name, stream=index % 2 == 0))
                except Exception as error:
                    errors.append((name, error))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, index) for index in range(CLIENTS)]
        try:
            yield answers, errors
        finally:
            stop.set()
    for each in clients:
        each.result()


def test_every_model_was_checked_and_is_kept_ready_somewhere(dozen):
    pods = dozen.pod_statuses().values()
    assert set().union(*(names_in("Loaded", pod) | names_in("Parked", pod) for pod in pods)) == set(NAMES)
    print(kube.kubectl("get", "modelserver", dozen.name, "--output=wide"))
    with service_url(dozen.name) as url, connect(url) as client:
        assert set(NAMES) <= {model.id for model in client.models.list()}
        assert [model["name"] for model in httpx.get(f"{url}/status", trust_env=False).json()["models"]] == NAMES
        with pytest.raises(openai.NotFoundError):
            ask(url, "another")


def test_a_follow_up_finds_the_replica_that_has_its_response(dozen):
    with service_url(dozen.name) as url, connect(url) as kept:
        # Each new connection may go to either router, and each model has its own replica.
        client, earlier, lengths = kept.with_options(default_headers={"Connection": "close"}), openai.omit, []
        for name in NAMES[:3]:
            response = client.responses.create(
                model=name, input="Hi", max_output_tokens=1, previous_response_id=earlier
            )
            earlier = response.id
            lengths.append(response.usage.input_tokens)
    assert lengths[0] < lengths[1] < lengths[2]


def test_no_request_fails_while_models_are_edited_and_every_kind_of_pod_is_replaced(dozen):
    before, restarts, most_loaded = revisions(dozen), dozen.restarts(), 0
    with service_url(dozen.name) as url, skewed_traffic(url) as (answers, errors):

        def let_answer(count):
            nonlocal most_loaded
            target = sum(map(len, list(answers.values()))) + count
            eventually(lambda: errors or sum(map(len, list(answers.values()))) >= target, f"{count} more answers", 240)
            assert errors == []
            most_loaded = max(most_loaded, *(len(names_in("Loaded", pod)) for pod in dozen.pod_statuses().values()))

        let_answer(100)
        edited = {"b": {"source": "pvc://models/tiny-m"}}
        broken = {"c": {"source": "pvc://models/tiny-a", "checks": FAILING}}
        started = time.monotonic()
        stalled = dozen.apply(models=entries(**edited, **broken)).wait("Stalled")
        assert stalled["reason"] == "CheckFailed"
        assert stalled["message"].startswith("Model c: ")
        eventually(lambda: revisions(dozen)["b"] != before["b"], "the edit beside the broken one")
        print(f"After {time.monotonic() - started:.1f} s: {stalled['message']}")
        let_answer(100)
        assert dozen.restarts() == restarts

        kube.kubectl("delete", "pod", dozen.pods()[0]["metadata"]["name"], "--wait=false")
        let_answer(50)
        kube.kubectl("delete", "pod", dozen.routers()[0]["metadata"]["name"], "--wait=false")
        with kube.operator_stopped():
            let_answer(100)
        dozen.apply(models=entries(**edited)).wait()
        let_answer(max(100, REQUESTS - sum(map(len, list(answers.values())))))

    counts, after = Counter({name: len(each) for name, each in answers.items()}), revisions(dozen)
    print(f"{counts.total()} answers, {len(errors)} failed, at most {most_loaded} models loaded in a pod: {counts}")
    assert errors == []
    assert 2 <= most_loaded <= 3
    assert {name for name in NAMES if after[name] != before[name]} == {"b"}
    texts = defaultdict(set)
    for name in NAMES:
        assert {each.fingerprints for each in answers[name]} == {frozenset([ids[name]]) for ids in (before, after)}
        for answer in answers[name]:
            texts[answer.fingerprints].add(answer.text)
    # Each revision always gave one answer, loaded or woken on whichever pod, and no two revisions gave the same.
    assert [len(each) for each in texts.values()] == [1] * 13
    assert len(set().union(*texts.values())) == 13
    assert set(dozen.restarts().values()) == {0}
