import pytest

from tests.support.models import SMOL, real
from tests.support.server import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """A real model with no special settings, for the tests of the APIs to share."""
    real(SMOL)
    arguments = (SMOL, "--served-model-name", "smol", "--max-model-len", "4096")
    with Server(tmp_path_factory.mktemp("api"), *arguments) as server:
        server.settled()
        yield server
