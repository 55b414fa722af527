"""A request as the scheduler sees it, and the part of it that one step computes."""

import sys
from dataclasses import dataclass, field

from hotseat_engine.scheduling.blocks import BlockTable, block_hash, root_hash
from hotseat_kernels import BLOCK_SIZE

NO_STATE = -1
"""As a source, the state of zeros that a sequence starts from. As a target, no slot."""


@dataclass(eq=False, slots=True)
class Sequence:
    id: int
    tokens: list[int]
    """The prompt and the output so far. The engine appends each token that it samples."""
    priority: int = 0
    client: str = ""
    """At equal priority, clients take turns."""
    salt: str = ""
    """Only sequences with the same salt share blocks."""
    to_score: range = range(0)
    """Positions of the prompt whose logits are still wanted. The engine shortens the range as they come."""
    paused: bool = False
    """A paused sequence keeps its blocks, but takes no step."""
    deferred: bool = False
    """It waits out the step being planned, which computes a prefix that the sequence can then reuse."""
    pending: int | None = None
    """If a step in flight is sampling one more token, that token's row among the step's samples."""
    limit: int = sys.maxsize
    """At this length the sequence may end, so the host must see its last token before another step."""
    adapter: int = -1
    long_rope: bool = False
    """The sequence is past the length at which long RoPE changes its frequencies."""
    prompt_length: int = field(init=False)
    is_running: bool = False
    admission: int = 0
    """Orders the running sequences by when they last started to run."""
    turn: int = 0
    """While it runs, how many sequences of its client and priority were admitted before it and still run."""
    num_uncached: int = 0
    """The tokens that the prefix cache lacked when the sequence was queued."""
    num_computed: int = 0
    num_published: int = 0
    """How many leading blocks the prefix cache has been told of."""
    num_cached: int | None = None
    """Prompt tokens that the prefix cache held when the sequence first ran. None until then."""
    tables: list[BlockTable] = field(default_factory=list)
    """One for each group of keys and values while the sequence runs, and none while it waits."""
    hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending is not None)

    @property
    def num_settled(self) -> int:
        """The computed tokens, without one that is pending and those that were taken back."""
        return min(self.num_computed, len(self.tokens))

    @property
    def num_unread(self) -> int:
        """The tokens to compute before the next is sampled. While the sequence waits, it is an estimate."""
        return self.length - self.num_computed if self.is_running else self.num_uncached

    @property
    def num_reusable(self) -> int:
        """The most tokens that may come from the prefix cache. Those whose logits are wanted must be computed."""
        return self.to_score.start if self.to_score else self.length - 1

    @property
    def is_decoding(self) -> bool:
        return self.num_computed == self.length - 1

    @property
    def can_step(self) -> bool:
        return not (self.paused or self.deferred) and (self.pending is None or self.length < self.limit)

    def hash_blocks(self, count: int) -> list[bytes]:
        """The hashes of at least the first `count` blocks."""
        for index in range(len(self.hashes), count):
            parent = self.hashes[-1] if self.hashes else root_hash(self.salt)
            self.hashes.append(block_hash(parent, self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]))
        return self.hashes


@dataclass(slots=True, kw_only=True)
class Chunk:
    """Neighbouring tokens of one sequence, for the runner to compute. Valid until the scheduler is next called."""

    sequence_id: int
    start: int
    tokens: list[int]
    blocks: list[list[int]]
    """The sequence's block table in each group of keys and values."""
    state_source: int | None = None
    """The slot of the recurrent state before the first token. None if the model has no recurrent layer."""
    state_targets: dict[int, int] = field(default_factory=dict)
    """By index in `tokens`, the slots that get the state after that token."""
    num_sampled: int = 0
    """How many of the last tokens have a next token sampled: none within a prompt, else 1, and 1 for each draft."""
    scored: range = range(0)
    """The prompt's positions whose logits are wanted."""
    pending: int | None = None
    """If set, the last token is a placeholder for the one that the step in flight samples in this row."""
    adapter: int = -1
    long_rope: bool = False

    @property
    def drafts(self) -> list[int]:
        """The last tokens, if they are proposed and not yet part of the sequence."""
        return self.tokens[1 - self.num_sampled :] if self.num_sampled > 1 else []
