"""Rolls back the entries that have failed, and promotes those that have passed."""

from dataclasses import replace

from hotseat_operator.planning.entry import EntryRollout
from hotseat_operator.planning.models import faults
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation, Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_spec.assignment import Revision
from hotseat_spec.server_status import Failure
from hotseat_spec.settings import ModelSettings
from hotseat_spec.status import ModelServerStatus

# Each failure is stored in the status and may be sent to every pod, for up to 256 entries.
_MAX_MESSAGE_LENGTH = 600


class EntryOutcome(Rule):
    MODEL_FAILED = "a model failed, and returns to its last good revision if it has one"
    MODEL_PASSED = "a model passed on its canary, and no pod has another revision of it in memory"


def roll_back(rollout: Rollout, status: ModelServerStatus, observed: Observed) -> tuple[Rollout, Failure | None]:
    """Also returns the failure of the new template, if a model that worked before it does not work on it."""
    models, found = faults.find(rollout, status, observed)
    entries, template_failure, transitions = [], None, rollout.transitions
    for entry in models:
        fault = found.get(entry.name)
        if fault and entry.is_trying and not entry.replaces_single_model:
            # As with spec.model, the new number tells a pod that has read the rollback from one that has read nothing.
            failure = _failure(entry.wanted, entry.attempt, fault)
            entries.append(replace(entry, failure=failure, attempt=entry.attempt + 1))
            transitions = (*rollout.transitions, EntryOutcome.MODEL_FAILED)
            continue
        if fault and template_failure is None:
            on_template = Explanation(fault.reason, f"Model {entry.name} fails in the new pods: {fault.message}")
            template_failure = _failure(rollout.wanted.revision, rollout.attempt, on_template)
        entries.append(entry)
    return replace(rollout, models=tuple(entries), transitions=transitions), template_failure


def promote(rollout: Rollout, observed: Observed) -> Rollout:
    """Nothing is promoted on an untried template, since what passes there may not load after a return to the old."""
    if rollout.is_trying:
        return rollout
    pods, entries, transitions = rollout.list_pods(observed.replicas), [], rollout.transitions
    for entry in rollout.models:
        if not entry.is_trying:
            is_broken = any(map(entry.error_of, pods)) or (entry.is_broken and not any(map(entry.passed, pods)))
            entries.append(replace(entry, is_broken=is_broken))
        elif _has_passed(entry, pods, rollout):
            entries.append(_promoted(entry, pods))
            transitions = (*rollout.transitions, EntryOutcome.MODEL_PASSED)
        else:
            entries.append(entry)
    return replace(rollout, models=tuple(entries), transitions=transitions)


def names_of(revision: Revision) -> ModelSettings:
    """What is kept of a revision that was good, so that its names go on answering."""
    return ModelSettings.model_validate(revision.model.model_dump(include={"source", "aliases"}, exclude_unset=True))


def _failure(revision: Revision, attempt: int, fault: Explanation) -> Failure:
    message = fault.shortened(_MAX_MESSAGE_LENGTH).message
    return Failure(revision=revision.id, attempt=attempt, reason=fault.reason, message=message)


def _has_passed(entry: EntryRollout, pods: list[Pod], rollout: Rollout) -> bool:
    if not any(map(entry.passed, pods)):
        return False
    if entry.last_good is None:
        return True
    if rollout.max_updated is not None:
        return sum(map(entry.has_arrived, pods)) >= rollout.spec.replicas
    # A pod that is down has nothing in memory, and starts on the new revision.
    return all(entry.has_arrived(pod) for pod in pods if pod.server or pod.ready or entry.is_switching(pod))


def _promoted(entry: EntryRollout, pods: list[Pod]) -> EntryRollout:
    models = [pod.models[entry.name] for pod in pods if entry.passed(pod)]
    spaces = {model.vector_space for model in models}
    return replace(
        entry,
        last_good=entry.wanted,
        previous=names_of(entry.last_good) if entry.last_good else entry.previous,
        # A generative model has no vector space. The old one is kept then, since the users' indexes still have it.
        vector_space=(spaces.pop() if len(spaces) == 1 else None) or entry.vector_space,
        capabilities=models[0].capabilities or None,
        is_broken=False,
        switches=(),
    )
