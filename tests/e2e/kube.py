"""Drives the cluster as a user does, with kubectl and helm."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
NAMESPACE = "hotseat-e2e"
SYSTEM_NAMESPACE = "hotseat-e2e-system"
RELEASE = "hotseat-e2e"
OPERATOR = f"deployment/{RELEASE}-operator"


class CommandError(Exception):
    pass


def run(*command, stdin=None):
    if not os.environ.get("KUBECONFIG"):
        raise CommandError("KUBECONFIG is not set, and the default context is not ours to use")
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CommandError(f"{' '.join(command)}: {done.stderr.strip()}")
    return done.stdout


def kubectl(*args, namespace=NAMESPACE, stdin=None):
    return run("kubectl", "--namespace", namespace, *args, stdin=stdin)


def get(*args, namespace=NAMESPACE):
    return json.loads(kubectl("get", *args, "--output=json", namespace=namespace))


def apply(body, namespace=NAMESPACE):
    kubectl("apply", "--filename=-", namespace=namespace, stdin=json.dumps(body))


def image(target, tag=None):
    return f"localhost/hotseat-{target}:{tag or os.environ['HOTSEAT_E2E_TAG']}"


def helm(*args):
    return run("helm", "--namespace", SYSTEM_NAMESPACE, *args)


def install_chart(*settings, source=ROOT, tag=None):
    tags = [f"{target}.image.tag={tag or os.environ['HOTSEAT_E2E_TAG']}" for target in ("operator", "server")]
    values = [f"--set={setting}" for setting in (*tags, *settings)]
    helm("upgrade", "--install", RELEASE, str(source / "charts/hotseat"), "--wait", "--timeout=2m", *values)


def eventually(probe, what, timeout=120):
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.3)
    return value


def operator_pods():
    return get("pods", "--selector=app.kubernetes.io/name=hotseat-operator", namespace=SYSTEM_NAMESPACE)["items"]


@contextmanager
def operator_stopped():
    def scale(replicas):
        kubectl("scale", OPERATOR, f"--replicas={replicas}", namespace=SYSTEM_NAMESPACE)
        eventually(lambda: len(operator_pods()) == replicas, f"{replicas} operator pods")

    scale(0)
    try:
        yield
    finally:
        scale(1)


def put_secret(name, **entries):
    apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": entries})


class ModelServer:
    def __init__(self, name, **spec):
        self.name = name
        self.spec = spec
        self.selector = f"--selector=hotseat.dev/server={name}"

    def apply(self, source=None, **changes):
        """Applies the first spec with these changes, so with none it takes back every edit."""
        spec = self.spec | changes | ({"model": {"source": source}} if source else {})
        manifest = {"apiVersion": "hotseat.dev/v1alpha1", "kind": "ModelServer", "metadata": {"name": self.name}}
        apply(manifest | {"spec": spec})
        return self

    def delete(self):
        kubectl("delete", "modelserver", self.name, "--ignore-not-found")

    def wait(self, condition="Ready"):
        """Returns the condition once it holds for the latest spec."""
        kubectl("wait", f"modelserver/{self.name}", f"--for=condition={condition}", "--timeout=150s")
        return self.conditions()[condition]

    def status(self):
        return get("modelserver", self.name)["status"]

    def conditions(self):
        return {condition["type"]: condition for condition in self.status().get("conditions", ())}

    def holding(self):
        """The types of the conditions that are true."""
        return {type for type, condition in self.conditions().items() if condition["status"] == "True"}

    def revision(self):
        return self.status()["wanted"]["id"]

    def pods(self):
        return [pod for pod in get("pods", self.selector)["items"] if "deletionTimestamp" not in pod["metadata"]]

    def routers(self):
        pods = get("pods", f"--selector=hotseat.dev/router={self.name}")["items"]
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def restarts(self):
        """Each pod's restart count, by its UID."""
        return {pod["metadata"]["uid"]: pod["status"]["containerStatuses"][0]["restartCount"] for pod in self.pods()}

    def pod_status(self, name):
        """What the pod says at /status, or nothing if its server is not running."""
        try:
            return json.loads(kubectl("get", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods/{name}:8001/proxy/status"))
        except CommandError:
            return {}

    def pod_statuses(self):
        return {pod["metadata"]["name"]: self.pod_status(pod["metadata"]["name"]) for pod in self.pods()}

    def serving(self):
        """The revision that each pod says it serves, in the order of their names."""
        return [(status.get("serving") or {}).get("id") for status in self.pod_statuses().values()]

    def events(self):
        uid = get("modelserver", self.name)["metadata"]["uid"]
        return get("events", f"--field-selector=involvedObject.uid={uid}")["items"]
