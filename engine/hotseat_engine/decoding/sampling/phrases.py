"""Finds banned strings in the tokens that have not been shown yet."""

import bisect
import codecs
from collections.abc import Sequence


class Phrases:
    """Each method takes the bytes of each token that is still held back, and is called after every new token."""

    def __init__(self, phrases: Sequence[str]) -> None:
        self._phrases = sorted({phrase.casefold() for phrase in phrases})

    def find(self, pieces: Sequence[bytes]) -> int | None:
        """The index of the piece in which a banned string starts, or None if there is no banned string."""
        text = _text(pieces)
        if not (found := [phrase for phrase in self._phrases if phrase in text]):
            return None
        starts = reversed(range(len(pieces)))
        return next(start for start in starts if any(phrase in _text(pieces[start:]) for phrase in found))

    def count_safe(self, pieces: Sequence[bytes]) -> int:
        """How many leading pieces can no longer become part of a banned string."""
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        # For each character, and for one that is not complete yet, the piece that holds its first byte.
        text, origins, began = "", [], 0
        for index, piece in enumerate(pieces):
            for byte in piece:
                began = began if decoder.getstate()[0] else index
                folded = decoder.decode(bytes([byte])).casefold()
                text += folded
                origins += [began] * len(folded)
        for start, origin in enumerate(origins):
            following = bisect.bisect_left(self._phrases, text[start:])
            if following < len(self._phrases) and self._phrases[following].startswith(text[start:]):
                return origin
        return began if decoder.getstate()[0] else len(pieces)


def _text(pieces: Sequence[bytes]) -> str:
    return b"".join(pieces).decode(errors="ignore").casefold()
