"""Response bodies. A whole answer is built like one streamed chunk that holds every token, so the two cannot differ."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from hotseat_engine.request import Sample
from hotseat_engine.tokenizer import Tokenizer
from hotseat_server.errors import ApiError

Json = dict[str, Any]


class Choice(ABC):
    """Writes one choice of an answer, at once or in pieces."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, index: int, tokenizer: Tokenizer, streamed: bool) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._streamed = streamed

    def write(self, text: str, samples: Sequence[Sample], finish_reason: str | None) -> Json:
        """What is new since the last call."""
        logprobs = None if samples[0].logprob is None else self._logprobs(samples)
        return {"index": self._index, **self._content(text), "logprobs": logprobs, "finish_reason": finish_reason}

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, samples: Sequence[Sample]) -> Json: ...

    def _text_of(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")


class TextChoice(Choice):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, samples: Sequence[Sample]) -> Json:
        tokens = [self._text_of(sample.token) for sample in samples]
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [sample.logprob for sample in samples],
            "top_logprobs": [self._top(sample) for sample in samples],
            "text_offset": offsets,
        }

    def _top(self, sample: Sample) -> Json:
        top: Json = {}
        for token, logprob in [*sample.top_logprobs, (sample.token, sample.logprob)]:
            # Of tokens that read the same, the likeliest keeps the key.
            top.setdefault(self._text_of(token), logprob)
        return top


class ChatChoice(Choice):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _has_role = False

    def _content(self, text: str) -> Json:
        # Clients join the strings of all deltas, so the role is said once.
        role = {} if self._has_role else {"role": "assistant"}
        self._has_role = True
        return {"delta" if self._streamed else "message": {**role, "content": text}}

    def _logprobs(self, samples: Sequence[Sample]) -> Json:
        return {
            "content": [
                self._entry(sample.token, sample.logprob)
                | {"top_logprobs": [self._entry(*top) for top in sample.top_logprobs]}
                for sample in samples
            ]
        }

    def _entry(self, token: int, logprob: float | None) -> Json:
        data = self._tokenizer.token_bytes(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


def usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
