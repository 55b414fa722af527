import pytest

from tests.support.fake_engine import FakeServer, SimulatedLoop


@pytest.fixture
def loop(caplog):
    with SimulatedLoop() as loop:
        yield loop
    # The supervisor turns an illegal move in a switch into a failed switch, which a test might take for its own.
    assert not [record for record in caplog.get_records("call") if record.name == "asyncio"]
    assert not [record for record in caplog.get_records("call") if "cannot move" in str(record.exc_info)]


@pytest.fixture
def server(loop):
    return FakeServer(loop)
