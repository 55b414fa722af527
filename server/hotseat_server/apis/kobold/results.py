"""Formats events and errors as KoboldCpp does."""

from hotseat_engine.api.request import Sample
from hotseat_server.apis.common.logprobs import LogprobWriter
from hotseat_server.generation.events import ChoiceUpdate, Finish
from hotseat_server.generation.generation import RunningGeneration
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import EventStream, Json, sse_frame
from hotseat_spec.errors import kobold_error


def _error_frame(error: ApiError) -> bytes:
    # KoboldAI Lite prints the token of any event, and SillyTavern shows what is under `error`.
    return sse_frame(kobold_error(error) | {"token": "", "error": {"message": str(error)}}, b"error")


# The stream has no terminator, since SillyTavern parses every event of it as JSON.
EVENT_STREAM = EventStream(frame=lambda body: sse_frame(body, b"message"), frame_error=_error_frame)


class KoboldResult:
    """Collects one choice, which can be read at any time."""

    def __init__(self) -> None:
        # An aborted generation never finishes, and is reported as having reached its length.
        self.finish = Finish("length", None)
        self._texts: list[str] = []
        self._samples: list[Sample] = []

    def add(self, update: ChoiceUpdate) -> str:
        """Returns the text that the update adds."""
        self.finish = update.finish or self.finish
        self._samples += update.samples
        self._texts.append(text := update.text)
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
            "prompt_tokens": generation.prompt_tokens if generation else 0,
            "completion_tokens": len(self._samples),
        }
