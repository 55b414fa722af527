"""The host's one account of memory."""

from hotseat_engine.spec.plan import Plan


class MemoryLedger:
    """Holds each engine's plan from before its load begins until its process has ended.

    A plan says how many bytes the engine takes, in host memory and on each GPU, with its KV cache full.
    """

    def __init__(self) -> None:
        self._plans: list[Plan] = []

    @property
    def held_bytes(self) -> int:
        """The bytes held on the devices that run the models."""
        return sum(plan.gpu_bytes or plan.host_bytes for plan in self._plans)

    def fits(self, plan: Plan) -> bool:
        """Whether another engine can be loaded beside all that hold memory now."""
        return plan.fits_beside(*self._plans)

    def reserve(self, plan: Plan) -> None:
        self._plans.append(plan)

    def release(self, plan: Plan) -> None:
        self._plans.remove(plan)
