"""Turns a request's tokens into text as they come, and ends it at a stop string."""

import bisect
from collections.abc import Container, Sequence

import tokenizers
from tokenizers.decoders import DecodeStream

# The decoder is given this much of the prompt. With none, it would strip the space that the output starts with.
_CONTEXT_TOKENS = 4


class Thought:
    """Finds the end of the thought that a text starts with. With an `opener`, the text may also have none."""

    def __init__(self, opener: str, closer: str) -> None:
        # Each marker is emptied once it has been passed.
        self._opener, self._closer = opener, closer
        self._is_over = False
        self._undecided = self._tail = ""

    def split(self, text: str, is_last: bool) -> tuple[str, str]:
        """What the next text adds to the thought, with the white space after that, and what it adds to the answer."""
        searched = 0
        if self._opener:
            text, self._undecided = self._undecided + text, ""
            start = text.lstrip()
            if start.startswith(self._opener):
                searched = len(text) - len(start) + len(self._opener)
            elif self._opener.startswith(start) and not is_last:
                self._undecided = text
                return "", ""
            else:
                self._is_over = True
            self._opener = ""
        if self._is_over:
            return "", text
        answer = text
        if self._closer:
            window = self._tail + text[searched:]
            _, found, answer = window.partition(self._closer)
            self._tail, self._closer = window[-len(self._closer) :], "" if found else self._closer
        answer = answer.lstrip()
        self._is_over = bool(answer)
        return text[: len(text) - len(answer)], answer


class TextStream:
    """All that `add` and `finish` return, joined, is the output up to the first stop string."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        keep_stop: bool = False,
        hidden: Container[int] = (),
        thought: Thought | None = None,
    ) -> None:
        """`hidden` tokens add no text, and no stop counts within the `thought`."""
        self.stopped: str | None = None
        """The stop string that was met."""
        self._tokenizer = tokenizer
        self._stops = sorted(stops)
        self._keep_stop = keep_stop
        self._hidden = hidden
        self._thought = thought
        self._decoder = self._decoder_after([token for token in prompt[-64:] if token not in hidden])
        self._undecoded: list[int] = []
        self._withheld = ""
        self._may_stop = True

    def add(self, token: int, may_stop: bool = True) -> str:
        self._may_stop = may_stop
        if token in self._hidden:
            return ""
        self._undecoded.append(token)
        try:
            text = self._decoder.step(self._tokenizer, token)
        except Exception:  # `tokenizers` raises a bare one when an invalid byte changes how earlier bytes decode.
            self._decoder = self._decoder_after(self._undecoded)
            text = self._decode(self._undecoded)
        if text is None:
            return ""
        self._undecoded.clear()
        return self._release(text, is_last=False)

    def finish(self) -> str:
        """The text that was held back for a character or a stop string that was never completed."""
        if self.stopped is not None:
            return ""
        return self._release(self._decode(self._undecoded), is_last=True) + self._withheld

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _decoder_after(self, tokens: Sequence[int]) -> DecodeStream:
        # If the context ends in a broken character, the decoder returns the context itself as new text. A context that
        # starts in the middle of a character can cause that, so longer ones are tried too.
        contexts = (list(tokens[-count:]) for count in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4))
        intact = (context for context in contexts if not self._decode(context).endswith("\ufffd"))
        return DecodeStream(ids=next(intact, []), skip_special_tokens=False)

    def _release(self, text: str, is_last: bool) -> str:
        thought, answer = self._thought.split(text, is_last) if self._thought else ("", text)
        return thought + self._release_up_to_stop(answer)

    def _release_up_to_stop(self, new_text: str) -> str:
        old, text, self._withheld = len(self._withheld), self._withheld + new_text, ""
        if not self._stops:
            return text
        found = ((text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops)
        if self._may_stop and (met := [(start, stop) for start, stop in found if start >= 0]):
            start, self.stopped = min(met)
            return text[: start + len(self.stopped) * self._keep_stop]
        for start in range(len(text)):
            following = bisect.bisect_left(self._stops, text[start:])
            if following < len(self._stops) and self._stops[following].startswith(text[start:]):
                self._withheld = text[start:]
                return text[:start]
        return text
