"""Reading what the kubelet and the scheduler say of a pod."""

import pytest

from hotseat_operator.planning.pods import Pod, address
from hotseat_operator.planning.reasons import Explanation


def pod_with(container=None, metadata=None, **status):
    containers = [{"name": "server", "image": "server:1"} | container] if container else []
    return {
        "metadata": {"name": "a", "namespace": "ml", "labels": {}, "creationTimestamp": "2026-01-01T00:00:00Z"}
        | (metadata or {}),
        "status": {"containerStatuses": containers, "podIP": "10.244.0.5"} | status,
    }


RUNNING, BACKING_OFF = {"running": {}}, {"waiting": {"reason": "CrashLoopBackOff"}}
EXITED = {"terminated": {"exitCode": 1, "message": "Traceback\nOSError: disk full\n"}}
CRASHING = Explanation("PodCrashing", "Pod a keeps exiting, last with code 1: OSError: disk full")


@pytest.mark.parametrize(
    ("container", "fault"),
    [
        ({"state": {"waiting": {"reason": "ContainerCreating"}}}, None),
        (
            {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "not found"}}},
            Explanation("ImageNotPulled", "Pod a cannot pull the image server:1: not found"),
        ),
        (
            {"state": {"waiting": {"reason": "CreateContainerConfigError", "message": 'secret "hf" not found'}}},
            Explanation("SecretNotFound", "There is no Secret hf in namespace ml, and pod a cannot start without it."),
        ),
        ({"state": RUNNING, "lastState": EXITED, "restartCount": 1}, None),
        ({"state": BACKING_OFF, "lastState": EXITED, "restartCount": 1}, CRASHING),
        ({"state": RUNNING, "lastState": EXITED, "restartCount": 2}, CRASHING),
        ({"state": EXITED, "restartCount": 2}, CRASHING),
        ({"state": RUNNING, "lastState": EXITED, "restartCount": 9, "ready": True}, None),
        (
            {"state": BACKING_OFF, "lastState": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}},
            Explanation("OutOfMemory", "Pod a keeps running out of memory. Raise resources.limits.memory."),
        ),
    ],
)
def test_fault(container, fault):
    assert Pod.of(pod_with(container), server=None).fault == fault


def test_scheduler_is_quoted_without_its_aside():
    message = "0/1 nodes are available: 1 Insufficient nvidia.com/gpu. preemption: 0/1 nodes are available."
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    note = Pod.of(pod_with(conditions=[condition]), server=None).unschedulable
    assert note.message == "Pod a cannot be scheduled: 0/1 nodes are available: 1 Insufficient nvidia.com/gpu."


def test_damaged_assignment_counts_as_none():
    pod = pod_with(metadata={"annotations": {"hotseat.dev/assignment": "{"}})
    assert Pod.of(pod, server=None).assignment is None


@pytest.mark.parametrize(
    ("pod", "expected"),
    [
        (pod_with({"state": RUNNING}), "10.244.0.5"),
        (pod_with({"state": BACKING_OFF}), None),
        (pod_with({"state": RUNNING}, {"deletionTimestamp": "2026-01-01T00:00:00Z"}), None),
    ],
)
def test_only_a_running_server_is_asked(pod, expected):
    assert address(pod) == expected


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ('MountVolume.SetUp failed for volume "a" : secret "hf" not found', "SecretNotFound"),
        ('MountVolume.SetUp failed for volume "a" : configmap "roots" not found', "ConfigMapNotFound"),
        ('MountVolume.SetUp failed for volume "a" : configmap "chat-abc" not found', None),
        ('MountVolume.SetUp failed for volume "a" : failed to sync secret cache', None),
    ],
)
def test_only_a_missing_object_makes_a_failed_mount_a_fault(message, reason):
    pod = pod_with({"state": {"waiting": {"reason": "ContainerCreating"}}}, {"labels": {"hotseat.dev/template": "abc"}})
    fault = Pod.of(pod, None, [message]).fault
    assert (fault and fault.reason) == reason


def test_death_counts_once_from_the_exit_to_the_restart():
    containers = [
        {"state": RUNNING, "restartCount": 0},
        {"state": EXITED, "restartCount": 0},
        {"state": BACKING_OFF, "lastState": EXITED, "restartCount": 0},
        {"state": RUNNING, "lastState": EXITED, "restartCount": 1},
    ]
    assert [Pod.of(pod_with(container), None).deaths for container in containers] == [0, 1, 1, 1]
