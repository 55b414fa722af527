"""Anthropic's Messages API: what reaches the prompt, and what comes back. tests/clients has the real SDK."""

import json

import pytest

from hotseat_server.apis.anthropic.requests import MessagesRequest
from hotseat_server.apis.anthropic.responses import error_body
from hotseat_spec.errors import ApiError
from hotseat_spec.paths import MAX_BODY_BYTES
from tests.server.sayer import CONTEXT
from tests.support.replies import joined_message, named_events
from tests.support.scripted import call, thought

PATH = "/v1/messages"
HI = {"role": "user", "content": "Hi"}
WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
USE = {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Rome"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AA=="}}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}


def text(words):
    return {"type": "text", "text": words}


def says(role, *blocks):
    return {"role": role, "content": list(blocks)}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "t1", "content": content, **fields}


def create(sayer, *pieces, **fields):
    sayer.pieces = pieces or ["Hello."]
    response = sayer.post(PATH, **{"messages": [HI], "max_tokens": 64_000} | fields)
    assert response.status_code == 200, response.text
    return joined_message(named_events(response)) if fields.get("stream") else response.json()


def conversation(**fields):
    return MessagesRequest.parse(json.dumps({"messages": [HI]} | fields).encode()).conversation()


def test_a_message_has_its_blocks_in_order_and_usage_that_leaves_out_cache_reads(sayer, monkeypatch):
    monkeypatch.setattr(sayer, "cached_tokens", 16)
    message = create(sayer, thought("Hm."), "Wait.", call("weather", city="Rome"), call("weather"), tools=[WEATHER])
    thinking, words, first, second = message["content"]
    assert (thinking["type"], thinking["thinking"].strip(), bool(thinking["signature"])) == ("thinking", "Hm.", True)
    assert (words, first | {"id": "t1"}, second["input"]) == (text("Wait."), USE, {})
    assert first["id"] != second["id"]
    assert (message["type"], message["role"], message["stop_reason"]) == ("message", "assistant", "tool_use")
    usage, counted = message["usage"], sayer.post(f"{PATH}/count_tokens", messages=[HI], tools=[WEATHER]).json()
    assert (usage["cache_read_input_tokens"], usage["output_tokens"]) == (16, 5)
    assert counted == {"input_tokens": usage["input_tokens"] + 16}


@pytest.mark.parametrize(
    ("fields", "words", "reason", "sequence"),
    [
        ({}, "a b c", "end_turn", None),
        ({"max_tokens": 2}, "a b", "max_tokens", None),
        ({"stop_sequences": ["z", "b"]}, "a ", "stop_sequence", "b"),
    ],
)
def test_stop_reasons(sayer, fields, words, reason, sequence):
    message = create(sayer, "a", " b", " c", **fields)
    assert (message["content"], message["stop_reason"], message["stop_sequence"]) == ([text(words)], reason, sequence)


def test_max_tokens_is_lowered_to_the_rest_of_the_context(sayer):
    used = create(sayer)["usage"]["input_tokens"]
    assert sayer.params.max_tokens == CONTEXT - used


def test_the_billing_header_never_reaches_the_prompt(sayer):
    create(sayer, system="Be brief.")
    plain, header = sayer.prompt, "x-anthropic-billing-header: cc_version=2.1; cch=1f3a;"
    assert "Be brief." in plain
    for system in (
        [text(header), text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
        f"{header}\nBe brief.",
    ):
        create(sayer, system=system)
        assert sayer.prompt == plain
    assert [message.role for message in conversation(system=[text(header)]).messages] == ["user"]


def test_a_history_keeps_its_thoughts_calls_results_and_later_system_messages():
    found = {"type": "search_result", "title": "T", "source": "S", "content": [text("Warm")]}
    served = [{"type": "server_tool_use", "id": "s"}, {"type": "web_search_tool_result", "content": []}]
    thoughts = [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "Hm.", "signature": "any"}]
    history = [
        {"role": "system", "content": "Two"},
        HI,
        says("user", text("there")),
        says("assistant", *thoughts, *served, text("Wait."), USE),
        says("user", text("Go on"), result([found, {"type": "tool_reference", "tool_name": "map"}])),
        says("user", result("Down", is_error=True)),
        {"role": "system", "content": "Later"},
    ]
    messages = conversation(system="One", messages=history).messages
    assert [(message.role, message.content, message.tool_call_id) for message in messages] == [
        ("system", "One\n\nTwo", ""),
        ("user", "Hi\n\nthere", ""),
        ("assistant", "Wait.", ""),
        ("tool", "T\nS\nWarm\n\nThe tool map is available.", "t1"),
        ("tool", "Error: Down", "t1"),
        ("user", "Go on", ""),
        ("system", "Later", ""),
    ]
    assert (messages[2].reasoning, messages[2].tool_calls[0].arguments) == ("Hm.", {"city": "Rome"})


