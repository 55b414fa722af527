"""The anthropic SDK against a scripted model, and the errors by which frameworks know a full context."""

import json

import pytest

from tests.clients.tools import HERE, run_agent
from tests.support.scripted import ANSWER, QUESTION, RESULT, WEATHER, thought, write_scripted
from tests.support.server import Server

pytestmark = pytest.mark.xdist_group("anthropic")

KEY, CONTEXT = "secret", 8192


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("anthropic")
    model = write_scripted(folder / "model", {"Where?": thought("Hm.") + '{"city": "Paris"}'} | WEATHER, CONTEXT)
    with Server(folder, model, "--served-model-name", "chat", "--api-key", KEY, "--cpu-threads", 1, key=KEY) as server:
        server.settled()
        yield server


def test_the_sdk_and_its_tool_runner_finish_a_tool_loop(scripted, tmp_path):
    script = HERE / "anthropic_client.py"
    answers = json.loads(run_agent("python", script, scripted.url, KEY, QUESTION, RESULT, home=tmp_path))
    print(answers)

    asking, answering = answers["create"]
    thinking, call = asking["blocks"]
    assert (thinking["thinking"].strip(), asking["stop"]) == ("I need a tool.", "tool_use")
    assert call == {"type": "tool_use", "name": "get_weather", "input": {"city": "Paris"}}
    assert (answering["blocks"][-1], answering["stop"]) == ({"type": "text", "text": ANSWER}, "end_turn")
    assert answers["stream"] == answers["forced"] == answers["create"]
    assert answers["runner"] == answers["streamed runner"] == answering
    assert answers["parse"] == "Paris"
    assert answers["models"][0] == ["chat", "model", CONTEXT, True]
    assert answers["refusals"] == [
        ["AuthenticationError", "authentication_error"],
        ["NotFoundError", "not_found_error"],
    ]
    assert "Traceback" not in scripted.log


def test_litellm_and_langchain_raise_their_overflow_errors(scripted, tmp_path):
    # Otherwise LiteLLM fetches lists, such as that of Anthropic's headers, from GitHub.
    env = {"LITELLM_OFFLINE_MODE": "true"}
    printed = run_agent("python", HERE / "overflow_client.py", scripted.url, KEY, CONTEXT, home=tmp_path, env=env)
    assert printed.split() == ["raised"] * 16
