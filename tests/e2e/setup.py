"""Prepares the cluster for the tests and the benchmarks, and clears up after them."""

import json
from contextlib import contextmanager

from tests.e2e import kube
from tests.e2e.toolbox import Toolbox

GPU, GPUS = "nvidia.com/gpu", 3


@contextmanager
def chart():
    _clear()
    for namespace in kube.NAMESPACE, kube.SYSTEM_NAMESPACE:
        kube.kubectl("create", "namespace", namespace)
    kube.kubectl("label", "namespace", kube.NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
    kube.install_chart()
    try:
        yield
    finally:
        _clear()


def _clear():
    """Also removes what an interrupted run has left."""
    kube.helm("uninstall", kube.RELEASE, "--ignore-not-found")
    kube.kubectl("delete", "namespace", kube.NAMESPACE, kube.SYSTEM_NAMESPACE, "--ignore-not-found")
    kube.kubectl("delete", "persistentvolumes", f"--selector=app.kubernetes.io/instance={kube.RELEASE}")


@contextmanager
def toolbox():
    """Puts the models on a node that offers three GPUs. They are only advertised, so the models run on the CPU."""
    node = next(node for node in kube.get("nodes")["items"] if not node["spec"].get("taints"))
    name, before = node["metadata"]["name"], node["status"]["capacity"].get(GPU)

    def advertise(count):
        amounts = {GPU: count}
        patch = json.dumps({"status": {"capacity": amounts, "allocatable": amounts}})
        kube.kubectl("patch", "node", name, "--subresource=status", "--patch", patch)

    advertise(str(GPUS))
    try:
        box = Toolbox(name)
        box.start()
        yield box
        box.shell("rm -rf /models/*")
    finally:
        advertise(before)
