"""The Responses API on a real server, whose model follows a script."""

import json

import httpx
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import ANSWER, QUESTION, RESULT, WEATHER, call, write_scripted
from tests.support.server import wait_for

CONTEXT, PATCH = 1024, 'a\n"é😀'
SCRIPT = {
    "Edit": call("files__patch", input=PATCH),
    "Both": "Wait." + call("get_weather", city="A") + call("get_weather"),
    "JSON": '{"sky": "blue"}',
    **WEATHER,
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "name": "get_weather", "parameters": PARAMETERS}]
FILES = {"type": "namespace", "name": "files", "description": "", "tools": [{"type": "custom", "name": "patch"}]}
USER = {"role": "user", "content": QUESTION}


@pytest.fixture(scope="module")
def server(empty, tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("responses") / "chat", SCRIPT, CONTEXT)
    assert empty.http.post("/v1/model/load", json={"model": str(folder)}).is_success
    return empty


def create(server, **body):
    response = server.http.post("/v1/responses", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def refusal(server, **body):
    response = server.http.post("/v1/responses", json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def stream(server, **body):
    response = server.http.post("/v1/responses", json=body | {"stream": True})
    assert response.status_code == 200, response.text
    frames = [frame.split("\n") for frame in response.text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[0]["type"] == "response.created"
    return events


def said(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def summary(response):
    return [(item["type"], item["status"], said(item)) for item in response["output"]]


def result_of(response):
    return {"type": "function_call_output", "call_id": response["output"][-1]["call_id"], "output": RESULT}


def test_a_tool_loop_gives_one_prompt_whether_its_history_is_sent_continued_or_referred_to(server):
    first = create(server, input=QUESTION, tools=TOOLS, instructions="Be brief.")
    assert [said(item) for item in first["output"]] == ["I need a tool.", '{"city": "Paris"}']
    thought, called = first["output"]
    references = [{"type": "item_reference", "id": thought["id"]}, {"id": called["id"]}]
    answers = [
        create(server, input=[USER, thought, called, result_of(first)], tools=TOOLS),
        create(server, input=[result_of(first)], previous_response_id=first["id"], tools=TOOLS),
        create(server, input=[USER, *references, result_of(first)], tools=TOOLS),
    ]
    assert [said(answer["output"][-1]) for answer in answers] == [ANSWER] * 3
    usage = answers[-1]["usage"]
    assert {answer["usage"]["input_tokens"] for answer in answers} == {usage["input_tokens"]}
    assert usage["input_tokens_details"]["cached_tokens"] > 0
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]
    forgetful = create(server, input=[USER, called, result_of(first)], tools=TOOLS)
    assert forgetful["usage"]["input_tokens"] < usage["input_tokens"]


@pytest.mark.parametrize("limit", [None, 9, 60])
@pytest.mark.parametrize("question", [QUESTION, RESULT, "Edit", "Both"])
def test_a_stream_adds_up_to_the_whole_response_in_the_types_of_openais_sdk(server, question, limit):
    body = {"input": question, "tools": [*TOOLS, FILES, {"type": "web_search"}], "max_output_tokens": limit}
    whole, events = create(server, **body), stream(server, **body)
    Response.model_validate(whole)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    final = events[-1]["response"]
    assert (summary(final), events[-1]["type"]) == (summary(whole), f"response.{whole['status']}")
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    for item in final["output"]:
        assert "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) == said(item)
    assert server.http.get(f"/v1/responses/{final['id']}").json() == final
    if limit == 9:
        assert (whole["status"], whole["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


def test_a_custom_tool_in_a_namespace_is_called_by_its_own_name_and_stays_for_the_chain(server):
    added = {"type": "additional_tools", "role": "developer", "tools": [FILES]}
    first = create(server, input=[added, {"role": "user", "content": [{"type": "input_text", "text": "Edit"}]}])
    (called,) = first["output"]
    wanted = {"type": "custom_tool_call", "namespace": "files", "name": "patch", "input": PATCH}
    assert called.items() >= wanted.items()
    result = {"type": "custom_tool_call_output", "call_id": called["call_id"], "output": "Edit"}
    assert create(server, input=[result], previous_response_id=first["id"])["output"][0].items() >= wanted.items()


def test_tool_choice_and_parallel_tool_calls_bound_the_calls(server):
    def kinds(**body):
        return [item["type"] for item in create(server, input="Both", tools=TOOLS, **body)["output"]]

    assert kinds() == ["message", "function_call", "function_call"]
    assert kinds(parallel_tool_calls=False) == ["message", "function_call"]
    assert kinds(tool_choice="none") == ["message"]
    forced = create(server, input=RESULT, tools=TOOLS, tool_choice=TOOLS[0], max_output_tokens=80)
    assert [item.get("name") for item in forced["output"]] == [None, "get_weather"]


def test_a_response_repeats_its_request_as_valid_json(server):
    body = '{"input": "Hi", "instructions": "é\u2028", "metadata": {"a": [1e999]}, "stream": %s}'
    whole, streamed = (server.http.post("/v1/responses", content=body % each) for each in ("false", "true"))
    for response in (whole.json(), json.loads(streamed.text.strip().splitlines()[-1][6:])["response"]):
        assert (response["instructions"], response["metadata"]) == ("é\u2028", {"a": [None]})


def test_no_tokens_and_several_candidates_give_one_answer_in_both_dialects(server):
    assert summary(create(server, input="Hi", max_output_tokens=0)) == [("message", "incomplete", "")]
    assert summary(stream(server, input="Hi", best_of=2)[-1]["response"]) == [("message", "completed", "Hello.")]
    message = server.http.post("/v1/messages", json={"messages": [USER], "max_tokens": 0}).json()
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")


def test_a_call_that_a_stop_string_cuts_is_incomplete(server):
    called = create(server, input=QUESTION, tools=TOOLS, stop=["ris"])["output"][-1]
    assert (called["status"], called["arguments"]) == ("incomplete", '{"city": "Pa')


def test_a_schema_shapes_the_answer_and_leaves_room_for_a_call(server):
    schema = {"type": "object", "properties": {"sky": {"enum": ["grey"]}}, "required": ["sky"]}
    body = {"tools": TOOLS, "text": {"format": {"type": "json_schema", "name": "a", "schema": schema, "strict": True}}}
    assert json.loads(said(create(server, input="JSON", **body)["output"][0])) == {"sky": "grey"}
    assert create(server, input=QUESTION, **body)["output"][-1]["type"] == "function_call"


def test_logprobs_are_those_of_the_messages_tokens(server):
    (part,) = create(server, input=RESULT, top_logprobs=2)["output"][-1]["content"]
    assert "".join(entry["token"] for entry in part["logprobs"]) == part["text"] == ANSWER
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}


def test_a_full_context_is_a_failed_response_in_a_stream(server):
    assert refusal(server, input="a" * CONTEXT)["code"] == "context_length_exceeded"
    filled = stream(server, input="Hi", ignore_eos=True, instructions="a" * (CONTEXT - 70))
    refused = stream(server, input="a" * CONTEXT)
    for events in (refused, filled):
        assert events[-1]["type"] == "response.failed"
        assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert [events[-1]["response"]["store"] for events in (refused, filled)] == [False, True]
    assert said(filled[-1]["response"]["output"][0]).startswith("Hello.")
    with (
        pytest.raises(openai.APIError, match="maximum context length"),
        server.openai.responses.stream(model="chat", input="a" * CONTEXT) as events,
    ):
        events.until_done()


def test_a_response_is_found_only_by_its_key_and_only_while_all_its_chain_is_stored(server):
    first = create(server, input="Hi")
    second = create(server, input="Hi", previous_response_id=first["id"])
    with httpx.Client(base_url=server.url, trust_env=False) as other:
        assert other.get(f"/v1/responses/{first['id']}").status_code == 404
        assert other.delete(f"/v1/responses/{first['id']}").status_code == 404
        for body in ({"previous_response_id": first["id"]}, {"input": [{"id": first["output"][0]["id"]}]}):
            assert other.post("/v1/responses", json=body).json()["error"]["code"].endswith("_not_found")
    server.openai.responses.delete(first["id"])
    error = refusal(server, input="Hi", previous_response_id=second["id"])
    assert (error["code"], first["id"] in error["message"]) == ("previous_response_not_found", True)
    unkept = create(server, input="Hi", store=False)
    assert "store: false" in refusal(server, input=[{"id": unkept["output"][0]["id"]}])["message"]


def test_the_part_of_a_stream_that_its_client_left_can_be_referred_to(server):
    body = {"input": "Hi", "stream": True, "ignore_eos": True, "min_tokens": 900, "logit_bias": {"97": 100}}
    with server.http.stream("POST", "/v1/responses", json=body) as response:
        added = next(json.loads(line[6:]) for line in response.iter_lines() if '"item":' in line)
    follow_up = {"input": [{"id": added["item"]["id"]}], "max_output_tokens": 1}
    wait_for(lambda: server.http.post("/v1/responses", json=follow_up).status_code == 200, 10)


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": []}, "input", "required"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content", "input_image"),
        ({"input": [USER, {"type": "compaction"}]}, "input[1]", "compaction"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id", "required"),
        ({"input": [{"type": "function_call_output", "call_id": "x"}]}, "input", "'x', but not the call"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "a"}}, "prompt", "not supported"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "required"),
        ({"tools": [FILES, {"name": "files__patch"}]}, "tools", "files__patch"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom", "name": "b"}}, "tool_choice", "'b'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"max_output_tokens": -1}, "max_output_tokens", "max_output_tokens"),
        ({"temperature": -1, "stream": True}, "temperature", "temperature"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, body, param, words):
    error = refusal(server, **{"input": "Hi"} | body)
    assert (error["param"], words in error["message"]) == (param, True), error
