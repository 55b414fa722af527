"""When a model has trials, and when a broken template or a lost capability is held against it."""

import pytest
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_server.hosting.inline import InlineLoading
from hotseat_server.hosting.manager import ModelManager
from tests.support.chats import UNREAD_CALLS
from tests.support.fake_engine import FakeLoader, FakeServer, assignment_for

CHAT, PLAIN, BROKEN, FAILING = "org/chat", "org/plain", "org/broken", "org/failing"
BEAMS, ODD_CALLS = "org/beams", "org/odd-calls"


class Loader(FakeLoader):
    async def prepare(self, revision, fetch, on_progress):
        prepared, source = await super().prepare(revision, fetch, on_progress), revision.model.source
        template, fault = None if source == PLAIN else "a", "It is broken." if source == BROKEN else None
        prepared.tokenizer = replace(prepared.tokenizer, chat_template=template, template_fault=fault)
        if source == ODD_CALLS:
            traits = {UNREAD_CALLS: prepared.tokenizer.traits_of(UNREAD_CALLS)}
            prepared.tokenizer = replace(prepared.tokenizer, chat_template=UNREAD_CALLS, traits=traits)
        prepared.unsupported_defaults = ("num_beams",) if source == BEAMS else ()
        return prepared


class Routes(list):
    """The trials so far, each as a source and an adapter."""

    async def try_each(self, model, adapter=None):
        self.append((model.revision.model.source, adapter))
        if model.revision.model.source == FAILING:
            raise ModelError("CheckFailed", "It failed.")


@pytest.fixture
def server(loop):
    routes = Routes()
    server = FakeServer(loop, Loader(), routes=routes)
    server.trials = routes
    return server


def settle(loop, server, /, source, fallback=None, capabilities=(), **spec):
    """Why the revision failed, and the reasons of all events so far."""
    fields = {"fallback": fallback and assignment_for(fallback).wanted, "capabilities": capabilities}
    failure = loop.run(server.supervisor.settle(assignment_for(source, **spec).model_copy(update=fields)))
    return failure and failure.reason, [event.reason for event in server.status().events]


def test_a_new_model_and_a_new_adapter_must_pass_their_trials_and_the_last_good_revision_is_only_warned_of(
    loop, server
):
    settle(loop, server, CHAT)
    settle(loop, server, CHAT, adapters=[{"name": "sql", "source": "org/sql"}])
    assert settle(loop, server, FAILING, rollout={"strategy": "Replace"}) == ("CheckFailed", [])
    assert (server.status().serving.source, server.trials) == (CHAT, [(CHAT, None), (CHAT, "sql"), (FAILING, None)])
    assert settle(loop, server, FAILING, fallback=FAILING, attempt=1) == (None, ["TrialFailed"])


def test_overwritten_files_are_tried_again(loop, server):
    settle(loop, server, CHAT)
    server.loader.files_version[CHAT] += 1
    server.engine.die()
    loop.advance(30)
    assert (server.status().serving.source, server.trials) == (CHAT, [(CHAT, None)] * 2)


@pytest.mark.parametrize(
    ("source", "capabilities", "outcome"),
    [
        (PLAIN, (), (None, [])),
        (PLAIN, ("chat", "completions"), (None, ["CapabilityLost"])),
        (CHAT, ("chat", "a later release's word"), (None, [])),
        (ODD_CALLS, (), (None, ["NoToolParser"])),
        (BROKEN, (), (None, ["BadChatTemplate"])),
        (BROKEN, ("chat", "completions"), ("BadTokenizer", [])),
    ],
)
def test_a_new_pod_compares_with_what_the_operator_says(loop, server, source, capabilities, outcome):
    assert settle(loop, server, source, capabilities=capabilities) == outcome


def test_a_template_that_the_owner_set_must_work_from_the_start(loop, server):
    assert settle(loop, server, BROKEN, model={"chatTemplate": "{{ a }}"}) == ("BadTokenizer", [])


@pytest.mark.parametrize(("wanted", "events"), [("auto", ["DefaultsIgnored"]), ("none", [])])
def test_a_default_that_requests_do_not_get_is_warned_of_if_the_defaults_are_wanted(loop, server, wanted, events):
    failure = loop.run(server.supervisor.settle(assignment_for(BEAMS, server={"generationConfig": wanted})))
    assert (failure, [event.reason for event in server.status().events]) == (None, events)


def test_a_rollback_loses_nothing(loop, server):
    settle(loop, server, CHAT, fallback=PLAIN)
    assert settle(loop, server, PLAIN, fallback=PLAIN) == (None, [])


def test_a_request_may_choose_a_model_with_no_chat_but_the_owner_is_warned(loop, server):
    manager, catalog = ModelManager(server.host, None), {each: assignment_for(each) for each in (CHAT, PLAIN, BROKEN)}
    server.host.policy = InlineLoading(server.host, manager, catalog)
    tasks = [loop.create_task(manager.start())]
    for source in (CHAT, PLAIN, CHAT, BROKEN, CHAT):
        assert loop.run(server.ask(source)) == source
    assert loop.run(manager.choose(catalog[PLAIN])) is None
    assert [event.reason for event in server.status().events] == ["BadChatTemplate", "CapabilityLost"]
    assert not any(task.done() for task in tasks)
