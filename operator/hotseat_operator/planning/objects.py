"""Decides which owned objects to apply and which to delete."""

from collections.abc import Iterable, Iterator

from hotseat_operator.planning import replacement
from hotseat_operator.planning.actions import ChangeObject
from hotseat_operator.planning.observed import Observed, template_of
from hotseat_operator.planning.reasons import Rule
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads import children, templates


class ObjectRule(Rule):
    MISSING = "it does not exist"
    DRIFTED = "it no longer matches what the operator last applied"
    INITIAL_ASSIGNMENT = "new pods are to start with another assignment"
    SETTINGS = "the operator now wants other settings in it"
    BACK_TO_LAST_GOOD = "the wanted release has failed or is held back"
    SCALED = "spec.replicas changed"
    RESUMED = "nothing holds back the replacing of pods any more"
    UNUSED = "no pod or release has its template"


def to_apply(
    rollout: Rollout, observed: Observed, service: ChangeObject | None = None, scaled: Rule | None = None
) -> Iterator[ChangeObject]:
    """`service` takes the place of a Service that selects the server pods. `scaled` says why their number changes, if
    spec.replicas is not the cause."""
    service = service or ChangeObject(children.service(observed.owner), ObjectRule.SETTINGS)
    return out_of_date(_wanted(rollout, observed, service, scaled or ObjectRule.SCALED), observed)


def out_of_date(objects: Iterable[ChangeObject], observed: Observed) -> Iterator[ChangeObject]:
    """Those of the wanted objects that the cluster lacks, or has in another form."""
    for wanted in objects:
        child, metadata = wanted.child, wanted.child["metadata"]
        live = observed.child(child["kind"], metadata["name"])
        if live is None:
            yield ChangeObject(child, ObjectRule.MISSING)
        elif not children.covers(live, child):
            # The annotations hold a hash of what was last applied.
            was_applied = children.covers(live["metadata"].get("annotations"), metadata["annotations"])
            yield ChangeObject(children.with_uid(child, live), ObjectRule.DRIFTED if was_applied else wanted.reason)


def to_delete(rollout: Rollout, observed: Observed) -> Iterator[ChangeObject]:
    in_use = {pod.template for pod in observed.pods}
    in_use |= {release.template.id for release in (rollout.target, rollout.last_good) if release}
    in_use |= {template_of(child) for child in observed.children if child["kind"] == "Deployment"}
    names = {templates.config_map_name(observed.owner.name, template) for template in in_use}
    names.add(observed.owner.router_name)
    for child in observed.children:
        if child["kind"] == "ConfigMap" and child["metadata"]["name"] not in names:
            yield ChangeObject(child, ObjectRule.UNUSED)


def _wanted(rollout: Rollout, observed: Observed, service: ChangeObject, scaled: Rule) -> Iterator[ChangeObject]:
    """Every object that should exist, with the reason to give if an older version of it does."""
    owner = observed.owner
    # The last good release comes second and so wins: new pods of its template start on it, whatever is being tried.
    initial = {release.template.id: release for release in (rollout.target, rollout.last_good) if release}
    for release in initial.values():
        config_map = children.config_map(owner, release.template, rollout.assignment(owner.name, release))
        yield ChangeObject(config_map, ObjectRule.INITIAL_ASSIGNMENT)
    yield service
    yield _deployment(rollout, observed, scaled)
    live_budget = observed.child("PodDisruptionBudget", owner.name)
    if rollout.spec.replicas and (live_budget is None or owner.owns(live_budget)):
        yield ChangeObject(children.disruption_budget(owner, rollout.max_unavailable), ObjectRule.SETTINGS)


def _deployment(rollout: Rollout, observed: Observed, scaled: Rule) -> ChangeObject:
    live, template, replicas = observed.deployment, rollout.target.template, rollout.spec.replicas
    max_unavailable, pace = replacement.max_unavailable(rollout, observed)
    pause = replacement.pause(rollout, observed)
    wanted = children.deployment(
        observed.owner, template, replicas=replicas, max_unavailable=max_unavailable, paused=pause is not None
    )
    if live is None or template_of(live) != template.id:
        is_wanted = template.id == rollout.wanted.template.id
        return ChangeObject(wanted, rollout.template_rule if is_wanted else ObjectRule.BACK_TO_LAST_GOOD)
    if live["spec"].get("replicas") != replicas:
        return ChangeObject(wanted, scaled)
    if live["spec"].get("paused", False) != (pause is not None):
        return ChangeObject(wanted, pause or ObjectRule.RESUMED)
    return ChangeObject(wanted, pace)
