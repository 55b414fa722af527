"""Reads the streams of the chat dialects."""

import json


def named_events(response):
    """Each frame's `event:` line must be its type."""
    assert response.status_code == 200, response.text
    frames = [frame.split("\n") for frame in response.text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events
