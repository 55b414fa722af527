"""Decides where a wanted revision is loaded: on the old model's engine, beside that engine, or in its place."""

from hotseat_engine.spec.plan import Plan
from hotseat_server.hosting.residency import Residency
from hotseat_spec.assignment import Revision
from hotseat_spec.server_status import Strategy


def engine_key(revision: Revision) -> str:
    """All of a revision but its aliases, its adapters and its commit."""
    return repr((revision.model.model_dump(exclude={"aliases"}), revision.engine.model_dump(), revision.nonce))


def can_share_engine(loaded: Revision, wanted: Revision) -> bool:
    """Whether the two revisions differ only in their aliases and adapters."""
    if wanted.commit and loaded.commit and wanted.commit != loaded.commit:
        return False
    return engine_key(loaded) == engine_key(wanted)


def choose_strategy(asked: str, residency: Residency, plan: Plan) -> Strategy:
    """For a slot that has a model. Raises ModelError if the new one cannot fit, so that the old one stays."""
    arbiter = residency.arbiter
    # One parked model of several keeps its copy, for a quick way back.
    is_out_of_the_way = residency.is_on_demand and not residency.is_awake
    arbiter.check_size(residency, plan, spares_own=asked == "Overlap" and not is_out_of_the_way)
    if asked == "Auto":
        return "Overlap" if is_out_of_the_way or arbiter.can_overlap(residency, plan) else "Replace"
    return "Replace" if asked == "Replace" else "Overlap"
