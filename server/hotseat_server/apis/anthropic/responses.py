"""Formats events and errors as Anthropic does. A whole answer has the blocks that its stream would have added up to."""

from collections.abc import Iterator
from typing import Any

import pydantic_core

from hotseat_server.apis.anthropic.requests import NO_THREADS, MessagesRequest
from hotseat_server.apis.anthropic.signatures import sign
from hotseat_server.generation.events import ChoiceUpdate, Event, Finish, ReasoningDelta, TextDelta, ToolCallDelta
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.http.body import parse_object
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import EventStream, Json, sse_frame
from hotseat_spec.errors import anthropic_type
from hotseat_spec.paths import PING_EVENT


def error_body(error: ApiError) -> Json:
    details = {"details": {"error_code": NO_THREADS}} if error.code == NO_THREADS else {}
    return {"type": "error", "error": {"type": anthropic_type(error), "message": str(error), **details}}


def _frame(event: Json) -> bytes:
    return sse_frame(event, event["type"].encode())


EVENT_STREAM = EventStream(frame=_frame, frame_error=lambda error: _frame(error_body(error)), ping=lambda: PING_EVENT)


class MessageWriter:
    """Turns updates into a stream's events, and keeps the blocks that those make."""

    def __init__(self, body: MessagesRequest, generation: RunningGeneration, request_id: str) -> None:
        self._generation, self._stops, self._id = generation, body.stop, f"msg_{request_id}"
        # Some models reason whatever they are told, and a client that disabled thinking expects no such block.
        self._drops_thinking = body.thinking is not None and body.thinking.type == "disabled"
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks: list[Json] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        # The open block is known by its first event.
        self._opened_by: Event | None = None
        self._pieces: list[str] = []

    def message(self) -> Json:
        """The message so far, without a block that is still open."""
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._generation.model_name}
        return head | {"content": list(self._blocks), **self._stop, "usage": self._usage()}

    def write(self, update: ChoiceUpdate) -> Iterator[Json]:
        for event in update.events:
            if isinstance(event, ReasoningDelta) and self._drops_thinking:
                continue
            if not self._continues(event):
                yield from self._close()
                self._opened_by = event
                yield self._event("content_block_start", content_block=_empty_block(event))
            self._pieces.append(piece := event.arguments if isinstance(event, ToolCallDelta) else event.text)
            if piece and not (isinstance(event, ReasoningDelta) and self._omits_thinking):
                kind, field = _DELTAS[type(event)]
                yield self._event("content_block_delta", delta={"type": kind, field: piece})
        if update.finish:
            yield from self._close()
            self._stop = self._why_stopped(update.finish)
            yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
            yield {"type": "message_stop"}

    def _continues(self, event: Event) -> bool:
        first = self._opened_by
        if isinstance(event, ToolCallDelta):
            return isinstance(first, ToolCallDelta) and first.index == event.index
        return type(first) is type(event)

    def _close(self) -> Iterator[Json]:
        if (first := self._opened_by) is None:
            return
        block, text = _empty_block(first), "".join(self._pieces)
        if isinstance(first, ReasoningDelta):
            signature = sign(text, is_omitted=self._omits_thinking)
            block.update(thinking="" if self._omits_thinking else text, signature=signature)
            yield self._event("content_block_delta", delta={"type": "signature_delta", "signature": signature})
        else:
            block.update({"text": text} if isinstance(first, TextDelta) else {"input": _as_input(text)})
        yield self._event("content_block_stop")
        self._blocks.append(block)
        self._opened_by, self._pieces = None, []

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "index": len(self._blocks), **fields}

    def _why_stopped(self, finish: Finish) -> Json:
        # A stop string that is only the server's default is the model's own way to end its turn.
        if finish.reason == "stop" and finish.stop_reason in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_reason}
        return {"stop_reason": _STOP_REASONS[finish.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        generation = self._generation
        return {
            "input_tokens": generation.prompt_tokens - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"thinking_tokens": generation.reasoning_tokens},
        }


_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS: dict[type[Event], tuple[str, str]] = {
    TextDelta: ("text_delta", "text"),
    ReasoningDelta: ("thinking_delta", "thinking"),
    ToolCallDelta: ("input_json_delta", "partial_json"),
}


def _empty_block(event: Event) -> Json:
    if isinstance(event, ToolCallDelta):
        return {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
    if isinstance(event, ReasoningDelta):
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _as_input(arguments: str) -> Json:
    """A call that was cut short keeps the arguments that are whole, as it does when the SDK reads its stream."""
    try:
        return parse_object(arguments.encode())
    except ApiError:
        try:
            partial = pydantic_core.from_json(arguments, allow_partial=True, allow_inf_nan=False)
        except ValueError:
            return {}
        return partial if isinstance(partial, dict) else {}
