import pytest


@pytest.fixture
def stage(tmp_path, monkeypatch, caplog):
    for name, seconds in {
        "router.RELOAD_SECONDS": 0.005,
        "router.LEAVE_SECONDS": 0.05,
        "fleet.POLL_SECONDS": 0.02,
        "fleet.FAST_POLL_SECONDS": 0.01,
        "dispatch.RETRY_SECONDS": 0.01,
        "listener.CHECK_SECONDS": 0.02,
    }.items():
        monkeypatch.setattr(f"hotseat_router.{name}", seconds)
    yield tmp_path
    assert not [each for each in caplog.get_records("call") if each.exc_info and each.name != "aiohttp.server"]
