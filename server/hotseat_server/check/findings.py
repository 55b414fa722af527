"""What a check finds, and what the findings add up to."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from hotseat_engine.api.errors import ModelError


class Outcome(Enum):
    """Ordered from worst to best. Each value is an exit code, and argparse uses 2."""

    FAILED = 1
    UNREACHABLE = 4
    UNCHECKED = 3
    OK = 0


@dataclass(frozen=True)
class Finding:
    label: str
    text: str
    outcome: Outcome = Outcome.OK
    entry: str | None = None
    """The name of the entry of spec.models that it is about."""


def failure(text: str) -> Finding:
    return Finding("error", text, Outcome.FAILED)


def unchecked(text: str) -> Finding:
    return Finding("unchecked", text, Outcome.UNCHECKED)


def of_error(error: ModelError, lead: str = "") -> Finding:
    # A pod has another network, other credentials and other disks, so these errors do not show that the pod would fail.
    if error.transient or error.reason in ("AccessDenied", "DiskFull", "FileSystemError"):
        return Finding("unreachable", f"{lead}{error}", Outcome.UNREACHABLE)
    return failure(f"{lead}{error}")


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=list(Outcome).index, default=Outcome.OK)
