"""Response bodies. A whole answer is built like one streamed chunk that holds every token, so the two cannot differ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from msgspec.structs import replace

from hotseat_engine.api.request import Delta, Sample
from hotseat_server.apis.openai.calls import Call, CallReader, detect_format
from hotseat_server.apis.openai.reasoning import ReasoningReader
from hotseat_server.apis.openai.requests import ChatRequest, CompletionRequest, OpenAIRequest
from hotseat_server.generation.logprobs import Logprobs
from hotseat_server.generation.pipeline import Run
from hotseat_server.http.reply import Json


class Choice(ABC):
    """Writes one choice of an answer, at once or in pieces."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIRequest, run: Run, index: int) -> None:
        as_ids, settings = body.return_tokens_as_token_ids, run.served.settings
        self._index = index
        self._prompt = run.prompts[index // body.n]
        self._prompt_logprobs = body.prompt_logprobs
        self._logprobs = Logprobs(
            run.served.tokenizer, settings.return_tokens_as_token_ids if as_ids is None else as_ids
        )
        self._is_first = True

    def write(self, deltas: Sequence[Delta]) -> Json | None:
        """What is new since the last call, or None if that is nothing."""
        last, scores = deltas[-1], deltas[0].prompt_samples
        choice: Json = {"index": self._index, "finish_reason": last.finish_reason, "stop_reason": last.stop_reason}
        samples = [delta.sample for delta in deltas if delta.sample is not None]
        is_news = self._fill(choice, "".join(delta.text for delta in deltas), samples, scores or [])
        if scores and self._prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(scores, self._prompt_logprobs)
        was_first, self._is_first = self._is_first, False
        return choice if is_news or was_first or choice["logprobs"] or last.finish_reason else None

    @abstractmethod
    def _fill(self, choice: Json, text: str, samples: list[Sample], scores: list[Sample]) -> bool:
        """Adds the content and the logprobs, and says whether there was content."""


class TextChoice(Choice):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, run: Run, index: int) -> None:
        super().__init__(body, run, index)
        self._body = body
        self._echo = ""
        if body.echo:
            given = body.given_prompts()[index // body.n]
            is_whole = isinstance(given, str) and not body.may_be_cut(self._prompt.tokens)
            self._echo = str(given) if is_whole else run.served.tokenizer.decode(self._prompt.tokens)

    def _fill(self, choice: Json, text: str, samples: list[Sample], scores: list[Sample]) -> bool:
        count = self._body.logprobs
        if self._body.echo and self._is_first:
            text = self._echo + text
            self._logprobs.expect_prompt(self._echo, len(scores))
            samples = [replace(score, top_logprobs=score.top_logprobs[:count]) for score in scores] + samples
        choice.update(
            text=text,
            logprobs=None
            if count is None
            else self._logprobs.for_completion(samples, self._prompt.params.skip_special_tokens),
        )
        return bool(text)


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, run: Run, index: int) -> None:
        super().__init__(body, run, index)
        tokenizer, settings, last = run.served.tokenizer, run.served.settings, body.messages[-1]
        self._body = body
        self._role = settings.response_role if body.starts_a_message else last.role
        self._echo = last.content if body.echo and last.role == self._role else ""
        # A grammar leaves no room to think.
        may_think = settings.reasoning_parser != "none" and self._prompt.params.grammar is None
        self._reasoning = ReasoningReader(tokenizer.decode(self._prompt.tokens[-16:])) if may_think else None
        form = body.call_format(run.served)
        self._calls = CallReader(form, {tool.function.name for tool in body.tools}) if form else None
        self._new_id = detect_format(body.template(tokenizer), settings.tool_call_parser).new_id
        self._num_calls = 0

    def _fill(self, choice: Json, text: str, samples: list[Sample], scores: list[Sample]) -> bool:
        thought, content, calls = self._take_apart(text, is_last=choice["finish_reason"] is not None)
        # Clients join the strings of all deltas, so the role is said once.
        message: Json = (
            {"role": self._role, "content": self._echo + content} if self._is_first else {"content": content}
        )
        if thought:
            message.update(reasoning_content=thought, reasoning=thought)
        if written := [self._write_call(call) for call in calls if self._body.may_call_several or not self._num_calls]:
            message["tool_calls"] = written
        if self._num_calls:
            message["content"] = message["content"] or None
            choice["finish_reason"] = "tool_calls" if choice["finish_reason"] == "stop" else choice["finish_reason"]
        choice["delta" if self._body.stream else "message"] = message
        choice["logprobs"] = self._logprobs.for_chat(samples) if self._body.logprobs else None
        return bool(thought or content or written)

    def _take_apart(self, text: str, is_last: bool) -> tuple[str, str, list[Call]]:
        thought = ""
        if self._reasoning is not None:
            thought, text = self._reasoning.feed(text)
            if is_last:
                more_thought, more_text = self._reasoning.finish()
                thought, text = thought + more_thought, text + more_text
        if self._calls is None:
            return thought, text, []
        parts = [*self._calls.feed(text), self._calls.finish() if is_last else ""]
        calls = [part for part in parts if isinstance(part, Call)]
        return thought, "".join(part for part in parts if isinstance(part, str)), calls

    def _write_call(self, call: Call) -> Json:
        place = {"index": self._num_calls} if self._body.stream else {}
        self._num_calls += 1
        function = {"name": call.name, "arguments": call.arguments}
        return place | {"id": self._new_id(), "type": "function", "function": function}


def usage(run: Run) -> Json:
    return {
        "prompt_tokens": run.prompt_tokens,
        "completion_tokens": run.completion_tokens,
        "total_tokens": run.prompt_tokens + run.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": run.cached_tokens},
    }
