"""The host's one account of memory."""

from collections.abc import Callable, Collection

from hotseat_engine.spec.plan import Plan


def device_bytes(plan: Plan) -> int:
    """What a plan takes of the device that runs the model."""
    return plan.gpu_bytes or plan.host_bytes


def may_fit(plan: Plan, others: Collection[Plan]) -> bool:
    """Counts no tokenizer, for when the only other choice is to refuse. Planning has fitted a model that is alone."""
    return not others or plan.without_tokenizer().fits_beside(*(each.without_tokenizer() for each in others))


class MemoryLedger:
    """Holds each engine's plan from before its load begins until its process has ended.

    A plan says how many bytes a model takes, in host memory and on each GPU: its engine with the KV cache full, its
    adapters, its parked copy, and its tokenizer in the HTTP process.
    """

    def __init__(self) -> None:
        self.plans: dict[object, Plan] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._expected: dict[object, Plan | None] = {}

    @property
    def held_bytes(self) -> int:
        """The bytes held on the devices that run the models."""
        return sum(map(device_bytes, self.plans.values()))

    def outlook(self) -> dict[object, Plan]:
        """The plans once the engines that are being parked or stopped have been."""
        return {owner: plan for owner, plan in (self.plans | self._expected).items() if plan is not None}

    def fits_adapters(self, owner: object, num_bytes: int) -> bool:
        """Whether an engine that runs can hold so many bytes of adapters in all."""
        plan, others = self.plans[owner], (each for theirs, each in self.plans.items() if theirs is not owner)
        return num_bytes <= max(plan.adapter_bytes, plan.adapter_room(*others))

    def reserve(self, owner: object, plan: Plan) -> None:
        self.plans[owner] = plan
        self._expected.pop(owner, None)
        self.on_change()

    def expect(self, owner: object, plan: Plan | None) -> None:
        """Says what the owner will hold in a moment. None is nothing."""
        self._expected[owner] = plan
        self.on_change()

    def release(self, owner: object) -> None:
        self.plans.pop(owner, None)
        self._expected.pop(owner, None)
        self.on_change()
