"""max_tokens as a ceiling, which the request or the server may ask for."""

import pytest

from hotseat_engine.api.errors import RequestError
from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.check.dry_run import _NoWeights
from hotseat_server.generation.prompts import build_prompts
from hotseat_server.generation.request import FIT_CONTEXT, GenerationRequest
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_spec.settings import ServerSettings
from tests.support.fake_engine import assignment_for
from tests.support.models import prepared


@pytest.fixture(scope="module")
def lengths(tiny):
    """Gives each prompt's length and max_tokens, in a context of 256."""
    engine = _NoWeights(prepared(tiny))
    tokenizer = Tokenizer(engine.prepared.tokenizer, 256)

    def lengths(*sizes, setting=False, **fields):
        settings = ServerSettings(max_tokens_is_ceiling=setting)
        model = LoadedModel(assignment_for("org/a").wanted, engine, tokenizer, settings=settings)
        request = GenerationRequest(inputs=["a" * size for size in sizes], **fields)
        prompts = build_prompts(request, model, [None] * len(sizes), None)
        return [(len(prompt.tokens), prompt.params.max_tokens) for prompt in prompts]

    return lengths


@pytest.mark.parametrize("asked", [{"setting": True}, {"max_tokens_is_ceiling": True}])
def test_it_is_lowered_for_each_prompt_and_a_full_context_is_still_refused(lengths, asked):
    assert lengths(200, 10, max_tokens=100, **asked) == [(200, 56), (10, 100)]
    assert lengths(300, max_tokens=9000, keep_last_tokens=FIT_CONTEXT, **asked) == [(205, 51)]
    with pytest.raises(RequestError, match="context length"):
        lengths(256, max_tokens=100, **asked)


def test_it_is_no_ceiling_by_default(lengths):
    with pytest.raises(RequestError, match="context length"):
        lengths(200, max_tokens=100)
