"""What the router gains and what it costs, on loopback.

python -m benchmarks.router [--chats] [--latency] [--chunks] [--memory]

With no flag, all four parts run. `--chats` uses three real replicas. The others use a stub for a pod, since a real one
would be the limit, and give the router a core of its own. It needs Linux.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks import router_chats, servers
from benchmarks.models import checkpoint
from hotseat_spec.routing import Endpoint, ListedModel, Routes
from hotseat_spec.server_status import ModelStatus, ServerStatus

_PATH = "/v1/chat/completions"
_MESSAGES = [{"role": ("user", "assistant")[turn % 2], "content": "A few words. " * 40} for turn in range(7)]
_CHAT = {"messages": _MESSAGES, "model": servers.NAME}
_DELTA = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "choices": [{"delta": {"content": " word"}}]}
_EVENT = b"data: %b\n\n" % json.dumps(_DELTA).encode()
_CHUNK = b"%x\r\n%b\r\n" % (len(_EVENT), _EVENT)
_STATUS = ServerStatus(phase="Serving", ready=True, models=[ModelStatus(name=servers.NAME, state="Loaded")])


@dataclass(frozen=True)
class Router:
    port: int
    process: psutil.Process

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def peak_megabytes(self) -> int:
        return (
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * 1024 // 10**6
        )


@contextlib.asynccontextmanager
async def start_router(ports: list[int]) -> AsyncIterator[Router]:
    pods = [
        Endpoint(name=f"pod-{at}", address="127.0.0.1", port=port, status_port=port) for at, port in enumerate(ports)
    ]
    with tempfile.NamedTemporaryFile("w") as routes:
        routes.write(Routes(name="benchmark", pods=pods, models=[ListedModel(name=servers.NAME)]).to_json())
        routes.flush()
        flags = ["--routes", routes.name, "--port=0", "--status-port=0"]
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "hotseat_router", *flags, stderr=subprocess.PIPE
        )
        try:
            log = b""
            async with asyncio.timeout(60):
                while log.count(b" answers at ") < len(pods):
                    log += await process.stderr.readuntil()
            yield Router(int(re.search(rb"API is on port (\d+)", log)[1]), psutil.Process(process.pid))
        finally:
            process.kill()
            await process.wait()


class StubPod(asyncio.Protocol):
    """Answers at once, or begins a stream if the request has the header `x-stream`."""

    def __init__(self, streams: dict[bytes, asyncio.Transport]) -> None:
        self._streams, self._head, self._missing = streams, b"", 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if not self._missing:
            self._head, _, data = data.partition(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", self._head)
            self._missing = int(length[1]) if length else 0
        self._missing -= len(data)
        if self._missing:
            return
        if stream := re.search(rb"x-stream: (\d+)", self._head):
            self._streams[stream[1]] = self._transport
            self._transport.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + _CHUNK)
        else:
            body = _STATUS.model_dump_json().encode() if self._head.startswith(b"GET") else _EVENT
            self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


class StreamReader(asyncio.Protocol):
    def __init__(self, number: int, on_chunk: Callable[[bytes], None]) -> None:
        self._name, self._on_chunk = b"%d" % number, on_chunk

    def connection_made(self, transport: asyncio.Transport) -> None:
        body = json.dumps(_CHAT).encode()
        head = b"POST %b HTTP/1.1\r\nHost: h\r\nx-stream: %b\r\nContent-Length: %d\r\n\r\n"
        transport.write(head % (_PATH.encode(), self._name, len(body)) + body)

    def data_received(self, data: bytes) -> None:
        if _EVENT in data:
            self._on_chunk(self._name)


@dataclass
class Bench:
    router: Router
    pod_port: int
    streams: dict[bytes, asyncio.Transport]
    chunks: int = 0

    @contextlib.asynccontextmanager
    async def streaming(self, count: int) -> AsyncIterator[None]:
        """The pod sends a stream's next chunk when the client has the last, so the router never gets two at once."""

        def on_chunk(name: bytes) -> None:
            self.chunks += 1
            if not self.streams[name].is_closing():
                self.streams[name].write(_CHUNK)

        connect, port = asyncio.get_running_loop().create_connection, self.router.port
        self.streams.clear()
        readers = [StreamReader(number, on_chunk) for number in range(count)]
        clients = await asyncio.gather(*(connect(lambda each=each: each, "127.0.0.1", port) for each in readers))
        try:
            async with asyncio.timeout(30):
                while len(self.streams) < count:  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
            yield
        finally:
            for transport, _ in clients:
                transport.abort()


