"""Decides which revision of each model each pod has. Every model has its own canary and its own budget."""

from collections.abc import Iterator

from hotseat_operator.planning.actions import AssignPod
from hotseat_operator.planning.entry import EntryRollout
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_spec.assignment import ModelAssignment, Revision


class ModelTurn(Rule):
    CANARY = "it is a model's canary, which tries the revision alone"
    WITHIN_BUDGET = "a model's revision is proven, and rollout.maxUnavailable allows another switch"
    COSTS_NOTHING = "it can take a model's revision without giving up one that is loaded or parked"
    LIST_CHANGED = "the list of models, their homes or their settings changed"


class ModelWait(Rule):
    OLD_TEMPLATE = "a pod that is to be replaced tries no new revision"
    UNREACHABLE = "a pod may well be serving it, but gives no status by which to follow a switch"
    AT_PARTITION = "rollout.paused or rollout.partition allows no further switch"
    CANARY_FIRST = "its canary has not passed yet"
    BUDGET_SPENT = "rollout.maxUnavailable allows no further pod to switch it"


def assign_lists(rollout: Rollout, observed: Observed) -> tuple[dict[str, AssignPod], dict[str, Rule]]:
    """What each pod with a list of models should have, by pod, and why models wait."""
    releases = {each.template.id: each for each in (rollout.last_good, rollout.target) if each and each.is_list}
    pods = [pod for pod in observed.replicas if pod.template in releases]
    lists: dict[str, list[ModelAssignment]] = {pod.name: [] for pod in pods}
    reasons: dict[str, Rule] = {}
    waits: dict[str, Rule] = {}
    preloads = _preloads(rollout, pods)
    for entry in rollout.models:
        turns = _turns(entry, pods, rollout)
        for pod, assignment in _assignments(entry, pods, turns, preloads, rollout):
            lists[pod.name].append(assignment)
        reasons = {name: rule for name, rule in turns.items() if isinstance(rule, ModelTurn)} | reasons
        waits |= {f"model {entry.name}": rule for rule in turns.values() if isinstance(rule, ModelWait)}

    due = {}
    for pod in pods:
        # A list cannot be empty. A pod that would have nothing to serve has nothing to lose either.
        models = lists[pod.name] or rollout.initial_models(releases[pod.template])[:1]
        whole = rollout.list_assignment(observed.owner.name, releases[pod.template], models)
        due[pod.name] = AssignPod(whole, reasons.get(pod.name, ModelTurn.LIST_CHANGED))
    return due, waits


def _preloads(rollout: Rollout, pods: list[Pod]) -> set[tuple[str | None, str]]:
    """Pairs of a pod and a model. A pod is ready only after a load, so one that is nobody's home gets a model too."""
    homes = {entry.home for entry in rollout.models}
    good = [entry.name for entry in rollout.models if entry.target and entry.last_good and not entry.is_broken]
    starters = {(pod.name, good[0]) for pod in pods if good and not pod.serving and pod.name not in homes}
    return {(entry.home, entry.name) for entry in rollout.models} | starters


def _assignments(
    entry: EntryRollout,
    pods: list[Pod],
    turns: dict[str, ModelTurn | ModelWait],
    preloads: set[tuple[str | None, str]],
    rollout: Rollout,
) -> Iterator[tuple[Pod, ModelAssignment]]:
    if entry.target is None:
        refusal = entry.refusal()
        yield from ((pod, refusal) for pod in pods)
        return
    made: dict[tuple[str, bool, bool], ModelAssignment] = {}
    for pod in pods:
        revision = _revision_to_wait_on(entry, pod) if isinstance(turns.get(pod.name), ModelWait) else entry.target
        if revision:
            key = revision.id, (pod.name, entry.name) in preloads, rollout.is_new_template(pod.template)
            made[key] = made.get(key) or entry.assignment(revision, preload=key[1], is_new_template=key[2])
            yield pod, made[key]


def _revision_to_wait_on(entry: EntryRollout, pod: Pod) -> Revision | None:
    """A pod keeps the revision of an earlier edit if it has that in memory, and otherwise gives it up."""
    assigned = entry.assigned(pod)
    may_have_it = pod.server is None or (entry.is_resident(pod) and not _is_between_revisions(entry, pod))
    return assigned if assigned and may_have_it else entry.last_good


def _turns(entry: EntryRollout, pods: list[Pod], rollout: Rollout) -> dict[str, ModelTurn | ModelWait]:
    """Admits the pods that do not have the target yet, one by one, each using up some of the budget."""
    waiting = [pod for pod in pods if not entry.is_assigned(pod)]
    if entry.target is None or not waiting:
        return {}
    current = {pod.name: pod for pod in rollout.list_pods(pods)}
    is_proven = not entry.is_trying or any(map(entry.passed, current.values()))
    limit = rollout.max_updated if entry.is_trying and entry.last_good else None
    admitted = sum(map(entry.is_assigned, current.values()))
    unavailable = {pod.name for pod in pods if _uses_budget(entry, pod)}

    def turn_of(pod: Pod) -> ModelTurn | ModelWait:
        if entry.is_trying and pod.name not in current:
            return ModelWait.OLD_TEMPLATE
        if limit is not None and admitted >= limit:
            return ModelWait.AT_PARTITION
        if not is_proven and pod.name != entry.home:
            return ModelWait.CANARY_FIRST
        if pod.server is None and pod.ready and entry.assigned(pod):
            return ModelWait.UNREACHABLE
        if entry.serves(pod) or not _has_in_memory(entry, pod) or _is_between_revisions(entry, pod):
            return ModelTurn.COSTS_NOTHING if is_proven else ModelTurn.CANARY
        if len(unavailable) + (pod.name not in unavailable) > rollout.max_unavailable:
            return ModelWait.BUDGET_SPENT
        unavailable.add(pod.name)
        return ModelTurn.WITHIN_BUDGET if is_proven else ModelTurn.CANARY

    turns = {}
    for pod in sorted(waiting, key=lambda pod: pod.name != entry.home):
        turns[pod.name] = turn_of(pod)
        admitted += isinstance(turns[pod.name], ModelTurn)
    return turns


def _has_in_memory(entry: EntryRollout, pod: Pod) -> bool:
    """Whether the pod has a revision that has passed there, and that a switch would take away."""
    return entry.is_resident(pod) and pod.models[entry.name].serving is not None


def _is_between_revisions(entry: EntryRollout, pod: Pod) -> bool:
    assigned, model = entry.assigned(pod), pod.models.get(entry.name)
    return assigned is not None and not (model and model.serving and model.serving.id == assigned.id)


def _uses_budget(entry: EntryRollout, pod: Pod) -> bool:
    """Whether the pod is switching the model, or has an unread assignment that may make it."""
    if pod.server is None:
        return any(switch.pod == pod.name for switch in entry.switches)
    if not _has_in_memory(entry, pod):
        return False
    assigned = pod.assigned_models.get(entry.name)
    is_unread = assigned is not None and assigned.attempt != pod.models[entry.name].attempt
    return is_unread or _is_between_revisions(entry, pod)
