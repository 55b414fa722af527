"""What the metrics say of a host through switches and deaths."""

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.datastructures import Headers

from hotseat_engine.api.errors import ModelError
from hotseat_server.http.record import RequestRecord
from hotseat_server.metrics.responses import MAX_REMEMBERED
from hotseat_server.metrics.server import Metrics
from hotseat_spec.settings import ServerSettings
from tests.support.fake_engine import assignment_for

A, B = "org/a", "org/b"


@pytest.fixture
def metrics(server):
    return Metrics(server.host)


def scrape(metrics):
    return [each for family in text_string_to_metric_families(metrics.render().decode()) for each in family.samples]


def values(metrics, name, by="model_name"):
    return {each.labels[by]: each.value for each in scrape(metrics) if each.name == name}


def answer(loop, server, metrics):
    """Counts one request as the pipeline and the middleware would."""
    model, record = server.host.serving, RequestRecord("id", "/v1/completions", Headers())
    record.facts["revision"] = model.revision.id
    metrics.time_request(model, record, ServerSettings(), 0).finish()
    loop.run(server.ask())
    metrics.responses.count(record.path, 200, record)


@pytest.mark.parametrize(("name", "expected"), [("chat", {"chat": 3}), (None, {A: 1, B: 2})])
def test_series_name_the_model_server_or_else_the_model_that_answered(loop, server, metrics, name, expected):
    server.loader.commit, revisions = "c0ffee", {}
    for count, source in enumerate((A, B), start=1):
        assignment = assignment_for(source, name=name, rollout={"checks": [{"prompt": "Hi", "expect": "org"}]})
        assert loop.run(server.supervisor.settle(assignment)) is None
        revisions[assignment.wanted.id] = count
        for _ in range(count):
            answer(loop, server, metrics)
    # The tokens of the checks are not counted.
    for counter in ("vllm:generation_tokens_total", "hotseat_request_held_seconds_count", "hotseat_responses_total"):
        assert values(metrics, counter) == expected
    assert values(metrics, "hotseat_revision_responses_total", by="revision") == revisions
    assert values(metrics, "vllm:num_requests_running") == {name or B: 0}

    server.loader.faults["load", A] = ModelError("BadWeights", "They are bad.")
    assert loop.run(server.supervisor.settle(assignment_for(A, name=name)))
    (info,) = (each.labels for each in scrape(metrics) if each.name == "hotseat_revision_info")
    assert info == {"model_name": name or B, "revision": assignment.wanted.id, "source": B, "commit": "c0ffee"}


def test_series_stay_bounded_over_many_switches(loop, server, metrics):
    sizes = []
    for number in range(2 * MAX_REMEMBERED):
        loop.run(server.supervisor.settle(assignment_for(f"org/model-{number}")))
        answer(loop, server, metrics)
        if number in (MAX_REMEMBERED - 1, 2 * MAX_REMEMBERED - 1):
            sizes.append(len(scrape(metrics)))
    assert sizes[0] == sizes[1]
    assert metrics.totals().generated_tokens == 2 * MAX_REMEMBERED


def test_a_stalled_engine_shows_until_it_has_gone(loop, server, metrics):
    loop.run(server.supervisor.settle(assignment_for(A)))
    server.engine.stalled_seconds = 7
    assert values(metrics, "hotseat_engine_stalled_seconds") == {A: 7}
    loop.run(server.supervisor.settle(assignment_for(B)))
    loop.advance(1)
    assert values(metrics, "hotseat_engine_stalled_seconds") == {B: 0}


def test_requests_held_for_a_dead_engine_count_as_waiting(loop, server, metrics):
    server.supervisor.assign(assignment_for(A, name="chat"))
    assert values(metrics, "vllm:num_requests_waiting") == {"chat": 0}
    loop.advance(10)
    server.engine.die()
    held = [loop.create_task(server.ask()) for _ in range(3)]
    loop.advance(0.1)
    assert values(metrics, "vllm:num_requests_waiting") == values(metrics, "hotseat_held_requests") == {"chat": 3}
    held[0].cancel()
    loop.advance(10)
    assert [task.result() for task in held[1:]] == [A, A]
    assert values(metrics, "vllm:num_requests_waiting") == {"chat": 0}
