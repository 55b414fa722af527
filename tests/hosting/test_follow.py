"""Following a real file whose reads fail or stall."""

import asyncio
import errno
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from hotseat_server.hosting import follow
from hotseat_server.hosting.catalog import read_catalog
from hotseat_spec.manifest import SpecError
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


@pytest.fixture
def listed(tmp_path):
    entries = "[{name: a, source: org/a, engine: {maxNumSeqs: 2}}, {name: b, source: org/b, pinned: true}]"
    top = "apiVersion: hotseat.dev/v1alpha1\nkind: ModelServer\nmetadata: {name: chat}\n"
    (path := tmp_path / "list.yaml").write_text(f"{top}spec: {{models: {entries}}}\n")
    return path


def test_a_flag_overrides_its_field_in_every_entry(listed):
    flags = {"engine": {"maxNumSeqs": 4}, "model": {"maxModelLen": 32}, "sharing": {"idleTimeout": 5}}
    assignment = follow.read_manifest(listed, flags, has_keys=False)
    entries = [(each.wanted.engine.max_num_seqs, each.wanted.model.max_model_len) for each in assignment.models]
    assert (entries, assignment.sharing.idle_timeout) == ([(4, 32)] * 2, 5)


@pytest.mark.parametrize("flags", [{"model": {"aliases": ["x"]}}, {"adapters": {"x": {"name": "x", "source": "o/x"}}}])
def test_a_flag_that_is_about_one_model_is_refused_for_a_list(listed, flags):
    with pytest.raises(SpecError, match=r"a flag cannot set (aliases|adapters) for all of spec\.models"):
        follow.read_manifest(listed, flags, has_keys=False)


def test_a_catalog_takes_the_entries_of_a_list_unless_one_is_pinned(listed):
    with pytest.raises(SpecError, match="cannot keep b pinned"):
        read_catalog([str(listed)], {}, has_keys=False)
    listed.write_text(listed.read_text().replace(", pinned: true", ""))
    assert read_catalog([str(listed)], {}, has_keys=False)["b"].wanted.model.source == "org/b"
