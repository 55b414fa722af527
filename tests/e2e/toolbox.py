"""What the tests need on a node, done through pods so that it is the same on every kind of cluster."""

import os
import re
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.e2e import kube, weights

PVC, CACHE_PVC = "models", "cache"

_VOLUME = "hotseat-e2e-models"
_FOLDER = f"/var/tmp/{_VOLUME}"
_IN_POD = Path(__file__).parent / "in_pod"


class Toolbox:
    """A root pod that fills a PVC with models, serves them as a hub does, and sees the node's processes."""

    def __init__(self, node):
        self._node = node

    def start(self):
        folder = {"hostPath": {"path": _FOLDER, "type": "DirectoryOrCreate"}}
        self._create_pvc(_VOLUME, kube.NAMESPACE, PVC, folder)
        self._create_pvc(f"{_VOLUME}-system", kube.SYSTEM_NAMESPACE, PVC, folder)
        container = {"volumeMounts": [{"name": "models", "mountPath": "/models"}], "securityContext": {"runAsUser": 0}}
        volumes = [{"name": "models", "persistentVolumeClaim": {"claimName": PVC}}]
        _start_pod("toolbox", "hub.py", ["/models"], container, {"hostPID": True, "volumes": volumes})
        self.hub = f"http://{kube.get('pod', 'toolbox', namespace=kube.SYSTEM_NAMESPACE)['status']['podIP']}:8080"
        self._copy_weights()
        self.shell("cp -r /models/small /models/truncated && truncate --size=100M /models/truncated/model.safetensors")
        self.shell("cp -r /models/tiny-a /models/no-chat && rm /models/no-chat/chat_template.jinja")
        self.shell("cp -r /models/tiny-a /models/gated && mkdir /models/cache")
        # Unlike a hostPath, a local volume is handed to the pod's fsGroup, as a cloud's disk is.
        self._create_pvc(f"{_VOLUME}-cache", kube.NAMESPACE, CACHE_PVC, {"local": {"path": f"{_FOLDER}/cache"}})

    def shell(self, command):
        return kube.kubectl("exec", "toolbox", "--", "sh", "-c", command, namespace=kube.SYSTEM_NAMESPACE)

    def kill(self, pod, what="container", signal="SIGKILL"):
        """Signals the pod's container, as the kernel does when memory runs out, or only its engine or worker rank."""
        script, (container,) = (_IN_POD / "kill.py").read_text(), pod["spec"]["containers"]
        arguments = [f"{pod['metadata']['uid']}/containers/{container['name']}/", what, signal]
        kube.kubectl("exec", "toolbox", "--", "python", "-c", script, *arguments, namespace=kube.SYSTEM_NAMESPACE)

    def _create_pvc(self, volume_name, namespace, name, source):
        labels = kube.get("node", self._node)["metadata"]["labels"]
        host = {"key": "kubernetes.io/hostname", "operator": "In", "values": [labels["kubernetes.io/hostname"]]}
        common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
        affinity = {"required": {"nodeSelectorTerms": [{"matchExpressions": [host]}]}}
        volume = common | source | {"capacity": {"storage": "2Gi"}, "nodeAffinity": affinity}
        pvc = common | {"volumeName": volume_name, "resources": {"requests": {"storage": "2Gi"}}}
        metadata = {"name": volume_name, "labels": {"app.kubernetes.io/instance": kube.RELEASE}}
        kube.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": volume})
        body = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": pvc}
        kube.apply(body, namespace)

    def _copy_weights(self):
        unpack = "rm -rf /models/* && tar -x -C /models && chmod -R a+rX /models"
        command = ["kubectl", "exec", "-i", "-n", kube.SYSTEM_NAMESPACE, "toolbox", "--", "sh", "-c", unpack]
        with tempfile.TemporaryDirectory() as scratch, subprocess.Popen(command, stdin=subprocess.PIPE) as process:
            # The hub's cache is made of symbolic links.
            with tarfile.open(fileobj=process.stdin, mode="w|", dereference=True, bufsize=2**20) as archive:
                for name, folder in (weights.download() | weights.write_tiny_ones(Path(scratch))).items():
                    archive.add(folder, name)
            process.stdin.close()
        assert process.returncode == 0, "could not copy the weights to the node"


def wait_for_route(url):
    """Kube-proxy learns of a pod that has become ready a moment after the operator does."""

    def answers():
        try:
            return httpx.get(f"{url}/ready", timeout=2, trust_env=False).is_success
        except httpx.TransportError:
            return False

    kube.eventually(answers, "the Service to reach a pod", timeout=30)


@contextmanager
def service_url(name):
    """A URL that leads through the Service's cluster address."""
    with _route_to(name) as url:
        wait_for_route(url)
        yield url


@contextmanager
def _route_to(name):
    address = kube.get("service", name)["spec"]["clusterIP"]
    if os.environ.get("HOTSEAT_E2E_ON_NODE"):
        yield f"http://{address}"
        return
    # Forwarding a port to a Service would pick one pod and bypass it, so forward to a relay in the cluster.
    relay = f"relay-{name}"
    _start_pod(relay, "relay.py", [address], {}, {})
    command = ["kubectl", "port-forward", "-n", kube.SYSTEM_NAMESPACE, "--address=127.0.0.1", f"pod/{relay}", ":8080"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarder:
        try:
            local = re.search(r"127\.0\.0\.1:\d+", forwarder.stdout.readline())
            assert local, "kubectl port-forward did not start"
            yield f"http://{local[0]}"
        finally:
            forwarder.terminate()
            kube.kubectl("delete", "pod", relay, namespace=kube.SYSTEM_NAMESPACE)


def _start_pod(name, script, args, container, spec):
    command = ["python", "-c", (_IN_POD / script).read_text(), *args]
    probe = {"tcpSocket": {"port": 8080}, "periodSeconds": 1}
    container = container | {"name": name, "image": kube.image("operator"), "command": command, "startupProbe": probe}
    spec = spec | {"containers": [container], "terminationGracePeriodSeconds": 1}
    kube.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}, kube.SYSTEM_NAMESPACE)
    kube.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=120s", namespace=kube.SYSTEM_NAMESPACE)
