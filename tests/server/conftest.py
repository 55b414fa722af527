import shutil

import pytest

from tests.server.sayer import Sayer, prepare_model
from tests.support.fake_engine import SimulatedLoop
from tests.support.models import change_config
from tests.support.server import Server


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


@pytest.fixture(scope="module")
def server(empty, tiny, tmp_path_factory):
    """Serves the tiny random model as `chat` and `tiny`, with a context long enough for an answer to be interrupted."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("api") / "tiny")
    settings = {"model": str(change_config(folder, max_position_embeddings=32_768)), "served_model_name": "chat"}
    assert empty.http.post("/v1/model/load", json=settings).is_success
    return empty


@pytest.fixture(scope="package")
def _sayers_model(tmp_path_factory):
    return prepare_model(tmp_path_factory.mktemp("sayer"))


@pytest.fixture(scope="module")
def sayer(_sayers_model):
    with SimulatedLoop() as loop:
        yield Sayer(loop, _sayers_model)
