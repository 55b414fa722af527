"""The items of a conversation in the plain form that the store keeps, and the chat messages that they add up to."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from hotseat_server.apis.common.openai_shapes import parse_arguments
from hotseat_server.apis.responses.tools import CUSTOM_PARAMETER
from hotseat_server.chat.messages import ChatMessage, PastToolCall
from hotseat_server.http.errors import ApiError

Kind = Literal["system", "user", "assistant", "reasoning", "function_call", "custom_call", "result", "tools"]
_CALLS = ("function_call", "custom_call")
_BY_ASSISTANT = ("assistant", "reasoning", *_CALLS)


class Item(NamedTuple):
    kind: Kind
    text: str
    """A call has its arguments or its input here, and additional tools have their JSON."""
    call_id: str = ""
    name: str = ""
    """The flat name of the tool that was called."""


def to_messages(items: Sequence[Item]) -> list[ChatMessage]:
    """What the assistant thought, said and called with nobody speaking in between is one message."""
    messages: list[ChatMessage] = []
    call_ids = {item.call_id for item in items if item.kind in _CALLS}
    spoken = (item for item in items if item.kind != "tools")
    for is_assistant, run in itertools.groupby(spoken, lambda item: item.kind in _BY_ASSISTANT):
        if is_assistant:
            messages.append(_assistant_message(list(run)))
        else:
            messages += [_other_message(item, call_ids) for item in run]
    return messages


def _assistant_message(items: Sequence[Item]) -> ChatMessage:
    def joined(kind: Kind) -> str:
        return "\n\n".join(item.text for item in items if item.kind == kind and item.text)

    calls = [
        PastToolCall(
            id=item.call_id,
            name=item.name,
            arguments={CUSTOM_PARAMETER: item.text} if item.kind == "custom_call" else parse_arguments(item.text),
        )
        for item in items
        if item.kind in _CALLS
    ]
    return ChatMessage(role="assistant", content=joined("assistant"), reasoning=joined("reasoning"), tool_calls=calls)


def _other_message(item: Item, call_ids: set[str]) -> ChatMessage:
    if item.kind != "result":
        return ChatMessage(role="system" if item.kind == "system" else "user", content=item.text)
    if item.call_id not in call_ids:
        problem = f"input has the output of the call {item.call_id[:100]!r}, but not the call."
        raise ApiError(400, f"{problem} Send that too, or give its response as previous_response_id.", "input")
    return ChatMessage(role="tool", content=item.text, tool_call_id=item.call_id)
