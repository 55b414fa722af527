"""In each chat dialect, a stream adds up to the whole answer, and the three dialects give the same answer.

The answers are random, and so is where their tokens end, which may be inside a marker.
"""

import itertools
import json
import random

import pytest
from pydantic_core import from_json

from tests.support.replies import joined_message, named_events
from tests.support.scripted import call, thought

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
NAMES, SCHEMA, STOP = ("look", "write"), {"type": "object"}, "§"
WORDS = ("a", "b c", " ", "\n", "é", "😀", "\u2028", '"', "\\", "{", "}", "<", "<tool", "</th", "<b>")


def random_text(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(1, 5)))


def random_pieces(rng):
    text = thought(random_text(rng)) if rng.random() < 0.6 else ""
    for _ in range(rng.randint(0, 4)):
        values = {
            name: rng.choice([random_text(rng), 12.5, None, [1, {"x": True}]]) for name in "xy"[: rng.randrange(3)]
        }
        text += call(rng.choice(NAMES), **values) if rng.random() < 0.6 else random_text(rng)
    at = rng.randint(0, len(text))
    text = text[:at] + STOP + text[at:] if rng.random() < 0.4 else text
    cuts = sorted({0, len(text), *(rng.randint(0, len(text)) for _ in range(rng.randint(0, 30)))})
    return [text[start:end] for start, end in itertools.pairwise(cuts)]


def ask_chat(sayer, limit, stops, stream):
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
    fields = {"max_tokens": limit, "stop": stops, "stream": stream, "stream_options": {"include_usage": True}}
    response = sayer.post(CHAT, messages=HI, tools=tools, **fields)
    assert response.status_code == 200, response.text
    frames = response.text.split("\n\n")[:-2] if stream else [response.text]
    bodies = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    choices = [choice for body in bodies for choice in body["choices"]]
    parts, calls = [choice["delta" if stream else "message"] for choice in choices], {}
    for number, each in enumerate(each for part in parts for each in part.get("tool_calls", ())):
        joined = calls.setdefault(each["index"] if stream else number, ["", ""])
        joined[0] += each["function"].get("name", "")
        joined[1] += each["function"].get("arguments", "")
    return {
        "thought": "".join(part.get("reasoning_content", "") for part in parts),
        "text": "".join(part.get("content") or "" for part in parts),
        "calls": list(calls.values()),
        "end": choices[-1]["finish_reason"],
        "usage": bodies[-1]["usage"],
    }


def ask_responses(sayer, limit, stream):
    tools = [{"type": "function", "name": name, "parameters": SCHEMA, "strict": False} for name in NAMES]
    response = sayer.post(RESPONSES, input=HI, tools=tools, max_output_tokens=limit, stream=stream, store=False)
    assert response.status_code == 200, response.text
    events = named_events(response) if stream else []
    answer = events[-1]["response"] if stream else response.json()
    items = [
        [item["type"], item.get("name"), item["arguments"] if "arguments" in item else item["content"][0]["text"]]
        for item in answer["output"]
    ]
    if stream:
        assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == answer["output"]
        deltas = [event for event in events if event["type"].endswith(".delta")]
        for index, item in enumerate(items):
            item[2] = "".join(event["delta"] for event in deltas if event["output_index"] == index)
    return {"items": items, "status": answer["status"], "usage": answer["usage"]}


def ask_messages(sayer, limit, stops, stream):
    tools = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
    response = sayer.post(MESSAGES, messages=HI, tools=tools, max_tokens=limit, stop_sequences=stops, stream=stream)
    assert response.status_code == 200, response.text
    message = joined_message(named_events(response)) if stream else response.json()
    return message | {"id": "", "content": [block | {"id": ""} for block in message["content"]]}


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_adds_up_to_the_whole_answer(sayer, seed):
    rng, ends, most_calls = random.Random(seed), set(), 0
    for _ in range(15):
        sayer.pieces = pieces = random_pieces(rng)
        limit = rng.randint(1, len(pieces) + 1) if rng.random() < 0.35 else 100
        stops = [STOP] if rng.random() < 0.7 else []

        chat, message = ask_chat(sayer, limit, stops, False), ask_messages(sayer, limit, stops, False)
        assert ask_chat(sayer, limit, stops, True) == chat, pieces
        assert ask_messages(sayer, limit, stops, True) == message, pieces
        # The Responses API has no stop strings.
        response = ask_responses(sayer, limit, False)
        assert ask_responses(sayer, limit, True) == response, pieces

        blocks = message["content"]
        assert "".join(block.get("thinking", "") for block in blocks) == chat["thought"]
        assert "".join(block.get("text", "") for block in blocks) == chat["text"]
        calls = [[name, from_json(arguments or "{}", allow_partial=True)] for name, arguments in chat["calls"]]
        assert [[block["name"], block["input"]] for block in blocks if "input" in block] == calls
        if not stops or STOP not in "".join(pieces):
            for kind, field in (("reasoning", "thought"), ("message", "text")):
                assert "".join(item[2] for item in response["items"] if item[0] == kind) == chat[field]
            assert [item[1:] for item in response["items"] if item[0] == "function_call"] == chat["calls"]
        ends.add(message["stop_reason"])
        most_calls = max(most_calls, len(calls))
    assert (len(ends) >= 3, most_calls >= 2) == (True, True)
