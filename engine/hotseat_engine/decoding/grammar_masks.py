"""Keeps a slow grammar from holding up a step. Matchers work out which tokens may come next on other threads."""

from collections.abc import Iterable
from concurrent import futures

from hotseat_engine.api.errors import RequestError, one_line
from hotseat_engine.api.request import Delta
from hotseat_engine.decoding.generation import Generation

# A step waits this long for the masks. A request whose mask takes longer sits the step out.
_MASK_SECONDS = 0.005
_IDLE_SECONDS = 0.02


def await_masks(generations: Iterable[Generation], is_idle: bool) -> list[Delta]:
    """Pauses the requests whose masks are not ready, and returns a failure for each whose grammar has failed.

    An engine that `is_idle` had nothing else to compute, so it waits longer and does not spin.
    """
    masks = {each.matcher.allowed: each for each in generations if each.matcher is not None}
    if not masks:
        return []
    futures.wait([mask for mask, each in masks.items() if not each.sequence.paused], _MASK_SECONDS)
    if is_idle:
        futures.wait([mask for mask in masks if not mask.done()], _IDLE_SECONDS, futures.FIRST_COMPLETED)
    failures = []
    for mask, generation in masks.items():
        generation.sequence.paused = not mask.done()
        if not generation.sequence.paused and (error := mask.exception()):
            problem = RequestError(f"The grammar cannot be followed: {one_line(error)}.", "grammar")
            failures.append(generation.fail(problem))
    return failures
