"""Guesses a sequence's next tokens: what followed the last time that its latest ones came up.

A guess is checked by sampling as usual, so it changes no output. A right one saves a step, and a wrong one makes a step
a little slower. So guesses grow while they are right, and pause for longer and longer while they are wrong.
"""

from array import array

_MATCH_TOKENS = 3
_FIRST_LENGTH = 2
_LONGEST_PAUSE = 64


class Lookup:
    def __init__(self) -> None:
        self._length = _FIRST_LENGTH
        self._pause = 0
        self._resume_at = 0
        # The tokens so far as bytes, which Python can search quickly.
        self._text = bytearray()

    def guess(self, tokens: list[int], most: int) -> tuple[int, ...]:
        """`tokens` may only have grown since the last call."""
        if len(tokens) < self._resume_at or len(tokens) <= _MATCH_TOKENS:
            return ()
        self._text += array("i", tokens[len(self._text) // 4 :]).tobytes()
        found = self._text.rfind(self._text[-4 * _MATCH_TOKENS :], 0, -4)
        if found < 0 or found % 4:
            return ()
        # If the match is near the end, the text is a loop, and goes on as one.
        following = tokens[found // 4 + _MATCH_TOKENS : found // 4 + _MATCH_TOKENS + most]
        return tuple(following[at % len(following)] for at in range(min(self._length, most)))

    def learn(self, guessed: int, right: int, length: int) -> None:
        """`length` is the sequence's, after the step."""
        self._length = 2 * guessed + 1 if right == guessed else max(right, _FIRST_LENGTH)
        self._pause = 0 if right else min(2 * self._pause + 1, _LONGEST_PAUSE)
        self._resume_at = length + self._pause