def test_a_document_of_text_is_read():
    plain = {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "One"}}
    pieces = {"type": "document", "source": {"type": "content", "content": [text("Two"), text("Three")]}}
    messages = conversation(messages=[says("user", result([pieces]), plain, text("Sum up"))]).messages
    assert [message.content for message in messages] == ["Two\nThree", "T\nC\nOne\n\nSum up"]


def test_a_final_assistant_message_is_continued(sayer):
    assert create(sayer, "B)", messages=[HI, {"role": "assistant", "content": "It is ("}])["content"] == [text("B)")]
    assert sayer.prompt.endswith("assistant\nIt is (")
    assert conversation(messages=[HI, says("assistant")]) == conversation()


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", None, False)),
        ({"type": "any"}, ("required", None, True)),
        ({"type": "tool", "name": "weather"}, ("required", "weather", False)),
        ({"type": "none"}, ("none", None, True)),
    ],
)
def test_tool_choice_among_the_tools_that_are_not_anthropics(choice, expected):
    chat = conversation(tools=[SEARCH, WEATHER, {"type": "mcp_toolset"}], tool_choice=choice)
    assert [tool.name for tool in chat.tools] == ["weather"]
    assert (chat.tool_choice, chat.required_tool, chat.parallel_tool_calls) == expected


@pytest.mark.parametrize(
    ("thinking", "effort", "expected"),
    [
        (None, None, None),
        (None, "low", "low"),
        ({"type": "disabled"}, "high", "none"),
        ({"type": "adaptive"}, None, "medium"),
        ({"type": "adaptive"}, "max", "high"),
        ({"type": "enabled", "budget_tokens": 1024}, None, "low"),
        ({"type": "enabled", "budget_tokens": 31_999}, None, "high"),
    ],
)
def test_effort(thinking, effort, expected):
    assert conversation(thinking=thinking, output_config={"effort": effort}).reasoning_effort == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_thought_that_is_omitted_comes_back_in_its_signature(sayer, stream):
    pieces, omitted = (thought("Où?"), "Here."), {"type": "adaptive", "display": "omitted"}
    assert create(sayer, *pieces, thinking={"type": "disabled"}, stream=stream)["content"] == [text("Here.")]
    blocks = create(sayer, *pieces, thinking=omitted, stream=stream)["content"]
    assert blocks[0]["thinking"] == ""
    assert conversation(messages=[HI, says("assistant", *blocks), HI]).messages[1].reasoning.strip() == "Où?"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [says("assistant")]}, "messages must have some content"),
        ({"messages": [says("user", IMAGE)]}, "messages[0].content[0].type: image blocks are not supported"),
        ({"messages": [says("user", result([IMAGE]))]}, "content[0].content[0].type: image blocks"),
        ({"messages": [says("user", PDF)]}, "content[0].source.type: a document's source must be text"),
        ({"messages": [says("user", "Hi")]}, "messages[0].content[0]: must be an object."),
        ({"messages": [says("user", {"type": "container_upload"})]}, "'container_upload' are not supported"),
        ({"messages": [says("user", {"type": "text"})]}, "messages[0].content[0].text is required"),
        ({"messages": [says("user", USE)]}, "belongs in a message with the role assistant"),
        ({"messages": [says("user", text("a" * CONTEXT))]}, "prompt is too long"),
        ({"messages": [says("user", text("a" * 20 * CONTEXT))]}, "prompt is too long"),
        ({"messages": [HI, says("assistant", text("{"))], "output_format": FORMAT}, "a final assistant message"),
        ({"tools": [{"input_schema": {}}]}, "tools[0]: a tool needs a name"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "not among the tools"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice: the type tool needs a name"),
        ({"stop_sequences": ["a" * 100_000]}, "stop_sequences"),
    ],
)
def test_a_bad_request_is_refused_by_name(sayer, fields, words, stream):
    response = sayer.post(PATH, **{"messages": [HI], "stream": stream} | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert words in body["error"]["message"]


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
def test_a_thread_is_refused_with_the_code_that_makes_the_sdk_send_everything(sayer, path):
    response = sayer.post(path, messages=[HI], thread={"type": "create"})
    assert response.status_code == 400
    assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


def test_other_errors_have_their_own_types(sayer):
    responses = [sayer.post(f"{PATH}/batches?beta=true"), sayer.post(PATH, system=" " * MAX_BODY_BYTES)]
    found = [(each.status_code, each.json()["error"]["type"]) for each in responses]
    assert found == [(404, "not_found_error"), (413, "request_too_large")]
    kinds = [error_body(ApiError(status, ""))["error"]["type"] for status in (401, 429, 500, 503)]
    assert kinds == ["authentication_error", "rate_limit_error", "api_error", "overloaded_error"]
