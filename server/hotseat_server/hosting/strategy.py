"""Decides where a wanted revision is loaded: on the old model's engine, beside that engine, or in its place."""

from hotseat_engine.api.errors import ModelError, size_text
from hotseat_engine.spec.plan import Plan
from hotseat_server.hosting.ledger import MemoryLedger
from hotseat_spec.assignment import Revision
from hotseat_spec.server_status import Strategy


def can_share_engine(loaded: Revision, wanted: Revision) -> bool:
    """Whether the two revisions differ only in their aliases and adapters."""
    if wanted.commit and loaded.commit and wanted.commit != loaded.commit:
        return False
    unnamed = [
        (each.model.model_dump(exclude={"aliases"}), each.engine.model_dump(), each.nonce) for each in (loaded, wanted)
    ]
    return unnamed[0] == unnamed[1]


def choose_strategy(asked: str, ledger: MemoryLedger, plan: Plan) -> Strategy:
    if asked == "Replace" or (asked == "Auto" and not ledger.fits(plan)):
        return "Replace"
    if not ledger.may_fit(plan):
        sizes = f"{size_text(ledger.held_bytes)} and {size_text(plan.gpu_bytes or plan.host_bytes)}"
        message = f"The old and the new engine need {sizes}, and do not fit in memory together."
        raise ModelError("OutOfMemory", f"{message} Set rollout.strategy to Auto or Replace.")
    return "Overlap"
