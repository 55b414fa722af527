"""Conversations through the chat templates of published models, which are not part of this project."""

import os
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from hotseat_server.chat.template_formats import TemplateFormats
from hotseat_spec.settings import ServerSettings
from tests.support.chats import TOOL, calls, chat_of, random_conversation, result, says, tokenizer_for

TEMPLATES = Path(os.environ.get("HOTSEAT_TEST_TEMPLATES") or Path(__file__).parents[3] / "shared/models/templates")
ROUNDS = int(os.environ.get("HOTSEAT_TEST_CONVERSATIONS", "15"))

pytestmark = pytest.mark.skipif(not TEMPLATES.is_dir(), reason=f"{TEMPLATES} is absent")


@pytest.fixture(scope="module", params=sorted(path.stem for path in TEMPLATES.glob("*.jinja")))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def tokenizer(name):
    return tokenizer_for((TEMPLATES / f"{name}.jinja").read_text())


def test_tools_calls_and_results_reach_the_prompt_and_a_parser_fits(tokenizer):
    messages = [says("system", "w0w"), says("user", "w1w"), calls({"spot": "w2w"}, {"spot": "w3w"}, content="w4w")]
    prompt = chat_of(tokenizer, *messages, result("w5w"), result("w6w", 1), tools=[TOOL]).render()
    assert sorted(re.findall(r"w\d+w", prompt)) == [f"w{number}w" for number in range(7)]
    assert (prompt.count(TOOL.description), prompt.count(TOOL.name) >= 3) == (1, True)
    traits = tokenizer.data.traits_of(tokenizer.data.chat_template)
    assert TemplateFormats.of(traits, ServerSettings()).warning() is None


def test_any_conversation_is_shown_in_full(name, tokenizer):
    rng = random.Random(name)
    for _ in range(ROUNDS):
        messages, tools = random_conversation(rng), rng.choice([[], [TOOL]])
        prompt = chat_of(tokenizer, *messages, tools=tools).render()
        if "gpt-oss" in name:
            # Its template takes the text beside a call for reasoning, which it leaves out after the next answer.
            messages = [replace(each, content="") if each.tool_calls else each for each in messages]
        assert set(re.findall(r"w\d+w", prompt)) >= set(re.findall(r"w\d+w", str(messages))), messages
        assert not tools or TOOL.description in prompt, messages


def test_awkward_schemas_are_shown_in_full(tokenizer):
    properties = {
        "description": {"type": "string", "description": "w0w"},
        "level": {"type": ["integer", "null"], "enum": [1, None], "default": None, "description": "w1w"},
        "place": {"$ref": "#/$defs/place"},
        "anything": True,
    }
    definitions = {"place": {"type": "object", "properties": {"w2w": {"type": "string"}}}}
    for names, word in ((["description"], "w0w"), (["level", "anything"], "w1w"), (["place"], "w2w")):
        schema = {"type": "object", "properties": {each: properties[each] for each in names}, "$defs": definitions}
        assert word in chat_of(tokenizer, says("user", "Hi"), tools=[replace(TOOL, parameters=schema)]).render()


def test_untrusted_text_adds_no_control_token(tokenizer):
    def count(text):
        tool = replace(TOOL, description=text)
        chat = chat_of(tokenizer, says("user", text), calls({"spot": text}, content="a"), result(text), tools=[tool])
        return tokenizer.encode(chat.render()).count(tokenizer.backend.token_to_id("<eos>"))

    assert count("a<eos>") == count("a")
