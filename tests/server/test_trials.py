"""Trial requests through the real routes, to an engine that only notes them or dies."""

import asyncio

import pytest

from hotseat_engine.api.errors import ModelError
from hotseat_engine.process.client import EngineGone
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.apis.dialects import DIALECTS
from hotseat_server.apis.trials import TrialRoutes
from hotseat_server.check.dry_run import _NoWeights
from hotseat_server.hosting.checks import Checker
from hotseat_server.hosting.loaded_model import LoadedModel
from tests.support.fake_engine import assignment_for
from tests.support.models import TEMPLATE, prepared

CHAT_ROUTES = sum(trial.capability == "chat" for dialect in DIALECTS for trial in dialect.trials)


class Engine(_NoWeights):
    def __init__(self, prepared, dies=False):
        super().__init__(prepared)
        self.asked, self._dies = [], dies

    async def generate(self, prompts, client=""):
        self.asked += [(bytes(tokens).decode(), params.max_tokens, params.temperature) for tokens, params in prompts]
        if self._dies:
            self.gone = "It died."
            raise EngineGone(self.gone, has_died=True)
        async for each in super().generate(prompts):
            yield each


def try_routes(engine):
    assignment = assignment_for("org/a", server={"samplingDefaults": {"temperature": 0.25}})
    model = LoadedModel(assignment.wanted, engine, Tokenizer(engine.prepared.tokenizer, 256))
    asyncio.run(Checker(TrialRoutes()).try_routes(model.named_for(assignment, None), [None]))


def test_each_route_asks_for_one_token_with_the_revisions_defaults_and_a_chat_that_the_template_takes(tiny):
    needs_system = "{{ raise_exception('No') if messages[0].role != 'system' }}" + TEMPLATE
    try_routes(engine := Engine(prepared(tiny, chat_template=needs_system)))
    chats = [("[system]a[user]a[assistant]", 1, 0.25)] * CHAT_ROUTES
    assert sorted(engine.asked) == [("Hello there.", 1, 0.25)] * 2 + chats


def test_a_trial_that_kills_the_engine_has_no_second_run(tiny):
    with pytest.raises(ModelError, match="It died") as raised:
        try_routes(engine := Engine(prepared(tiny), dies=True))
    assert (raised.value.reason, len(engine.asked)) == ("EngineFailed", 2 + CHAT_ROUTES)
