"""Reads the streams of the chat dialects."""

import json

from pydantic_core import from_json


def named_events(response):
    """Each frame's `event:` line must be its type."""
    assert response.status_code == 200, response.text
    frames = [frame.split("\n") for frame in response.text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def joined_message(events):
    """The message that Anthropic's events add up to. It checks their order."""
    start, *middle, end, stop = [event for event in events if event["type"] != "ping"]
    assert (start["type"], end["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    blocks, block, arguments = start["message"]["content"], None, ""
    for event in middle:
        assert (event["index"], block is None) == (len(blocks), event["type"] == "content_block_start")
        if block is None:
            block, arguments = event["content_block"], ""
        elif event["type"] == "content_block_stop":
            blocks.append(block | {"input": from_json(arguments, allow_partial=True)} if arguments else block)
            block = None
        elif event["delta"]["type"] == "input_json_delta":
            arguments += event["delta"]["partial_json"]
        else:
            field = event["delta"]["type"].removesuffix("_delta")
            block[field] += event["delta"][field]
    assert block is None
    return start["message"] | end["delta"] | {"usage": end["usage"]}
