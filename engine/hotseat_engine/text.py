"""Turns a request's tokens into text as they come, and ends it at a stop string."""

from collections.abc import Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

# Enough of the prompt for a decoder to know that the output's first space does not start a text.
_CONTEXT_TOKENS = 4


class TextStream:
    """All that `add` and `finish` return, joined, is the output up to the first stop string."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoder = self._decoder_after(prompt)
        self._undecoded: list[int] = []
        self._withheld = ""

    def add(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            text = self._decoder.step(self._tokenizer, token)
        except Exception:  # raised bare, when an invalid byte changes how the bytes before it are read
            self._decoder = self._decoder_after(self._undecoded)
            text = self._tokenizer.decode(self._undecoded)
        if text is None:
            return ""
        self._undecoded.clear()
        return self._up_to_stop(text)

    def finish(self) -> str:
        """What was waiting for a character or a stop string that never got completed."""
        if self.stopped:
            return ""
        return self._up_to_stop(self._tokenizer.decode(self._undecoded)) + self._withheld

    def _decoder_after(self, tokens: Sequence[int]) -> DecodeStream:
        # After a broken character the decoder would take the context itself for new text. The cut may be what broke it.
        contexts = (list(tokens[-count:]) for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4))
        whole = (context for context in contexts if not self._tokenizer.decode(context).endswith("\ufffd"))
        return DecodeStream(ids=next(whole, []), skip_special_tokens=True)

    def _up_to_stop(self, new_text: str) -> str:
        text, self._withheld = self._withheld + new_text, ""
        if not self._stops:
            return text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(starts)]
        for start in range(len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                self._withheld = tail
                return text[:start]
        return text
