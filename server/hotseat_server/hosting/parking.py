"""Keeps the copies of parked models within sharing.hostMemory, and within the container's memory."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from hotseat_server.hosting.engines import EnginePool
from hotseat_server.hosting.eviction import Plans
from hotseat_server.hosting.states import Position

if TYPE_CHECKING:
    from hotseat_server.hosting.residency import Residency

_NO_HOST_MEMORY = "host memory has no room for its copy"


def park_or_unload(
    victim: "Residency", residents: Collection["Residency"], engines: EnginePool, limit: int | None
) -> None:
    """Unloads parked models to make room for the copy. Call it again when their processes have ended."""
    ledger = engines.ledger
    others = [each for each in residents if each is not victim]

    def has_room(plans: Plans, unloaded: Collection["Residency"], keeps_cache: bool = False) -> bool:
        parking = victim.plan_while_parking(keeps_cache)
        copies = sum(each.copy_bytes for each in others if each not in unloaded)
        # A copy is gone only when its process is.
        copies += sum(engine.parked_bytes for engine in engines.draining if engine in plans)
        if limit is not None and copies + victim.min_copy_bytes > limit:
            return False
        gone = {victim.engine, *(each.engine for each in unloaded)}
        taken = sum(plan.host_bytes for owner, plan in plans.items() if owner not in gone)
        grows = parking.host_bytes > ledger.plans[victim.engine].host_bytes
        return not grows or parking.server_bytes + taken <= parking.machine.memory_bytes

    parked, outlook = _spare_copies(others), ledger.outlook()
    count = next((count for count in range(len(parked) + 1) if has_room(outlook, parked[:count])), None)
    if count is None:
        victim.unload(_NO_HOST_MEMORY)
    elif count:
        for each in parked[:count]:
            each.unload(_NO_HOST_MEMORY)
    elif has_room(ledger.plans, ()):
        # Another model's copy is worth more than this one's prefix cache.
        victim.park(keeps_cache=has_room(ledger.plans, (), keeps_cache=True))


def trim_parked(residents: Collection["Residency"], limit: int | None) -> None:
    """The limit may have been lowered, and how much of a prefix cache is copied is known only afterwards."""
    if limit is not None:
        for each in _spare_copies(residents):
            if sum(each.copy_bytes for each in residents) > limit:
                each.unload(_NO_HOST_MEMORY)


def _spare_copies(residents: Collection["Residency"]) -> list["Residency"]:
    """The parked models that nothing waits for, the least recently used first."""
    parked = (each for each in residents if each.position is Position.PARKED and not each.is_demanded)
    return sorted(parked, key=lambda each: each.recency)
