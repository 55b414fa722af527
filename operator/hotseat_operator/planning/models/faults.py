"""Finds the entries that have failed.

A pod may load several at once, so its death, its eviction or a timeout counts against those that were at work.
"""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime

from hotseat_operator.planning.entry import MAX_LIST_BYTES, EntryRollout, abridged, size_of
from hotseat_operator.planning.observed import Observed
from hotseat_operator.planning.pods import Pod
from hotseat_operator.planning.reasons import Explanation
from hotseat_operator.planning.rollout import Rollout
from hotseat_operator.workloads.names import timestamp
from hotseat_spec.status import EntrySwitch, ModelServerStatus

# This bounds the status. Further pods that switch at once are timed when one of these has finished.
_MAX_SWITCHES = 4
# After a kill, the next server names the model that was loading. This many deaths show that it will not get to.
_MAX_DEATHS = 3

_Switches = dict[str, list[tuple[EntryRollout, EntrySwitch]]]


def find(
    rollout: Rollout, status: ModelServerStatus, observed: Observed
) -> tuple[tuple[EntryRollout, ...], dict[str, Explanation]]:
    """The entries with their switches brought up to date, and the faults by the name of the entry."""
    pods = rollout.list_pods(observed.replicas)
    tested = {entry.name: entry for entry in rollout.models if rollout.tests(entry)}
    faults = {name: fault for name, entry in tested.items() if (fault := _reported(entry, pods, rollout, observed))}
    faults |= _too_long(rollout.models)

    ongoing: _Switches = defaultdict(list)
    by_name = {pod.name: pod for pod in pods}
    for entry in tested.values():
        for switch in entry.switches:
            pod = by_name.get(switch.pod)
            if entry.name not in faults and (pod is None or entry.is_switching(pod)):
                ongoing[switch.pod].append((entry, switch))
    # A switch may have waited for another, or its pod have died of another. So when one ends, the rest start afresh.
    lasting = {(entry.name, pod) for pod, switches in ongoing.items() for entry, _ in switches}
    afresh = {each.pod for known in status.models for each in known.switches if (known.name, each.pod) not in lasting}
    evicted = dict(observed.evicted)
    for name, switches in ongoing.items():
        found = {}
        if name in evicted:
            found = _evicted(name, evicted[name], switches)
        elif name in by_name and name not in afresh:
            found = _killed(by_name[name], switches) or _timed_out(by_name[name], switches, rollout, observed)
        if found:
            faults |= found
            afresh.add(name)

    def switches_of(entry: EntryRollout) -> tuple[EntrySwitch, ...]:
        return _switches(entry, pods, afresh, observed) if entry.name in tested and entry.name not in faults else ()

    return tuple(replace(entry, switches=switches_of(entry)) for entry in rollout.models), faults


def _reported(entry: EntryRollout, pods: list[Pod], rollout: Rollout, observed: Observed) -> Explanation | None:
    limit = rollout.spec.rollout.switch_timeout
    for pod in pods:
        if error := entry.error_of(pod):
            # A new template waits for this model, so even a transient fault cannot be waited out for ever.
            is_late = rollout.tests_template(entry) and observed.seconds_since(pod.created) > limit
            # A server with no fallback tries again after a kill, which would take its other models down each time.
            if is_late or not error.transient or error.reason == "Killed":
                return Explanation(error.reason, error.message)
    return None


def _too_long(entries: tuple[EntryRollout, ...]) -> dict[str, Explanation]:
    """A spec's size is limited, but the last good revisions that outlive failed edits come from many specs."""
    if not any(entry.is_trying for entry in entries):
        return {}
    sizes = [[size_of(abridged(each)) for each in entry.possible_assignments()] for entry in entries]
    if sum(map(max, sizes)) <= MAX_LIST_BYTES:
        return {}
    advice = "Remove or mend the entries that have failed, or give a long chatTemplate as the path of a mounted file."
    fault = Explanation("ListTooLong", f"A pod's assignment has no room beside the last good revisions. {advice}")
    return {
        entry.name: fault
        for entry, size in zip(entries, sizes, strict=True)
        if entry.is_trying and (entry.last_good is None or size[-1] > size[0])
    }


def _switches(entry: EntryRollout, pods: list[Pod], afresh: set[str], observed: Observed) -> tuple[EntrySwitch, ...]:
    """A switch is timed from when the pod is first seen with its assignment, and again from when it is seen at work."""
    known = {switch.pod: switch for switch in entry.switches if switch.pod not in afresh}
    switching = [pod for pod in pods if pod.started and entry.is_switching(pod)]
    switches = []
    for pod in sorted(switching, key=lambda pod: pod.name not in known)[:_MAX_SWITCHES]:
        switch = known.get(pod.name) or EntrySwitch(pod=pod.name, since=timestamp(observed.now), deaths=pod.deaths)
        if not switch.has_begun and (model := pod.models.get(entry.name)) and model.progress:
            switch = switch.model_copy(update={"has_begun": True, "since": timestamp(observed.now)})
        switches.append(switch)
    return tuple(sorted(switches, key=lambda switch: switch.pod))


def _suspects(switches: list[tuple[EntryRollout, EntrySwitch]]) -> list[tuple[EntryRollout, EntrySwitch]]:
    return [(entry, switch) for entry, switch in switches if switch.has_begun] or switches


def _source(entry: EntryRollout) -> str:
    return (entry.target or entry.wanted).model.source


def _evicted(pod: str, cause: str, switches: list[tuple[EntryRollout, EntrySwitch]]) -> dict[str, Explanation]:
    return {
        entry.name: Explanation("Evicted", f"Pod {pod} was evicted while it switched to {_source(entry)}: {cause}")
        for entry, _ in _suspects(switches)
    }


def _killed(pod: Pod, switches: list[tuple[EntryRollout, EntrySwitch]]) -> dict[str, Explanation]:
    limit = 1 if len(switches) == 1 else _MAX_DEATHS
    death = f"the container of pod {pod.name} died {pod.last_exit}"
    return {
        entry.name: Explanation("Killed", f"While it switched to {_source(entry)}, {death}")
        for entry, switch in _suspects(switches)
        if pod.deaths - switch.deaths >= limit
    }


def _timed_out(
    pod: Pod, switches: list[tuple[EntryRollout, EntrySwitch]], rollout: Rollout, observed: Observed
) -> dict[str, Explanation]:
    limit = rollout.spec.rollout.switch_timeout
    within = f"within rollout.switchTimeout ({limit:g} s)"
    # An entry that has been fetched may be waiting for its turn behind the one that hangs.
    working = [each for each in switches if (model := pod.models.get(each[0].name)) and model.progress]
    # A new pod also loads the other models whose home it is, and each of those may take as long.
    at_home = (entry for entry in rollout.models if entry.home == pod.name and not rollout.tests(entry))
    others = [model for entry in at_home if (model := pod.models.get(entry.name))]
    if not working and any(model.is_busy and not model.serving for model in others):
        limit *= 1 + len(others)
    return {
        entry.name: Explanation("Timeout", f"Pod {pod.name} did not switch to {_source(entry)} {within}.")
        for entry, switch in working or switches
        if observed.seconds_since(datetime.fromisoformat(switch.since)) > limit and (switch.has_begun or not working)
    }
