"""Uses the server as an application on the anthropic SDK would, and prints what it got. Takes the URL and the key."""

import json
import sys

import anthropic
from pydantic import BaseModel

URL, KEY, QUESTION, RESULT = sys.argv[1:]
ASK = {"model": "chat", "max_tokens": 4096}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "get_weather", "description": "The weather now.", "input_schema": SCHEMA}]
client = anthropic.Anthropic(base_url=URL, api_key=KEY, max_retries=0)


class Place(BaseModel):
    city: str


def user(content):
    return {"role": "user", "content": content}


def summary(message):
    fields = {"type", "thinking", "text", "name", "input"}
    return {"blocks": [each.model_dump(include=fields) for each in message.content], "stop": message.stop_reason}


def streamed(**fields):
    with client.messages.stream(**fields) as stream:
        return stream.get_final_message()


def tool_loop(send, **fields):
    messages = [user(QUESTION)]
    first = send(**ASK, **fields, messages=messages, tools=TOOLS)
    messages += [
        first.to_param(),
        user([{"type": "tool_result", "tool_use_id": first.content[-1].id, "content": RESULT}]),
    ]
    second = send(**ASK, messages=messages, tools=TOOLS)
    counted = client.messages.count_tokens(model="chat", messages=messages, tools=TOOLS)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens
    return [summary(first), summary(second)]


def runner(**fields):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather now."""
        return RESULT if city == "Paris" else "Unknown"

    turns = client.beta.messages.tool_runner(**ASK, **fields, messages=[user(QUESTION)], tools=[get_weather])
    return summary(turns.until_done())


def refusal(sender=client, **fields):
    try:
        sender.messages.create(**ASK | {"messages": [user("Hi")]} | fields)
    except anthropic.APIStatusError as error:
        return [type(error).__name__, error.body["error"]["type"]]


answers = {
    "create": tool_loop(client.messages.create),
    "stream": tool_loop(streamed, thinking={"type": "enabled", "budget_tokens": 1024}),
    "forced": tool_loop(streamed, tool_choice={"type": "any"}),
    "runner": runner(),
    "streamed runner": runner(stream=True),
    "parse": client.messages.parse(**ASK, messages=[user("Where?")], output_format=Place).parsed_output.city,
    "models": [
        [each.id, each.type, each.max_input_tokens, each.created_at.year > 2000] for each in client.models.list()
    ],
    "refusals": [refusal(client.with_options(api_key="wrong")), refusal(model="other")],
}
print(json.dumps(answers))