async def post(session: aiohttp.ClientSession, port: int, body: bytes) -> float:
    began = time.perf_counter()
    async with session.post(f"http://127.0.0.1:{port}{_PATH}", data=body, raise_for_status=True) as response:
        await response.read()
    return time.perf_counter() - began


async def latency(bench: Bench) -> None:
    body, ports = json.dumps(_CHAT).encode(), (bench.pod_port, bench.router.port)
    async with aiohttp.ClientSession() as session:
        pairs = [[await post(session, port, body) for port in ports] for _ in range(3000)]
    added = statistics.quantiles([1000 * (routed - direct) for direct, routed in pairs], n=100)
    print(f"Added to a chat of {len(body) // 1000} kB: {added[49]:.2f} ms at the median, {added[98]:.2f} ms at p99")


async def chunks(bench: Bench) -> None:
    async with bench.streaming(count := 256):
        before = bench.chunks, time.perf_counter(), bench.router.cpu_seconds()
        await asyncio.sleep(5)
        after = bench.chunks, time.perf_counter(), bench.router.cpu_seconds()
    passed, seconds, cpu_seconds = (end - start for start, end in zip(before, after, strict=True))
    print(
        f"Chunks that arrive singly over {count} streams: {passed / seconds:,.0f} a second, "
        f"with {cpu_seconds / seconds:.0%} of one core"
    )


async def memory(bench: Bench) -> None:
    large = json.dumps({"messages": [{"role": "user", "content": "word " * 1_600_000}], "model": servers.NAME}).encode()

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(large), 1 << 16):
            yield large[start : start + (1 << 16)]

    async def upload(session: aiohttp.ClientSession) -> None:
        url, headers = f"http://127.0.0.1:{bench.router.port}{_PATH}", {"Content-Length": str(len(large))}
        await (await session.post(url, data=pieces(), headers=headers, raise_for_status=True)).read()

    async with bench.streaming(1000), aiohttp.ClientSession() as session:
        print(f"Peak memory with 1,000 streams: {bench.router.peak_megabytes()} MB")
        await asyncio.gather(*(upload(session) for _ in range(24)))
        print(f"Peak memory with 24 uploads of 8 MB at once beside them: {bench.router.peak_megabytes()} MB")


async def measure_costs(parts: list[Callable]) -> None:
    streams: dict[bytes, asyncio.Transport] = {}
    pod = await asyncio.get_running_loop().create_server(lambda: StubPod(streams), "127.0.0.1", 0, backlog=4096)
    port, cores = pod.sockets[0].getsockname()[1], sorted(os.sched_getaffinity(0))
    async with start_router([port]) as router:
        router.process.cpu_affinity(cores[-1:])
        os.sched_setaffinity(0, cores[:-1] or cores)
        for part in parts:
            await part(Bench(router, port, streams))
    os.sched_setaffinity(0, cores)


async def measure_chats(replicas: list[servers.Running], words: list[str]) -> None:
    async with start_router([int(each.url.rpartition(":")[2]) for each in replicas]) as router:
        await router_chats.compare(f"http://127.0.0.1:{router.port}", replicas, words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("chats", "latency", "chunks", "memory"):
        parser.add_argument(f"--{name}", action="store_true")
    flags = vars(parser.parse_args())
    wanted = [name for name, is_set in flags.items() if is_set] or list(flags)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    if costs := [part for part in (latency, chunks, memory) if part.__name__ in wanted]:
        uvloop.run(measure_costs(costs))
    if "chats" in wanted:
        model = checkpoint("135M")
        with contextlib.ExitStack() as stack:
            replicas = [stack.enter_context(servers.hotseat(model, *router_chats.flags(model))) for _ in range(3)]
            uvloop.run(measure_chats(replicas, router_chats.words_of(model)))


if __name__ == "__main__":
    main()
