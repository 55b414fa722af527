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


@pytest.fixture(scope="package")
def _with_admin_key(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("admin"), "--admin-key", "root", "--max-length", 7, key="root") as server:
        yield server


@pytest.fixture(scope="module")
def empty(_with_admin_key):
    """A server with no model, which the admin key `root` can give one."""
    yield _with_admin_key
    assert _with_admin_key.http.delete("/v1/model/unload").is_success
    assert "Traceback" not in _with_admin_key.log
