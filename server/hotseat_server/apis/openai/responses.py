"""Formats events as OpenAI does. A whole answer is written like one chunk with all a choice's events."""

from abc import ABC, abstractmethod
from typing import ClassVar

from msgspec.structs import replace

from hotseat_server.apis.common.logprobs import LogprobWriter
from hotseat_server.apis.openai.requests import ChatRequest, CompletionRequest, OpenAIRequest
from hotseat_server.generation.events import ChoiceUpdate, ReasoningDelta, TextDelta, ToolCallDelta
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.http.reply import EventStream, Json, sse_frame
from hotseat_spec.errors import openai_error

EVENT_STREAM = EventStream(
    frame=sse_frame, frame_error=lambda error: sse_frame(openai_error(error)), terminator=b"data: [DONE]\n\n"
)


class ChoiceWriter(ABC):
    """Writes one choice of an answer, at once or in chunks."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIRequest, generation: RunningGeneration, index: int) -> None:
        as_ids, model = body.return_tokens_as_token_ids, generation.model
        self._index = index
        self._prompt_logprobs = body.prompt_logprobs
        prompt, tokenizer = generation.prompt_of(index), model.tokenizer
        self._logprobs = LogprobWriter(
            tokenizer,
            as_ids=model.settings.return_tokens_as_token_ids if as_ids is None else as_ids,
            starts_text=prompt.params.skip_special_tokens and tokenizer.special_ids.issuperset(prompt.tokens),
        )
        self._is_first = True

    def write(self, update: ChoiceUpdate) -> Json | None:
        """The choice for this update, or None if it shows the client nothing new."""
        choice: Json = {"index": self._index, "finish_reason": None, "stop_reason": None}
        if update.finish:
            choice.update(finish_reason=update.finish.reason, stop_reason=update.finish.stop_reason)
        has_content = self._fill(choice, update)
        if self._prompt_logprobs is not None and update.prompt_samples:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(update.prompt_samples, self._prompt_logprobs)
        was_first, self._is_first = self._is_first, False
        return choice if has_content or was_first or choice["logprobs"] or choice["finish_reason"] else None

    @abstractmethod
    def _fill(self, choice: Json, update: ChoiceUpdate) -> bool:
        """Adds the content and the logprobs, and says whether there was content."""


class CompletionWriter(ChoiceWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, generation: RunningGeneration, index: int) -> None:
        super().__init__(body, generation, index)
        prompt = generation.prompt_of(index)
        self._num_logprobs = body.logprobs
        self._hides_special = prompt.params.skip_special_tokens
        self._echo: str | None = None
        if body.echo:
            self._echo = generation.model.tokenizer.decode(prompt.tokens) if prompt.text is None else prompt.text

    def _fill(self, choice: Json, update: ChoiceUpdate) -> bool:
        text, samples, count = update.text, update.samples, self._num_logprobs
        if self._is_first and self._echo is not None:
            self._logprobs.expect_prompt(self._echo, len(update.prompt_samples))
            echoed = [replace(sample, top_logprobs=sample.top_logprobs[:count]) for sample in update.prompt_samples]
            text, samples = self._echo + text, echoed + samples
        choice["text"] = text
        choice["logprobs"] = None if count is None else self._logprobs.for_completion(samples, self._hides_special)
        return bool(text)


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, generation: RunningGeneration, index: int) -> None:
        super().__init__(body, generation, index)
        last = body.messages[-1]
        self._is_stream, self._wants_logprobs = body.stream, body.logprobs
        self._role = generation.model.settings.response_role if body.starts_a_message else last.role
        self._echo = last.content if body.echo and last.role == self._role else ""
        self._num_calls = 0

    def _fill(self, choice: Json, update: ChoiceUpdate) -> bool:
        content = reasoning = ""
        calls: list[Json] = []
        for event in update.events:
            if isinstance(event, TextDelta):
                content += event.text
            elif isinstance(event, ReasoningDelta):
                reasoning += event.text
            else:
                calls.append(self._write_call(event))
        # Clients join the strings of all deltas, so only the first may have the role.
        message: Json = (
            {"role": self._role, "content": self._echo + content} if self._is_first else {"content": content}
        )
        if reasoning:
            message.update(reasoning_content=reasoning, reasoning=reasoning)
        if calls:
            message["tool_calls"] = calls
        if self._num_calls:
            message["content"] = message["content"] or None
        choice["delta" if self._is_stream else "message"] = message
        choice["logprobs"] = self._logprobs.for_chat(update.samples) if self._wants_logprobs else None
        return bool(reasoning or content or calls)

    def _write_call(self, call: ToolCallDelta) -> Json:
        position = {"index": call.index} if self._is_stream else {}
        # Clients would join the ids and the names too, so only a call's first piece has them.
        if call.index < self._num_calls:
            return position | {"function": {"arguments": call.arguments}}
        self._num_calls += 1
        function = {"name": call.name, "arguments": call.arguments}
        return position | {"id": call.id, "type": "function", "function": function}


def write_usage(generation: RunningGeneration) -> Json:
    return {
        "prompt_tokens": generation.prompt_tokens,
        "completion_tokens": generation.completion_tokens,
        "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
    }
