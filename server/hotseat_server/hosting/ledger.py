"""The host's one account of memory."""

from hotseat_engine.spec.plan import Plan


class MemoryLedger:
    """Holds each engine's plan from before its load begins until its process has ended.

    A plan says how many bytes a model takes, in host memory and on each GPU: its engine with the KV cache full, its
    adapters, and its tokenizer in the HTTP process.
    """

    def __init__(self) -> None:
        self._plans: dict[object, Plan] = {}

    @property
    def held_bytes(self) -> int:
        """The bytes held on the devices that run the models."""
        return sum(plan.gpu_bytes or plan.host_bytes for plan in self._plans.values())

    def fits(self, plan: Plan) -> bool:
        """Whether another engine can be loaded beside all that hold memory now."""
        return plan.fits_beside(*self._plans.values())

    def may_fit(self, plan: Plan) -> bool:
        """The same, but with no tokenizer counted, for when the only other choice is to refuse."""
        return plan.without_tokenizer().fits_beside(*(each.without_tokenizer() for each in self._plans.values()))

    def fits_adapters(self, owner: object, num_bytes: int) -> bool:
        """Whether an engine that runs can hold so many bytes of adapters in all."""
        plan, others = self._plans[owner], (each for theirs, each in self._plans.items() if theirs is not owner)
        return num_bytes <= max(plan.adapter_bytes, plan.adapter_room(*others))

    def count_adapters(self, owner: object, num_bytes: int) -> None:
        self._plans[owner] = self._plans[owner].with_adapters(num_bytes)

    def reserve(self, owner: object, plan: Plan) -> None:
        self._plans[owner] = plan

    def release(self, owner: object) -> None:
        del self._plans[owner]
