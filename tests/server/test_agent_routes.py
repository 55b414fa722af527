"""Responses and Messages among several models, and across a switch. The engines are fakes, on a simulated clock."""

import pytest

from tests.server.test_rerun import A, B
from tests.server.test_several_models import PARKING, UNLOADING, ListRig
from tests.support.fake_engine import SimulatedLoop
from tests.support.models import prepared

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BODY = {"prompt": None, "max_tokens": 2, "input": "Hi", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def models(tiny):
    return dict.fromkeys((A, B), prepared(tiny))


@pytest.fixture
def rig(models):
    with SimulatedLoop() as loop:
        yield ListRig(loop, models)


def said(answer):
    return (answer["output"][0] if "output" in answer else answer)["content"][0]["text"]


@pytest.mark.parametrize("sharing", [PARKING, UNLOADING])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_request_brings_back_only_its_model_and_counts_under_it(rig, path, sharing):
    rig.serve_list("a", {"name": "b", "aliases": ["bee"]}, sharing=sharing, seconds=100)
    idle = rig.states()["a"]
    assert rig.post(RESPONSES, **BODY, model="a", previous_response_id="resp_lost").status_code == 400
    assert rig.post(path, **BODY, model="c", stream=True).status_code == 404
    answer = rig.post(path, **BODY, model="bee").json()
    assert (answer["model"], said(answer)) == ("bee", "bb")
    assert rig.states()["a"] == idle != rig.states()["b"]
    assert rig.metric("hotseat_responses_total", model_name="b", route=path, status="200") == 1


@pytest.mark.parametrize(
    ("path", "fault"),
    [
        (RESPONSES, {"previous_response_id": "resp_lost"}),
        (MESSAGES, {"thread": {"type": "create"}}),
        ("/v1/rerank", {"query": "a", "documents": []}),
    ],
)
def test_a_request_that_is_refused_before_it_needs_its_model_counts_under_it(rig, path, fault):
    rig.serve_list("a", "b")
    assert rig.post(path, **BODY, **fault, model="b").status_code == 400
    assert rig.metric("hotseat_responses_total", model_name="b", route=path, status="400") == 1


def test_a_stored_conversation_goes_on_after_a_switch_and_its_id_is_no_label(rig):
    rig.serve(A)
    first = rig.post(RESPONSES, **BODY).json()
    rig.serve(B)
    second = rig.post(RESPONSES, **BODY, previous_response_id=first["id"]).json()
    assert (said(first), said(second)) == ("aa", "bb")
    assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
    assert rig.get(f"{RESPONSES}/{first['id']}") == first
    assert rig.metric("hotseat_responses_total", route="/v1/responses/{response_id}") == 1
