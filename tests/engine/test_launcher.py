"""One launcher that many slots use at once."""

import asyncio
import fcntl

import pytest

from hotseat_engine import ModelError
from hotseat_engine.loading.sources import locks
from hotseat_engine.process.launcher import Launcher
from hotseat_engine.process.messages import FetchOptions
from hotseat_engine.spec.prepared import no_progress
from hotseat_spec.assignment import Revision
from hotseat_spec.manifest import parse_spec
from tests.engine.test_frozen import generate, run
from tests.support.hub import FaultyHub


def revision(source, **model):
    return Revision.of(parse_spec({"model": {"source": str(source), **model}}))


def prepare(launcher, wanted):
    return launcher.prepare(wanted, FetchOptions(), no_progress)


def test_engines_that_share_the_device_get_a_smaller_cache_and_give_the_same_tokens(launcher, tiny, monkeypatch):
    async def scenario():
        alone = await prepare(launcher, revision(tiny))
        monkeypatch.setattr(launcher, "shares_device", True)
        shared = await prepare(launcher, revision(tiny))
        assert shared.plan.cache_bytes < alone.plan.cache_bytes
        engines = await asyncio.gather(*(launcher.load(each, no_progress) for each in (alone, shared)))
        try:
            one, two = await asyncio.gather(*map(generate, engines))
        finally:
            await asyncio.gather(*(engine.stop("done") for engine in engines))
        assert [delta.sample for delta in one] == [delta.sample for delta in two] != []

    run(scenario())


@pytest.mark.slow
def test_many_slots_prepare_at_once_and_keep_their_own_files(tiny, tmp_path, monkeypatch):
    async def is_held():
        # This waits for the earlier calls, since one thread makes them in order.
        await asyncio.wrap_future(launcher._holds._submit(lambda: None))
        (path,) = (tmp_path / "locks").glob(f"*@{hub.commit}")
        if file := locks.try_lock(path, fcntl.LOCK_EX):
            file.close()
        return file is None

    async def scenario():
        # More requests than the standby's socket holds, while it is still importing.
        standby, absent = launcher._standby, revision(tmp_path / "absent")
        errors = await asyncio.gather(*(prepare(launcher, absent) for _ in range(300)), return_exceptions=True)
        assert {(type(error), error.reason) for error in errors} == {(ModelError, "ModelNotFound")}
        assert launcher._standby is standby

        wanted = [revision("org/tiny", maxModelLen=length) for length in (100, 101, 102)]
        await asyncio.gather(*(prepare(launcher, each) for each in wanted))
        assert hub.downloaded.count("model.safetensors") == 1
        launcher.keep_only([wanted[0]])
        assert await is_held()
        launcher.keep_only([])
        assert not await is_held()

    with FaultyHub(tiny) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        launcher = Launcher(cache_folder=tmp_path)
        try:
            run(scenario())
        finally:
            launcher.close()
