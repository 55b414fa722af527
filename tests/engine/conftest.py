import pytest

from hotseat_engine.process.launcher import Launcher


@pytest.fixture(scope="session")
def shared_launcher(tmp_path_factory):
    launcher = Launcher(cache_folder=tmp_path_factory.mktemp("cache"))
    yield launcher
    launcher.close()


@pytest.fixture
def launcher(shared_launcher):
    """Tests share one, since its standby takes seconds to start. Each ends the workers that it starts."""
    shared_launcher.step_timeout = None
    return shared_launcher
