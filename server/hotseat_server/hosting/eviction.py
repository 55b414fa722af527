"""Chooses which models give up their memory for another. Nothing here changes anything."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hotseat_engine.spec.plan import Plan
from hotseat_server.hosting.states import Position

if TYPE_CHECKING:
    from hotseat_server.hosting.residency import Residency

# A parked model that has had no request for this long is unloaded sooner than a busy model is parked.
_STALE_SECONDS = 300.0

Plans = Mapping[object, Plan]
"""What each owner in the ledger holds, or will."""


@dataclass(frozen=True, eq=False)
class Eviction:
    engine: object
    after: Plan | None
    """What the engine takes once it is parked. None if it ends."""
    victim: "Residency | None" = None
    """None for an engine that is being drained anyway."""
    not_before: float = -math.inf


def idle_evictions(residents: Iterable["Residency"], claimant: "Residency", now: float) -> list[Eviction]:
    """The models that can be parked at once, the least recently used first."""
    others = (each for each in residents if each is not claimant and not each.is_pinned)
    idle = (each for each in others if each.is_awake and not each.is_running and each.evictable_at <= now)
    return [_park(each) for each in sorted(idle, key=lambda each: each.recency)]


def all_evictions(
    residents: Collection["Residency"], draining: Iterable[object], claimant: "Residency", now: float
) -> list[Eviction]:
    """Every way to free memory, the least harmful first."""

    def harm(each: "Residency") -> tuple[bool, bool, float, int]:
        # A model that has stopped admitting stays the choice, or no model might ever finish its requests.
        return each is claimant, each.position is not Position.CLOSING, max(each.evictable_at, now), each.num_running

    idle = idle_evictions(residents, claimant, now)
    # Two models that were pinned while parked may each need the other's last bytes.
    movable = (each for each in residents if not each.is_pinned or each.position is Position.PARKED)
    by_age = sorted(movable, key=lambda each: each.recency)
    parked = [each for each in by_age if each.position in (Position.PARKING, Position.PARKED)]
    stale = [each for each in parked if not each.is_demanded and now - each.active_at >= _STALE_SECONDS]
    offered = {*parked, *(each.victim for each in idle)}
    busy = sorted((each for each in by_age if each not in offered), key=harm)
    rest = sorted((each for each in by_age if each not in stale), key=lambda each: each.is_demanded or each.is_running)
    drains = (Eviction(engine, None) for engine in draining)
    return [*idle, *drains, *map(_unload, stale), *map(_park, busy), *map(_unload, rest)]


def choose(fits: Callable[[Plans], bool], plans: Plans, options: Sequence[Eviction]) -> list[Eviction] | None:
    """The earliest options that make enough room, without any that is not needed. None if all are not enough."""
    if not fits(after(plans, options)):
        return None
    chosen: list[Eviction] = []
    while not fits(after(plans, chosen)):
        chosen.append(options[len(chosen)])

    def without(spared: Eviction) -> list[Eviction]:
        return [each for each in chosen if each is not spared]

    while needless := next((each for each in reversed(chosen) if fits(after(plans, without(each)))), None):
        chosen.remove(needless)
    return chosen


def after(plans: Plans, evictions: Iterable[Eviction]) -> dict[object, Plan]:
    left = dict(plans)
    for each in evictions:
        if each.after is None:
            left.pop(each.engine, None)
        elif each.engine in left:
            left[each.engine] = each.after
    return left


def _park(victim: "Residency") -> Eviction:
    return Eviction(victim.engine, victim.plan_when_parked(), victim, victim.evictable_at)


def _unload(victim: "Residency") -> Eviction:
    return Eviction(victim.engine, None, victim, victim.evictable_at)
