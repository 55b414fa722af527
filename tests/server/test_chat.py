"""Templates, structured output and forced tools, through the official client's helpers, on the tiny model."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.models import saying

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


class Forecast(pydantic.BaseModel):
    """Gives the weather."""

    place: Place
    days: int = pydantic.Field(ge=1, le=5)


TOOLS = [openai.pydantic_function_tool(Forecast), {"type": "function", "function": {"name": "now", "strict": True}}]


def chat(server, **fields):
    asked = {"model": "chat", "messages": QUESTION, "extra_body": {"temperature": 0, "max_tokens": 60} | fields}
    return server.openai.chat.completions.create(**asked).choices[0]


def prompt_of(server, **fields):
    tokens = server.http.post("/tokenize", json=fields).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_the_stream_helper(server):
    asked = {"model": "chat", "messages": QUESTION, "n": 2, "extra_body": saying("Paris")}
    with server.openai.chat.completions.stream(**asked) as stream:
        said = [event.content for event in stream if event.type == "content.done"]
        final = stream.get_final_completion()
    assert said == [choice.message.content for choice in final.choices] == ["Paris"] * 2


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 100}}, r"\{.*\}"),
        ({"guided_json": json.dumps(Place.model_json_schema())}, r'\{"city": "\w+", "is_capital": \w+\}'),
        ({"guided_json": {"const": [1, 2]}, "guided_whitespace_pattern": "_"}, r"\[_?1_?,_?2_?\]"),
        ({"guided_regex": "[A-Z]{2}[0-9]"}, r"[A-Z]{2}\d"),
        ({"guided_choice": ["Oslo", "Paris"], "guided_json": {}, "guided_grammar": ""}, "Oslo|Paris"),
        ({"guided_grammar": 'root ::= "Answer: " ("yes" | "no")'}, "Answer: (yes|no)"),
        ({"structured_outputs": {"choice": ["Oslo"]}}, "Oslo"),
    ],
)
def test_structured_output(server, fields, pattern):
    choice = chat(server, **fields)
    assert re.fullmatch(pattern, choice.message.content)
    assert choice.finish_reason == "stop"


def test_a_named_tool_is_called_streamed_or_not_and_its_result_can_be_sent_back(server):
    asked = {"model": "chat", "messages": QUESTION, "tools": TOOLS, "temperature": 0}
    asked["tool_choice"] = {"type": "function", "function": {"name": "Forecast"}}
    whole = server.openai.chat.completions.parse(**asked).choices[0]
    with server.openai.chat.completions.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.type, call.function.name) == ("tool_calls", "function", "Forecast")
        assert call.function.parsed_arguments == Forecast.model_validate_json(call.function.arguments)
        assert not choice.message.content
    assert whole.message.tool_calls[0].function.arguments == call.function.arguments

    history = [*QUESTION, whole.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    prompt = prompt_of(server, messages=history, tools=TOOLS)
    assert "Gives the weather." in prompt
    assert f'<tool_call>\n{{"name": "Forecast", "arguments": {call.function.arguments}}}\n</tool_call>' in prompt
    assert "returned:\nSunny\n" in prompt.rpartition("[user]")[2]


def test_a_required_call_is_one_of_the_tools(server):
    answer = server.openai.chat.completions.create(
        model="chat",
        messages=QUESTION,
        tools=TOOLS,
        tool_choice="required",
        parallel_tool_calls=False,
        n=6,
        seed=0,
        stop="a",
    )
    for choice in answer.choices:
        (call,) = choice.message.tool_calls
        if call.function.name == "now":
            assert call.function.arguments == "{}"
        else:
            Forecast.model_validate_json(call.function.arguments)


def test_reasoning_and_a_call_that_the_model_chose_to_make(server):
    text = '<think>Hm.</think>Wait. <tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    choice = chat(server, tools=TOOLS, max_tokens=100, **saying(text))
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Wait.")
    assert (call.function.name, call.function.arguments, choice.finish_reason) == ("now", "{}", "tool_calls")


def test_a_call_that_the_model_begins_is_strict_and_allowed_and_a_schema_leaves_room_for_it(server):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[:1]}}
    asked = {"tools": TOOLS, "tool_choice": allowed, "parallel_tool_calls": False, "max_tokens": 200}
    schema = {"type": "json_schema", "json_schema": {"schema": Place.model_json_schema()}}
    for fields in (saying('Wait. <tool_call>\n{"name": "now"'), saying("<") | {"response_format": schema}):
        (call,) = chat(server, **asked, **fields).message.tool_calls
        Forecast.model_validate_json(call.function.arguments)
    Place.model_validate_json(chat(server, **asked, **saying("{"), response_format=schema).message.content)


def test_a_stop_string_ends_the_answer_and_not_the_thought(server):
    message = chat(server, stop=["\n", "."], **saying("<think>Hm.\nSo.</think>\n\nYes. No")).message
    assert (message.reasoning_content, message.content) == ("Hm.\nSo.", "Yes")


def test_tool_choice_none_gives_the_plain_answer(server):
    assert chat(server, tools=TOOLS, tool_choice="none") == chat(server)


def test_roles_and_null_content(server):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "assistant", "content": None}]
    assert prompt_of(server, messages=messages) == "[system]Be brief.[assistant][assistant]"


def test_the_last_message_can_be_continued_and_echoed(server):
    begun = {"messages": [*QUESTION, {"role": "assistant", "content": "It is, of course,"}], "max_tokens": 6}
    begun |= saying(" Paris")
    assert chat(server, **begun, continue_final_message=True).message.content == " Paris"
    assert chat(server, **begun, continue_final_message=True, echo=True).message.content == "It is, of course, Paris"
    with pytest.raises(openai.BadRequestError, match="cannot both be true"):
        chat(server, **begun, continue_final_message=True, add_generation_prompt=True)


def test_a_users_control_token_is_text_for_a_chat_and_for_tokenize_but_not_in_a_raw_prompt(server):
    messages = [{"role": "user", "content": "a<eos>"}]
    tokens = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens == list(b"[user]a<eos>[assistant]")
    answer = server.openai.chat.completions.create(model="chat", messages=messages, max_tokens=1)
    assert answer.usage.prompt_tokens == len(tokens)
    assert server.http.post("/tokenize", json={"prompt": "a<eos>"}).json()["count"] == 2
