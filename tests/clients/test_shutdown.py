"""The server exits in bounded time whatever state it is in, and never goes on with a part missing."""

import threading
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.support.server import Server, wait_for

FAULTS = """
import asyncio

async def fail(request, call_next):
    name = request.url.path.strip("/")
    for task in asyncio.all_tasks():
        if task.get_coro().__qualname__ == name:
            task._fut_waiter.set_exception(RuntimeError("An injected fault"))
            break
    return await call_next(request)
"""


@pytest.mark.parametrize("part", ["log_throughput", "Listener._check_progress"])
def test_a_part_that_fails_ends_the_server(tmp_path, part):
    (tmp_path / "faults.py").write_text(FAULTS)
    with Server(
        tmp_path, "--status-port", 0, "--middleware", "faults.fail", env={"PYTHONPATH": str(tmp_path)}
    ) as server:
        with suppress(httpx.TransportError):
            server.http.get(f"/{part}")
        assert server.process.wait(30) == 1
        assert "a part of it failed" in server.log
        assert "An injected fault" in server.log


def test_sigterm_waits_neither_for_a_template_that_never_ends_nor_for_a_stopped_standby(tmp_path, tiny):
    template = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with Server(tmp_path, tiny, "--trust-request-chat-template", "--drain-timeout", 1) as server:
        server.settled()

        def chat():
            with suppress(httpx.TransportError):
                body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template": template}
                server.http.post("/v1/chat/completions", json=body)

        threading.Thread(target=chat, daemon=True).start()
        wait_for(lambda: server.http.get("/api/extra/perf").json()["queue"] == 1)
        standby = server.standby()
        standby.suspend()
        try:
            server.process.terminate()
            assert server.process.wait(30) == 0
            assert not standby.is_running()
        finally:
            with suppress(psutil.NoSuchProcess):
                standby.kill()
