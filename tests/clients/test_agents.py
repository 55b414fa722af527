"""Real agents finish a tool loop through /v1/responses, given only a URL, a model and a key."""

import json

import pytest

from tests.clients.tools import HERE, run_agent
from tests.support.batch import jsonl, request, results, started
from tests.support.scripted import ANSWER, QUESTION, RESULT, WEATHER, call, thought, write_scripted
from tests.support.server import Server, manifest

pytestmark = pytest.mark.xdist_group("agents")

KEY, TASK = "agents-key", "Look at your goal."
# Codex's tool, which is in a namespace, only reads its own state and runs no command.
SCRIPT = {
    "As JSON": '{"sky": "clear"}',
    TASK: thought("Hm.") + call("goals__get_goal"),
    '"goal"': "I have none.",
    **WEATHER,
}
CODEX_CONFIG = """
model = "chat"
model_provider = "hotseat"
check_for_update_on_startup = false
[analytics]
enabled = false
[features]
plugins = false
[model_providers.hotseat]
name = "Hotseat"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    path = folder / "chat.yaml"
    path.write_text(manifest(write_scripted(folder / "model", SCRIPT)))
    with Server(folder, "-f", path, "--api-key", KEY, "--cpu-threads", 1, key=KEY) as server:
        server.settled()
        server.manifest = path
        yield server
        assert "Traceback" not in server.log


def run(server, home, *command):
    return run_agent(*command, home=home, env={"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY})


def run_codex(server, home, prompt):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=server.url))
    output = run_agent(
        "codex", "exec", "--json", "--skip-git-repo-check", prompt, home=home, env={"OPENAI_API_KEY": KEY}
    )
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.parametrize("library", ["agents", "pydantic_ai"])
def test_a_python_agent_calls_its_tool_and_answers_whole_streamed_and_typed(server, tmp_path, library):
    output = run(server, tmp_path, "python", HERE / "agents_client.py", library, "chat", QUESTION, RESULT)
    assert json.loads(output.splitlines()[-1]) == {"answers": [ANSWER, ANSWER, "clear"], "cities": ["Paris"] * 3}


def test_vercels_sdk_refers_to_its_first_turn_in_the_second(server, tmp_path):
    output = run(server, tmp_path, "node", HERE / "vercel_client.cjs", "chat", QUESTION, RESULT)
    referred = [[], ["rs"], ["rs", "rs", "msg"], ["rs", "rs", "msg", "rs"]]
    assert json.loads(output.splitlines()[-1]) == {
        "answers": [ANSWER] * 2,
        "cities": ["Paris"] * 2,
        "referred": referred,
    }


def test_codex_calls_its_tool_and_answers(server, tmp_path):
    *events, last = run_codex(server, tmp_path, TASK)
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert [item["text"] for item in items if item["type"] == "agent_message"] == ["I have none."], events
    assert (last["type"], last["usage"]["cached_input_tokens"] > 0) == ("turn.completed", True)


def test_codex_recognizes_a_full_context(server, tmp_path):
    with pytest.raises(AssertionError, match="ran out of room in the model's context window"):
        run_codex(server, tmp_path, "a" * 70_000)


def test_a_stored_response_outlasts_a_switch(server, tmp_path):
    first = server.openai.responses.create(model="chat", input=QUESTION, tools=[{"name": "get_weather"}])
    other = write_scripted(tmp_path / "other", {RESULT: "Another model."})
    before = server.manifest.read_text()
    server.settled(server.edit(server.manifest, manifest(other)))
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": RESULT}
    second = server.openai.responses.create(model="chat", input=[result], previous_response_id=first.id)
    assert second.output_text == "Another model."
    server.settled(server.edit(server.manifest, before))


def test_a_batch_runs_responses_on_its_own_engine_and_on_a_server(server, tmp_path):
    source, bodies = tmp_path / "in", {"asked": {"input": RESULT}, "lost": {"previous_response_id": "resp_a"}}
    source.write_text(jsonl(*(request(name, "/v1/responses") | {"body": body} for name, body in bodies.items())))
    for flag, value, more in (("-f", server.manifest, ()), ("--server", server.url, ("--api-key", KEY))):
        with started("-i", source, "-o", tmp_path / "out", "--overwrite", flag, value, *more) as batch:
            assert batch.wait(120) == 3
        asked, lost = sorted(results((tmp_path / "out").read_bytes()), key=lambda each: each["custom_id"])
        assert asked["response"]["body"]["output"][-1]["content"][0]["text"] == ANSWER
        assert (asked["response"]["body"]["store"], lost["error"]["code"]) == (
            bool(more),
            "previous_response_not_found",
        )
