"""Finds out whether the release that is being tried has failed."""

from dataclasses import asdict
from datetime import datetime

from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads import templates
from hotseat_operator.workloads.names import timestamp
from hotseat_spec.server_status import Failure
from hotseat_spec.status import ModelServerStatus, SwitchStatus

# This lets a kubelet retry an image pull twice, and a Secret that is applied along with the edit appear.
_START_GRACE_SECONDS = 40


def find(rollout: Rollout, status: ModelServerStatus, observed: Observed) -> Failure | None:
    template = rollout.wanted.template.id
    pods = [pod for pod in observed.replicas if pod.template == template]
    for pod in pods:
        # A new pod has replaced a pod that served, so even a transient fault cannot be waited out for ever.
        is_late = rollout.changes_template and observed.seconds_since(pod.created) > rollout.spec.rollout.switch_timeout
        if (error := rollout.error_of(pod)) and (is_late or not error.transient):
            return error.model_copy(update={"transient": False})
    faults = [_eviction(rollout, status, observed)]
    if rollout.changes_template:
        grace = min(_START_GRACE_SECONDS, rollout.spec.rollout.load_timeout)
        faults += [pod.fault for pod in pods if pod.started or observed.seconds_since(pod.created) > grace]
        faults += [observed.pods_refused(template, rollout.quota_grace_seconds), _not_started(pods, rollout, observed)]
    faults += [_switch_fault(pod, rollout, status, observed) for pod in pods]
    if fault := next(filter(None, faults), None):
        return Failure(revision=rollout.wanted.revision.id, attempt=rollout.attempt, **asdict(fault))
    return None


def missing_pvc(rollout: Rollout, observed: Observed) -> Explanation | None:
    """The absent claim that holds back the whole release. One that only an entry of a list needs does not."""
    missing = observed.missing_pvcs
    if rollout.spec.models:
        essential = (entry.wanted for entry in rollout.models if entry.replaces_single_model)
        needed = set(templates.volume_pvcs(rollout.spec, observed.config))
        needed = needed.union(*map(templates.revision_pvcs, essential))
        missing = tuple(pvc for pvc in missing if pvc in needed)
    return claim_not_found(missing[0], observed) if missing else None


def claim_not_found(pvc: str, observed: Observed) -> Explanation:
    where = f"in namespace {observed.owner.namespace}"
    return Explanation("ClaimNotFound", f"There is no PersistentVolumeClaim {pvc} {where}.")


def switch_of(pod: Pod, rollout: Rollout, status: ModelServerStatus, observed: Observed) -> SwitchStatus | None:
    """The record of the pod's switch, if any. A switch begins when the pod is first seen with its assignment."""
    wanted = rollout.wanted
    is_assigned = pod.started and pod.template == wanted.template.id and pod.wants(wanted.revision)
    if not (rollout.is_trying and is_assigned) or rollout.passed(pod):
        return None
    # The record is dropped between retries, so that each retry after a transient fault gets the full switchTimeout.
    if rollout.error_of(pod) and pod.is_idle:
        return None
    for known in status.pods:
        if known.name == pod.name and known.switch and known.switch.attempt == rollout.attempt:
            return known.switch
    # A pod that served nothing may crash for an earlier cause, so its exits do not count against the revision.
    # With a list, they count against the entries that were loading.
    deaths = pod.deaths if (pod.serving or rollout.changes_template) and not wanted.is_list else None
    return SwitchStatus(attempt=rollout.attempt, since=timestamp(observed.now), deaths=deaths)


def _switch_fault(pod: Pod, rollout: Rollout, status: ModelServerStatus, observed: Observed) -> Explanation | None:
    """The faults that a server cannot be relied on to report itself: it died, or it hangs."""
    switch = switch_of(pod, rollout, status, observed)
    if switch is None:
        return None
    source, limit = rollout.wanted.title, rollout.spec.rollout.switch_timeout
    if switch.deaths is not None and pod.deaths > switch.deaths:
        message = f"While it switched to {source}, the container of pod {pod.name} died {pod.last_exit}"
        return Explanation("Killed", message)
    if observed.seconds_since(datetime.fromisoformat(switch.since)) > limit and not pod.fault:
        message = f"Pod {pod.name} did not switch to {source} within rollout.switchTimeout ({limit:g} s)."
        return Explanation("Timeout", message)
    return None


def _eviction(rollout: Rollout, status: ModelServerStatus, observed: Observed) -> Explanation | None:
    """A model that uses up the node's disk or memory would get the evicted pod's successor evicted too."""
    switching = {pod.name for pod in status.pods if pod.switch and pod.switch.attempt == rollout.attempt}
    for name, cause in observed.evicted:
        if name in switching:
            source = rollout.wanted.title
            return Explanation("Evicted", f"Pod {name} was evicted while it switched to {source}: {cause}")
    return None


def _not_started(pods: list[Pod], rollout: Rollout, observed: Observed) -> Explanation | None:
    limit = rollout.spec.rollout.load_timeout
    late = [pod for pod in pods if not pod.started and observed.seconds_since(pod.created) > limit]
    for pod in late:
        if not pod.unschedulable:
            message = f"Pod {pod.name} did not start within rollout.loadTimeout ({limit:g} s)."
            return Explanation("PodNotStarted", message)
    return late[0].unschedulable if min(len(late), observed.pods_without_room) > rollout.excess_replicas else None
