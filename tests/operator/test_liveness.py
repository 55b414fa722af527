"""Runs kopf against a small API server on loopback, whose watch of pods can be broken in several ways."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import aiohttp
import kopf
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer, unused_port

from hotseat_operator.cluster.watch import Watches
from hotseat_operator.cluster.work_queue import WorkQueue
from hotseat_operator.monitoring import health
from hotseat_operator.monitoring.metrics import OperatorMetrics

GROUPS = {
    "v1": ["namespaces", "services", "configmaps", "pods"],
    "apps/v1": ["deployments"],
    "policy/v1": ["poddisruptionbudgets"],
    "hotseat.dev/v1alpha1": ["modelservers"],
}
PERIOD = 0.2


class ApiServer:
    def __init__(self, fault):
        self.fault = fault

    async def handle(self, request):
        _, _, rest = request.path.lstrip("/").partition("/")
        if request.path == "/api":
            return web.json_response({"versions": ["v1"]})
        if request.path == "/apis":
            versions = [(name, {"version": version}) for name, _, version in (g.partition("/") for g in GROUPS)]
            groups = [{"name": name, "versions": [version], "preferredVersion": version} for name, version in versions]
            return web.json_response({"groups": groups[1:]})
        if rest in GROUPS:
            plurals = [plural for plural in GROUPS[rest] if (plural, self.fault) != ("pods", "never started")]
            common = {"singularName": "", "namespaced": True, "verbs": ["list", "watch", "patch"]}
            return web.json_response({"resources": [common | {"name": plural, "kind": plural} for plural in plurals]})
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": []})
        return await self.watch(request, self.fault if request.url.name == "pods" else None)

    async def watch(self, request, fault):
        if fault == "forbidden":
            return web.json_response({}, status=403)
        response = web.StreamResponse()
        await response.prepare(request)
        if request.url.name == "poddisruptionbudgets":
            metadata = {"namespace": "a", "name": "budget", "uid": "1", "labels": {"hotseat.dev/server": "chat"}}
            await response.write(json.dumps({"type": "MODIFIED", "object": {"metadata": metadata}}).encode() + b"\n")
        if fault == "error":
            await response.write(json.dumps({"type": "ERROR", "object": {"code": 500}}).encode() + b"\n")
        await asyncio.sleep(60 if fault == "silent" else float(request.query["timeoutSeconds"]) / 4)
        if fault == "cut":
            request.transport.abort()
        return response


@asynccontextmanager
async def operator(api, namespaces, monkeypatch):
    """Gives a function that waits for an answer of /health, and the keys that the watches reported."""
    app, port, keys = web.Application(), unused_port(), set()
    app.router.add_get("/{path:.*}", api.handle)
    watches = Watches(namespaces, PERIOD)

    async def wait_for(status, lines):
        while True:
            async with aiohttp.request("GET", f"http://127.0.0.1:{port}/health") as response:
                found = (await response.text()).splitlines()
            if (response.status, len(found)) == (status, lines):
                return found
            await asyncio.sleep(0.02)

    async with (
        TestServer(app) as server,
        health.serve("127.0.0.1", port, watches, WorkQueue(None), OperatorMetrics({})),
    ):
        monkeypatch.setattr(kopf, "login_via_client", lambda **_: kopf.ConnectionInfo(server=str(server.make_url(""))))
        task = asyncio.create_task(watches.run(keys.add, keys.add))
        try:
            async with asyncio.timeout(20):
                yield wait_for, keys
        finally:
            task.cancel()
            await asyncio.wait([task])


@pytest.mark.parametrize("fault", ["silent", "cut", "forbidden", "never started"])
def test_probe_fails_for_the_broken_watch_alone(fault, monkeypatch):
    async def scenario():
        async with operator(ApiServer(fault), [], monkeypatch) as (wait_for, _):
            (problem,) = await wait_for(503, lines=1)
            assert problem.startswith("The watch of pods in all namespaces has been silent")

    asyncio.run(scenario())


def test_listed_namespaces_are_watched_apart_and_may_recover(monkeypatch):
    async def scenario():
        api = ApiServer("silent")
        async with operator(api, ["a", "b"], monkeypatch) as (wait_for, keys):
            problems = await wait_for(503, lines=2)
            assert [problem.split(" has ")[0] for problem in problems] == [f"The watch of pods in {n}" for n in "ab"]
            api.fault = None
            assert await wait_for(200, lines=1) == ["ok"]
            assert keys == {("a", "chat")}

    asyncio.run(scenario())


def test_process_exits_when_kopf_gives_up_a_watch(tmp_path):
    async def scenario():
        app, kubeconfig = web.Application(), tmp_path / "kubeconfig"
        app.router.add_get("/{path:.*}", ApiServer("error").handle)
        async with TestServer(app) as server:
            config = {
                "current-context": "test",
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
                "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
                "users": [{"name": "test", "user": {"token": "test"}}],
            }
            kubeconfig.write_text(json.dumps(config))
            command = sys.executable, "-c", "from hotseat_operator.cli import main; main()", "--server-image=server:1"
            process = await asyncio.create_subprocess_exec(
                *command, env={"KUBECONFIG": str(kubeconfig)}, stderr=asyncio.subprocess.PIPE
            )
            try:
                _, log = await asyncio.wait_for(process.communicate(), timeout=30)
            finally:
                if process.returncode is None:
                    process.kill()
        assert process.returncode == 1
        assert "Exiting, because a watch has failed" in log.decode().splitlines()[-1]

    asyncio.run(scenario())


def test_probe_fails_for_a_reconcile_that_hangs():
    async def scenario():
        queue, watches = WorkQueue(lambda _: asyncio.sleep(60)), Watches([])
        workers = asyncio.create_task(queue.run(workers=1))
        queue.add(("a", "chat"))
        queue.add(("a", "next"))
        await asyncio.sleep(0.02)
        assert health.problems(watches, queue) == []
        (problem,) = health.problems(watches, queue, stuck_after=0)
        assert problem.startswith("Reconciling a/chat has taken")
        assert queue.depth() == 1
        workers.cancel()

    asyncio.run(scenario())
