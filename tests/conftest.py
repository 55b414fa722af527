import gc
import os

import pytest

# Triton reads this when it is imported. NVIDIA's driver makes the device file, so there is no need to import torch.
if not os.path.exists("/dev/nvidiactl"):  # noqa: PTH110
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tests run two at a time, and torch's idle threads would spin on the core that the other needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch and transformers makes a million objects, which the collector would scan again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """A long file that started last would leave the other worker idle. The rest keep their order, to share servers."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama. Copy it before damaging it."""
    from tests.support.models import write_tiny

    return write_tiny(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def other_tiny(tmp_path_factory):
    from tests.support.models import write_tiny

    return write_tiny(tmp_path_factory.mktemp("models") / "other", seed=1)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.support.s3 import running_s3

    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server
