"""Formats events and errors as KoboldCpp does."""

from collections.abc import Sequence

from hotseat_engine.api.request import Sample
from hotseat_server.apis.common.logprobs import LogprobWriter
from hotseat_server.generation.events import Event, Finish, SampledTokens, TextDelta
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import EventStream, Json, sse_frame

_ERROR_TYPES = {401: "unauthorized", 429: "service_unavailable", 503: "service_unavailable"}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "bad_input" if error.status < 500 else "server_error")
    return {"detail": {"msg": str(error), "type": kind}}


def _error_frame(error: ApiError) -> bytes:
    # KoboldAI Lite prints the token of any event, and SillyTavern shows what is under `error`.
    return sse_frame(error_body(error) | {"token": "", "error": {"message": str(error)}}, b"error")


# The stream has no terminator, since SillyTavern parses every event of it as JSON.
EVENT_STREAM = EventStream(frame=lambda body: sse_frame(body, b"message"), frame_error=_error_frame)


class KoboldResult:
    """Collects one choice, which can be read at any time."""

    def __init__(self) -> None:
        # An aborted generation gets no Finish event, and is reported as having reached its length.
        self.finish = Finish("length", None)
        self._texts: list[str] = []
        self._samples: list[Sample] = []

    def add(self, events: Sequence[Event]) -> str:
        """Returns the text that the events add."""
        text = ""
        for event in events:
            if isinstance(event, SampledTokens):
                self._samples += event.samples
            elif isinstance(event, TextDelta):
                text += event.text
            elif isinstance(event, Finish):
                self.finish = event
        self._texts.append(text)
        return text

    def text(self) -> str:
        return "".join(self._texts)

    def write(self, generation: RunningGeneration | None, wants_logprobs: bool) -> Json:
        """`generation` is None if the request was aborted before it reached a model."""
        logprobs = None
        if generation and wants_logprobs:
            writer = LogprobWriter(generation.model.tokenizer)
            logprobs = writer.for_chat(self._samples) | writer.for_completion(self._samples)
        return {
            "text": self.text(),
            "finish_reason": self.finish.reason,
            "logprobs": logprobs,
            "prompt_tokens": generation.usage.prompt_tokens if generation else 0,
            "completion_tokens": len(self._samples),
        }
