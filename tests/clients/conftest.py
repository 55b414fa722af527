import pytest

from tests.support.models import SMOL, real
from tests.support.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Its tests are in one xdist group, so that it starts once."""
    real(SMOL)
    # One thread, since the tools that it answers need a core too.
    with Server(tmp_path_factory.mktemp("clients"), SMOL, "--dtype", "float32", "--cpu-threads", 1) as server:
        server.settled()
        yield server
