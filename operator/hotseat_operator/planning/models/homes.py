"""Gives each model a home: the pod that preloads it, and that is its canary.

A move costs a load, so a home stays until its pod goes, or until another pod has two homes fewer.
"""

import math
from dataclasses import replace

from hotseat_operator.planning.entry import EntryRollout
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.rollout import Rollout

# A model that needs a canary waits this long for a new home to start, while other pods run.
_START_GRACE_SECONDS = 60


def place(rollout: Rollout, observed: Observed) -> Rollout:
    usable = [pod for pod in observed.replicas if not (pod.unschedulable or pod.fault)]
    # All homes move to the first pod of a new template, which thereby tries every model.
    good_template = rollout.last_good.template.id if rollout.last_good and rollout.last_good.is_list else None
    pods = rollout.list_pods(usable) or [pod for pod in usable if pod.template == good_template]
    running = [pod for pod in pods if pod.server] or pods
    by_name = {pod.name: pod for pod in pods}
    entries = [entry for entry in rollout.models if pods and rollout.needs_home(entry)]
    unproven = {entry.name for entry in entries if not any(map(entry.passed, pods))}

    homes: dict[str, list[EntryRollout]] = {pod.name: [] for pod in pods}
    homeless = []
    for entry in entries:
        pod = by_name.get(entry.home or "")
        if pod and not (entry.name in unproven and running[0].server and _is_down(pod, entry, observed)):
            homes[pod.name].append(entry)
        else:
            homeless.append(entry)
    for entry in homeless:
        share = math.ceil(len(entries) / len(running))
        near = [pod for pod in running if _has_started_on(entry, pod) and len(homes[pod.name]) < share]
        homes[min(near or running, key=lambda pod: len(homes[pod.name])).name].append(entry)

    def is_fixed(entry: EntryRollout, home: Pod) -> bool:
        """A move would try a new revision on a second pod, or throw away the work on a model that no pod has yet."""
        has_begun = entry.name in home.models and home.models[entry.name].progress is not None
        return entry.is_trying or (entry.name in unproven and (has_begun or rollout.tests_template(entry)))

    fixed = {entry.name for pod in pods if pod.started for entry in homes[pod.name] if is_fixed(entry, pod)}
    _balance(homes, running, fixed)
    home_of = {entry.name: pod for pod, at_home in homes.items() for entry in at_home}
    return replace(rollout, models=tuple(replace(entry, home=home_of.get(entry.name)) for entry in rollout.models))


def _is_down(pod: Pod, entry: EntryRollout, observed: Observed) -> bool:
    """A switch that has begun stays on a pod that gives no status, since it may be the cause."""
    has_begun = any(switch.pod == pod.name for switch in entry.switches)
    return not (pod.server or has_begun) and observed.seconds_since(pod.created) > _START_GRACE_SECONDS


def _has_started_on(entry: EntryRollout, pod: Pod) -> bool:
    return entry.is_resident(pod) or (entry.is_trying and entry.is_assigned(pod))


def _balance(homes: dict[str, list[EntryRollout]], receivers: list[Pod], fixed: set[str]) -> None:
    movable = {pod: [entry for entry in at_home if entry.name not in fixed] for pod, at_home in homes.items()}
    while donors := [pod for pod, entries in movable.items() if entries]:
        donor = max(donors, key=lambda pod: len(homes[pod]))
        receiver = min(receivers, key=lambda pod: len(homes[pod.name]))
        if len(homes[donor]) - len(homes[receiver.name]) < 2:
            return
        entry = next((each for each in movable[donor] if each.is_resident(receiver)), movable[donor][-1])
        movable[donor] = [each for each in movable[donor] if each is not entry]
        homes[donor] = [each for each in homes[donor] if each is not entry]
        homes[receiver.name].append(entry)
