"""Following a real file whose reads fail or stall."""

import asyncio
import errno
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from hotseat_server.hosting import follow
from tests.support.fake_engine import assignment_for
from tests.support.server import manifest


@pytest.fixture(params=["manifest", "assignment"])
def followed(request, tmp_path):
    """How to follow a file that asks for org/a, and how to make it ask for another source."""
    path, is_manifest = tmp_path / "file", request.param == "manifest"

    def write(source):
        path.write_text(manifest(source) if is_manifest else assignment_for(source).to_json())

    write("org/a")
    return follow.manifest(path, {}, has_keys=False) if is_manifest else follow.assignments(path, None), write


def test_an_edit_is_not_lost_while_descriptors_run_out(loop, server, followed, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, "Too many open files")

    run, write = followed
    loop.create_task(run(server.host))
    loop.advance(5)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", refuse)
        write("org/bb")
        loop.advance(5)
    assert server.engine.source == "org/a"
    loop.advance(5)
    assert (server.engine.source, server.status().error) == ("org/bb", None)


@pytest.mark.parametrize("call", ["stat", "read_bytes"])
def test_a_stalled_file_system_does_not_stall_the_event_loop(followed, monkeypatch, call):
    real, loop_runs, waits = getattr(Path, call), threading.Event(), []

    def stall(path):
        waits.append(loop_runs.wait(10))
        return real(path)

    async def main():
        assigned = asyncio.Queue()
        following = asyncio.create_task(followed[0](SimpleNamespace(assign=assigned.put_nowait)))
        asyncio.get_running_loop().call_later(0.02, loop_runs.set)
        await assigned.get()
        following.cancel()

    with monkeypatch.context() as patch:
        patch.setattr(Path, call, stall)
        asyncio.run(main())
    assert set(waits) == {True}
