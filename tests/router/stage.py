"""A real router and fake pods, on loopback sockets in one event loop."""

import asyncio
import contextlib
import functools
import json
import socket
import time

import aiohttp
import uvloop
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from hotseat_router import router
from hotseat_router.listener import listen
from hotseat_spec.paths import ERROR_HEADER
from hotseat_spec.routing import Endpoint, ListedModel, Routes
from hotseat_spec.server_status import ModelStatus, ServerStatus

CHAT = "/v1/chat/completions"


async def until(get):
    deadline = time.monotonic() + 20
    while not (value := await result if asyncio.iscoroutine(result := get()) else result):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.005)
    return value


def status_of(ready=True, phase="Serving", **states):
    models = [ModelStatus(name=name, state=state, accepting=state != "Failed") for name, state in states.items()]
    return ServerStatus(phase=phase, ready=ready, models=models)


def refusal(status, message, code=None):
    async def answer(request):
        headers = {ERROR_HEADER: code} if code else {}
        return web.json_response({"error": {"message": message}}, status=status, headers=headers)

    return answer


class FakePod:
    def __init__(self, name, status):
        self.name, self.status = name, status
        self.is_silent = False
        self.polls = 0
        self.seen = []
        """Each request of the API, and its body."""
        self.answer = self.say_name
        self._sockets = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
        port, status_port = (each.getsockname()[1] for each in self._sockets)
        self.endpoint = Endpoint(name=name, address="127.0.0.1", port=port, status_port=status_port)
        self._runners = []

    async def start(self):
        for handler, listening in zip((self._handle, self._report), self._sockets, strict=True):
            server = web.Server(handler, handler_cancellation=True, auto_decompress=False)
            await (runner := web.ServerRunner(server, shutdown_timeout=0.01)).setup()
            await web.SockSite(runner, listening).start()
            self._runners.append(runner)

    async def stop_accepting(self):
        await next(iter(self._runners[0].sites)).stop()

    async def close_api(self):
        await self._runners.pop(0).cleanup()

    async def stop(self):
        while self._runners:
            await self._runners.pop().cleanup()

    async def say_name(self, request):
        return web.json_response({"pod": self.name})

    async def _handle(self, request):
        self.seen.append((request, await request.content.read()))
        return await self.answer(request)

    async def _report(self, request):
        self.polls += 1
        await until(lambda: not self.is_silent)
        return web.json_response(self.status.model_dump(mode="json"))


class Stage:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.signals = asyncio.Queue()
        self.routes = Routes(
            name="team", models=[ListedModel(name="a", aliases=["alias"], adapters=["sql"]), ListedModel(name="b")]
        )
        self._edits = 0

    async def pod(self, name, status=None):
        pod = FakePod(name, status or status_of(a="Loaded", b="Unloaded"))
        await pod.start()
        self._stack.push_async_callback(pod.stop)
        return pod

    async def start(self, *pods, keys=(), **fields):
        sockets = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
        self.port, status_port = (each.getsockname()[1] for each in sockets)
        folders = [self.folder / f"keys-{number}" for number in range(len(keys))]
        for folder, key in zip(folders, keys, strict=True):
            folder.mkdir()
            (folder / "key").write_text(key)
        setup = router.Setup(
            routes=self.folder / "routes",
            initial_routes=self.folder / "initial",
            key_folders=folders,
            api_socket=sockets[0],
            status_socket=sockets[1],
        )
        self.running = asyncio.create_task(router.run(setup, self.signals))
        self._stack.push_async_callback(self._stop)
        self.api, self.probes = self.session(self.port), self.session(status_port)
        await self.route(*pods, file="initial", **fields)
        await self.until_status(ready=True)

    def session(self, port):
        session = aiohttp.ClientSession(f"http://127.0.0.1:{port}", auto_decompress=False)
        self._stack.push_async_callback(session.close)
        return session

    async def _stop(self):
        self.signals.put_nowait(None)
        self.signals.put_nowait(None)
        await self.running

    async def route(self, *pods, file="routes", **fields):
        self._edits += 1
        fields |= {"id": str(self._edits), "pods": [pod.endpoint for pod in pods]}
        self.routes = Routes.model_validate(self.routes.model_dump(by_alias=False, exclude_unset=True) | fields)
        (self.folder / file).write_text(self.routes.to_json())
        await self.until_status(routesId=self.routes.id)

    async def status(self):
        return await (await self.probes.get("/status")).json()

    async def until_status(self, **fields):
        async def holds():
            return fields.items() <= (await self.status()).items()

        await until(holds)

    async def polled(self, pod):
        """Returns once the router has read the pod's present status."""
        goal = pod.polls + 2
        await until(lambda: pod.polls >= goal)

    async def metric(self, name, **labels):
        families = text_string_to_metric_families(await (await self.probes.get("/metrics")).text())
        samples = [each for family in families for each in family.samples if each.name == f"hotseat_router_{name}"]
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    async def post(self, path=CHAT, headers=None, **body):
        async with self.api.post(path, data=json.dumps(body), headers=headers) as response:
            return response.status, await response.json()

    def post_soon(self, **body):
        return asyncio.create_task(self.post(**body))

    async def get(self, path, headers=None):
        async with self.api.get(path, headers=headers) as response:
            return response.status, await response.json()

    async def connect(self, head, receive_buffer=None):
        client = socket.socket()
        if receive_buffer:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        client.connect(("127.0.0.1", self.port))
        reader, writer = await asyncio.open_connection(sock=client)
        self._stack.callback(writer.close)
        writer.write(head)
        return reader, writer


def staged(test):
    """Runs an async test. Its `stage` fixture is a folder, which this turns into a Stage."""

    async def run(stage, **arguments):
        async with contextlib.AsyncExitStack() as stack:
            await test(Stage(stage, stack), **arguments)

    return functools.wraps(test)(lambda **arguments: uvloop.run(run(**arguments)))
