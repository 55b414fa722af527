"""The host's one account of memory."""

from dataclasses import dataclass

from hotseat_engine.spec.plan import Plan


@dataclass(eq=False)
class Reservation:
    slot: str
    plan: Plan
    """Says how many bytes the engine takes, in host memory and on each GPU, with its KV cache full."""


class MemoryLedger:
    """An engine has a reservation from before its load begins until its process has ended."""

    def __init__(self) -> None:
        self.reservations: list[Reservation] = []

    @property
    def held_bytes(self) -> int:
        """On the devices that run the models."""
        return sum(each.plan.gpu_bytes or each.plan.host_bytes for each in self.reservations)

    def fits(self, plan: Plan) -> bool:
        """Whether another engine can be loaded beside all that hold memory now."""
        return plan.fits_beside(*(each.plan for each in self.reservations))

    def reserve(self, slot: str, plan: Plan) -> Reservation:
        self.reservations.append(reservation := Reservation(slot, plan))
        return reservation

    def release(self, reservation: Reservation) -> None:
        self.reservations.remove(reservation)
