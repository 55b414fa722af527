"""The second promise, for the operator: it takes over the objects that a release wrote, and changes none of them."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
import yaml

from hotseat_operator.cluster.reconcile import Reconciler
from hotseat_operator.config.settings import OperatorConfig
from hotseat_spec.assignment import Assignment
from hotseat_spec.status import ModelServerStatus
from tests.release.recorded import RELEASES

ANNOTATION = "hotseat.dev/assignment"


class RecordedCluster:
    """Stands in for the API server and for the pods' /status. It answers reads, and lists every other call."""

    def __init__(self, folder):
        objects = (yaml.safe_load(path.read_text()) for path in folder.glob("*.yaml"))
        self.objects = {each["kind"]: each for each in objects}
        self.resource, self.pod = self.objects["ModelServer"], self.objects["Pod"]
        self.assignment = self.pod["metadata"]["annotations"][ANNOTATION]
        self.writes = []

    async def get(self, kind, namespace, name):
        return {"kind": kind} if kind == "PersistentVolumeClaim" else self.objects[kind]

    async def find(self, kind, namespace, **selectors):
        if kind != "Pod":
            return [self.objects[kind]]
        # One pod was recorded, and the replicas differ only in their names.
        names = (each["name"] for each in self.resource["status"]["pods"])
        return [self.pod | {"metadata": self.pod["metadata"] | {"name": name}} for name in names]

    def __getattr__(self, call):
        async def write(*arguments, **keywords):
            self.writes.append((call, *arguments, *keywords.values()))

        return write

    @contextlib.asynccontextmanager
    async def get_status(self, url, **options):
        wanted, attempt = self.resource["status"]["wanted"], json.loads(self.assignment)["attempt"]
        status = {"phase": "Serving", "ready": True, "attempt": attempt, "wanted": wanted, "serving": wanted}
        content = asyncio.StreamReader()
        content.feed_data(json.dumps(status).encode())
        content.feed_eof()
        yield SimpleNamespace(content=SimpleNamespace(readany=content.read))

    def reconcile(self):
        config = OperatorConfig(server_image="example.com/server:next")
        reconciler = Reconciler(self, SimpleNamespace(get=self.get_status), config)
        asyncio.run(reconciler.reconcile((self.resource["metadata"]["namespace"], self.resource["metadata"]["name"])))
        return self.writes


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def cluster(request):
    return RecordedCluster(request.param / "cluster")


def test_the_status_is_read_with_nothing_lost(cluster):
    status = cluster.resource["status"]
    assert ModelServerStatus.model_validate(status).to_fields() == status


def test_the_assignments_are_read_with_nothing_lost(cluster):
    for text in cluster.assignment, cluster.objects["ConfigMap"]["data"]["assignment.json"]:
        assert json.loads(Assignment.model_validate_json(text).to_json()) == json.loads(text)


def test_a_new_operator_with_a_new_default_image_writes_nothing(cluster):
    assert cluster.reconcile() == []


def test_a_switch_gives_the_old_pod_only_fields_that_it_knows(cluster):
    cluster.resource["spec"]["model"]["source"] = "pvc://models/large"
    cluster.resource["metadata"]["generation"] += 1
    (text,) = find(ANNOTATION, cluster.reconcile())
    new, old = json.loads(text), json.loads(cluster.assignment)
    assert new["wanted"] == old["wanted"] | {"id": new["wanted"]["id"], "model": {"source": "pvc://models/large"}}
    assert (new["fallback"], new["rollout"], new["server"]) == (old["wanted"], old["rollout"], old["server"])


def find(key, value):
    """The values under this key, at any depth."""
    if isinstance(value, dict):
        return [value[key]] if key in value else find(key, list(value.values()))
    return [found for item in value for found in find(key, item)] if isinstance(value, list | tuple) else []
