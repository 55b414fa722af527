"""Makes a response from a generation. A whole response is what a stream's last event has, so the two cannot differ."""

import itertools
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from hotseat_engine.api.request import Sample
from hotseat_server.apis.common.logprobs import LogprobWriter
from hotseat_server.apis.responses.outputs import Call, CustomCall, FunctionCall, Message, OutputItem, Reasoning
from hotseat_server.apis.responses.requests import CONTEXT_FULL, ResponseRequest
from hotseat_server.apis.responses.store import raw_fields
from hotseat_server.generation.events import Event, Finish, ReasoningDelta, TextDelta
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import EventStream, Json, sse_frame
from hotseat_spec.errors import openai_error


class ResponseWriter:
    def __init__(self, body: ResponseRequest, response_id: str) -> None:
        self.status, self.is_stored = "in_progress", body.store
        self.items: list[OutputItem] = []
        self._body, self._id, self._created_at = body, response_id, int(time.time())
        self._model = body.model or ""
        self._usage: Json | None = None
        self._error: Json | None = None
        # These tokens have given no text yet.
        self._samples: list[Sample] = []

    @property
    def has_finished(self) -> bool:
        """Whether the model has come to the answer's end."""
        return self._usage is not None

    async def write(self, generation: RunningGeneration) -> AsyncGenerator[Json, None]:
        """Yields a stream's events, up to the last. For a whole response it yields none, which allows a second run."""
        self._model, self.items, self._samples = generation.model_name, [], []
        async with aclosing(generation.stream()) as updates:
            async for _, update in updates:
                if self._body.wants_logprobs:
                    self._samples += update.samples
                events = [each for event in update.events for each in self._add(event, generation)]
                if update.finish:
                    events += self._finish(update.finish, generation)
                for event in events if self._body.stream else ():
                    yield event

    def stop(self, error: ApiError | None) -> None:
        """Ends it where it stands. With no error, the client has left."""
        self.status = "failed" if error else "cancelled"
        if error:
            code = error.code or ("invalid_request" if error.status < 500 else "server_error")
            self._error = openai_error(error)["error"] | {"code": code}
        if self.items and self.items[-1].status == "in_progress":
            self.items[-1].close("incomplete")

    def own_fields(self) -> Json:
        """All but the fields that the response repeats from its request."""
        return self._head() | {
            "status": self.status,
            "output": [item.body() for item in self.items],
            "usage": self._usage,
            "error": self._error,
            "incomplete_details": {"reason": "max_output_tokens"} if self.status == "incomplete" else None,
        }

    def response(self) -> Json:
        return raw_fields(self._body.echo) | self.own_fields()

    def progress(self, kind: str = "in_progress") -> Json:
        """An event that says that the response is under way. The output is left to the other events."""
        empty: Json = {"status": "in_progress", "output": [], "usage": None, "error": None, "incomplete_details": None}
        return {"type": f"response.{kind}", "response": self._head() | empty}

    def last_events(self) -> list[Json]:
        # OpenAI's SDKs raise at an event with an `error`, and Codex reads only response.failed.
        errors = [self._error | {"type": "error", "error": self._error}] if self._error else []
        return [*errors, {"type": f"response.{self.status}", "response": self.own_fields()}]

    def _head(self) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._model,
            "previous_response_id": self._body.previous_response_id,
            "store": self.is_stored,
        }

    def _add(self, event: Event, generation: RunningGeneration) -> list[Json]:
        item, index = self.items[-1] if self.items else None, len(self.items)
        if isinstance(event, TextDelta):
            if isinstance(item, Message):
                return item.add(event.text, self._take_logprobs(generation))
            logprobs = self._take_logprobs(generation, first_text=event.text)
            return self._open(message := Message(self._id, index)) + message.add(event.text, logprobs)
        self._samples = self._samples[-1:]
        if isinstance(event, ReasoningDelta):
            events = [] if isinstance(item, Reasoning) else self._open(Reasoning(self._id, index))
            return events + self.items[-1].add(event.text)
        if isinstance(item, Call) and item.call.index == event.index:
            return item.add(event.arguments)
        tool = self._body.toolbox.called(event.name)
        call = (CustomCall if tool.is_custom else FunctionCall)(self._id, index, event, tool)
        return self._open(call) + call.add(event.arguments)

    def _open(self, item: OutputItem) -> list[Json]:
        events = self.items[-1].close("completed") if self.items else [self.progress()]
        self.items.append(item)
        return events + item.open()

    def _take_logprobs(self, generation: RunningGeneration, first_text: str = "") -> list[Json]:
        """Those of the tokens since the last text. Before a message's first text, some tokens were only markers."""
        if not self._samples:
            return []
        samples, self._samples = self._samples, []
        model = generation.model
        if first_text and self.items:
            lengths = itertools.accumulate(len(model.tokenizer.token_bytes(each.token)) for each in reversed(samples))
            wanted = len(first_text.encode())
            samples = samples[-1 - sum(length < wanted for length in lengths) :]
        writer = LogprobWriter(model.tokenizer, model.settings.return_tokens_as_token_ids)
        return list(writer.for_chat(samples)["content"])

    def _finish(self, finish: Finish, generation: RunningGeneration) -> list[Json]:
        is_cut_short, events = finish.reason == "length", []
        # Agents ask again until a response has a message or a call.
        if not self.items or (not is_cut_short and all(isinstance(item, Reasoning) for item in self.items)):
            events = self._open(Message(self._id, len(self.items)))
        self.status = "incomplete" if is_cut_short else "completed"
        # A stop string may have ended the answer inside a call.
        is_broken = isinstance(self.items[-1], Call) and finish.reason != "tool_calls"
        events += self.items[-1].close("incomplete" if is_broken else self.status)
        self._usage = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }
        has_no_room = generation.completion_tokens >= generation.prompts[0].max_answer_tokens
        if is_cut_short and has_no_room and self._body.max_tokens is None:
            # Codex would send an incomplete response's request again, and shortens its history only for this code.
            problem = f"This model's maximum context length is {self._usage['total_tokens']} tokens"
            self.stop(ApiError(400, f"{problem}, and the answer has filled it.", "input", CONTEXT_FULL))
        return events


def event_stream(writer: ResponseWriter, echo: bytes) -> EventStream:
    """Numbers the events. OpenAI's SDK needs response.created first, so that precedes even a ping or an error."""
    count = 0

    def encode(event: Json) -> bytes:
        data, opening = sse_frame(event, event["type"].encode()), b'"response":'
        # The echo's fields go at the start of the response's object.
        return data.replace(opening + b"{", opening + echo[:-1] + b",", 1) if "response" in event else data

    def frame(*events: Json) -> bytes:
        nonlocal count
        if not count:
            events = (writer.progress("created"), *events)
        first, count = count, count + len(events)
        return b"".join(encode(event | {"sequence_number": number}) for number, event in enumerate(events, first))

    def frame_error(error: ApiError) -> bytes:
        writer.stop(error)
        return frame(*writer.last_events())

    # pydantic-ai warns of an event that it does not know, so a ping is one that OpenAI sends too.
    return EventStream(frame=frame, frame_error=frame_error, ping=lambda: frame(writer.progress()))
