"""The two kinds of reason: rules, for the operator's log, and explanations, for a ModelServer's users."""

from dataclasses import dataclass
from enum import Enum


class Rule(Enum):
    """A named rule of the planner. Its value is a clause that can follow "because".

    Each decision lists its rules in a subclass, and a function beside it returns the first rule that applies.
    """

    def __str__(self) -> str:
        return f"{self.value} ({self.name})"


@dataclass(frozen=True)
class Explanation:
    """A CamelCase reason and a sentence, as conditions and Events have them."""

    reason: str
    message: str

    def shortened(self, length: int) -> "Explanation":
        return self if len(self.message) <= length else Explanation(self.reason, f"{self.message[: length - 3]}...")
