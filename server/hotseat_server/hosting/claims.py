"""A slot's request for memory, and the order in which such requests are served."""

import asyncio
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hotseat_engine.spec.plan import Plan
from hotseat_server.hosting.interfaces import EngineHandle

if TYPE_CHECKING:
    from hotseat_server.hosting.residency import Residency

# Requests go before preloads. But a rollout must end in a busy server too, so one preload gets a turn this often.
_BACKGROUND_TURN_SECONDS = 30.0


class NoRoom(Exception):
    """The memory is not free, and nothing needs the model enough to evict another for it."""


@dataclass(eq=False)
class Claim:
    residency: "Residency"
    plan: Plan
    engine: EngineHandle | None = None
    """The engine that is to take this much. For a load it is None, until that engine has started."""
    spares_own: bool = False
    """The slot's own model must stay loaded."""
    evicts_only_idle: bool = False
    since: float = field(default_factory=lambda: asyncio.get_running_loop().time())
    urgent_since: float | None = None
    """Since when a request has been waiting for it."""
    due: float = math.inf
    """Its place in the queue, as a time. A claim in the background evicts no model that is in use before then."""
    granted: asyncio.Future[None] = field(default_factory=lambda: asyncio.get_running_loop().create_future())
    passed_by: list["Claim"] = field(default_factory=list)
    """The loads that were behind it in the queue, and began while it had to wait."""

    @property
    def owner(self) -> object:
        """Its key in the ledger."""
        return self.engine or self

    @property
    def is_urgent(self) -> bool:
        return self.urgent_since is not None

    @property
    def patient_until(self) -> float:
        """From then on the victims' least stays are cut short, so that the requests are answered in time."""
        since = self.since if self.urgent_since is None else self.urgent_since
        return since + self.residency.gate.limits.hold_timeout / 2


def in_order(claims: Collection[Claim], now: float, last_background_turn: float) -> list[Claim]:
    """Pinned models go first, then those with requests by how long they have waited, and then the rest."""
    for claim in claims:
        if claim.residency.is_urgent != claim.is_urgent:
            claim.urgent_since = None if claim.is_urgent else now
    oldest = next((claim for claim in claims if not claim.is_urgent), None)
    for claim in claims:
        turn = max(claim.since, last_background_turn) + _BACKGROUND_TURN_SECONDS if claim is oldest else math.inf
        claim.due = turn if claim.urgent_since is None else claim.urgent_since
    return sorted(claims, key=lambda claim: (not claim.residency.is_pinned, claim.due))
