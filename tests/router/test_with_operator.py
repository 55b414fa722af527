"""The operator's reconciler and a real router, with an API server and a kubelet that are only dictionaries."""

import asyncio
from types import SimpleNamespace

from hotseat_operator.cluster.reconcile import Reconciler
from hotseat_operator.planning.observed import template_of
from hotseat_operator.workloads.names import ROUTES_ANNOTATION, TEMPLATE_LABEL
from hotseat_router.cli import make_parser
from tests.operator.routed_world import RoutedWorld, routed_chart
from tests.operator.world import OWNER, World
from tests.router.stage import staged

KEY = (OWNER.namespace, OWNER.name)


class MemoryApi:
    def __init__(self, world):
        metadata = {"namespace": OWNER.namespace, "name": OWNER.name, "uid": OWNER.uid, "generation": 1}
        self.resource = {"metadata": metadata, "spec": world.spec, "status": world.status.to_fields()}
        self.objects = world.children | {("ModelServer", OWNER.name): self.resource}
        self.reads, self.routes_file = [], None

    def add_router(self, template):
        labels = OWNER.router_labels | {TEMPLATE_LABEL: template}
        status = {
            "phase": "Running",
            "podIP": "router",
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"name": "server", "ready": True, "state": {"running": {}}}],
        }
        metadata = {"name": "router", "labels": labels, "annotations": {}, "creationTimestamp": "2026-01-01T00:00:00Z"}
        self.objects["Pod", "router"] = {"metadata": metadata, "status": status}

    async def get(self, kind, namespace, name):
        self.reads.append(kind)
        return self.objects.get((kind, name))

    async def find(self, kind, namespace, labelSelector):
        self.reads.append(kind)
        wanted = dict(pair.split("=") for pair in labelSelector.split(",")).items()
        of_kind = (each for key, each in self.objects.items() if key[0] == kind)
        return [each for each in of_kind if wanted <= each["metadata"]["labels"].items()]

    async def refusal(self, body):
        return None

    async def create(self, body):
        pass

    async def apply(self, body):
        self.objects[body["kind"], body["metadata"]["name"]] = body | {"metadata": body["metadata"] | {"uid": "uid"}}

    async def delete(self, body):
        del self.objects[body["kind"], body["metadata"]["name"]]

    async def write_status(self, resource, status):
        self.resource["status"] = status

    async def annotate(self, kind, namespace, name, annotations):
        self.objects[kind, name]["metadata"]["annotations"] |= annotations
        self.routes_file.write_text(annotations[ROUTES_ANNOTATION])


@staged
async def test_only_a_request_with_a_key_wakes_the_pods(stage):
    world = RoutedWorld.at_zero(replicas=3, router={"replicas": 1}, auth={"secretName": "keys"})
    # With no address in the routes, the router asks nobody for a status.
    del world.children["Service", "chat-pods"]
    api, prompts = MemoryApi(world), asyncio.Queue()
    api.add_router(template_of(world.router_deployment))
    api.routes_file = stage.folder / "routes"
    await stage.start(keys=["secret"])

    def get(url, **options):
        return stage.probes.get(url.removeprefix("http://router:8001"), **options)

    reconciler = Reconciler(api, SimpleNamespace(get=get), routed_chart())
    polling = asyncio.create_task(reconciler.demand.run(prompts.put_nowait))
    assert await reconciler.reconcile(KEY) < 1
    world.children = api.objects
    await stage.until_status(routesId=world.routes.id)

    key = {"Authorization": "Bearer secret"}
    assert "org/old" in [each["id"] for each in (await stage.get("/v1/models", key))[1]["data"]]
    assert ((await stage.post(model="chat"))[0], (await stage.post(model="other", headers=key))[0]) == (401, 404)
    assert (await reconciler.reconcile(KEY), world.count, api.resource["status"]["phase"]) == (600, 0, "Ready")

    request = stage.post_soon(model="org/old", headers=key)
    await reconciler.reconcile(await asyncio.wait_for(prompts.get(), 20))
    assert world.count == 3

    api.resource["spec"] |= {"replicas": 0}
    await reconciler.reconcile(KEY)
    status, body = await request
    assert (status, "spec.replicas is 0" in body["error"]["message"]) == (503, True)
    polling.cancel()


def test_a_router_takes_the_arguments_of_its_pod():
    world = RoutedWorld.settled(router={}, auth={"secretName": "old"})
    world.edit(auth={"secretName": "new"})
    (container,) = world.router_pod["containers"]
    given = make_parser().parse_args(container["args"])
    folders = {str(each) for each in (given.routes.parent, given.initial_routes.parent, *given.api_keys_dir)}
    assert folders == {mount["mountPath"] for mount in container["volumeMounts"]}


def test_what_a_removed_router_left_is_found_with_no_status_and_then_no_longer_looked_for():
    world = RoutedWorld.settled(router={}, replicas=0)
    del world.spec["router"]
    api = MemoryApi(world)
    del api.resource["status"]["routing"]
    reconciler = Reconciler(api, None, routed_chart())
    for _ in range(4):
        api.reads.clear()
        asyncio.run(reconciler.reconcile(KEY))
    plain = World(replicas=0)
    plain.step()
    assert api.objects.keys() - plain.children.keys() == {("ModelServer", "chat")}
    assert sorted(api.reads) == ["ConfigMap", "Deployment", "ModelServer", "Pod", "Service"]
