"""Speculative decoding: a proposer drafts a sequence's next tokens, and one step computes and samples them all.

A draft token is accepted only if sampling picks it anyway, so speculation changes no output. An accepted token saves a
step, and a rejected one makes a step a little slower.
"""

from array import array
from collections.abc import Collection
from typing import Protocol

from hotseat_engine.api.request import Sample
from hotseat_engine.scheduling.sequence import Sequence

_NGRAM_TOKENS = 3
_FIRST_DRAFT_TOKENS = 2
_MAX_PAUSE_TOKENS = 64


class Proposer(Protocol):
    """Drafts tokens for one sequence."""

    def propose(self, tokens: list[int], max_drafts: int) -> list[int]:
        """`tokens` may only have grown since the last call."""

    def observe(self, num_drafted: int, num_accepted: int, length: int) -> None:
        """Learns how a draft fared. `length` is the sequence's, after the step."""


class NgramProposer:
    """Proposes what followed the last time that the sequence's latest tokens came up in it.

    Drafts grow while they are accepted, and pause for longer and longer while they are rejected.
    """

    def __init__(self) -> None:
        self._draft_length = _FIRST_DRAFT_TOKENS
        self._pause = 0
        self._resume_at = 0
        # The tokens so far as four bytes each, since Python can search bytes quickly.
        self._text = bytearray()

    def propose(self, tokens: list[int], max_drafts: int) -> list[int]:
        if len(tokens) < self._resume_at or len(tokens) <= _NGRAM_TOKENS:
            return []
        self._text += array("i", tokens[len(self._text) // 4 :]).tobytes()
        found = self._text.rfind(self._text[-4 * _NGRAM_TOKENS :], 0, -4)
        if found < 0 or found % 4:
            return []
        # A match near the end means that the text is a loop, so the draft goes round it again.
        start = found // 4 + _NGRAM_TOKENS
        following = tokens[start : start + max_drafts]
        return [following[at % len(following)] for at in range(min(self._draft_length, max_drafts))]

    def observe(self, num_drafted: int, num_accepted: int, length: int) -> None:
        all_accepted = num_accepted == num_drafted
        self._draft_length = 2 * num_drafted + 1 if all_accepted else max(num_accepted, _FIRST_DRAFT_TOKENS)
        self._pause = 0 if num_accepted else min(2 * self._pause + 1, _MAX_PAUSE_TOKENS)
        self._resume_at = length + self._pause


class Speculator:
    """Keeps a proposer for each sequence that may have drafts, and shares the draft tokens of a step among them."""

    def __init__(self, max_drafts: int) -> None:
        self.num_drafted = self.num_accepted = 0
        self._max_drafts = max_drafts
        self._proposers: dict[int, tuple[Proposer, int]] = {}
        """By sequence id, each with the length of the sequence's prompt."""

    def add(self, sequence: Sequence) -> None:
        self._proposers[sequence.id] = NgramProposer(), len(sequence.tokens)

    def remove(self, sequence: Sequence) -> None:
        self._proposers.pop(sequence.id, None)

    def drafts_per_sequence(self, num_running: int) -> int:
        """A small step waits for memory, so a few more rows cost little. Running sequences take those rows first."""
        return max((self._max_drafts + 1) // max(num_running, 1) - 1, 0)

    def propose(self, running: Collection[Sequence]) -> dict[int, list[int]]:
        """Draft tokens by sequence id, for the sequences that have been through their prompts."""
        drafts = {}
        max_drafts = self.drafts_per_sequence(len(running))
        for sequence in running if max_drafts else ():
            if sequence.id in self._proposers:
                proposer, prompt_length = self._proposers[sequence.id]
                room = sequence.limit - len(sequence.tokens) - 1
                if sequence.num_computed >= prompt_length and room > 0:
                    drafts[sequence.id] = proposer.propose(sequence.tokens, min(max_drafts, room))
        return drafts

    def observe(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        self.num_drafted += num_drafted
        self.num_accepted += num_accepted
        self._proposers[sequence.id][0].observe(num_drafted, num_accepted, len(sequence.tokens))


def verify(drafts: list[int], samples: list[Sample | None]) -> list[Sample | None]:
    """The samples that hold, of those that one step drew after a sequence's last token and after each draft token.

    Each was drawn as if the drafts before it were right, so they hold up to the first that differs from its draft.
    """
    for index, (draft, sample) in enumerate(zip(drafts, samples, strict=False)):
        if sample is None or sample.token != draft:
            return samples[: index + 1]
    return samples
