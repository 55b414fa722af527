import os

import pytest
from huggingface_hub import constants

from hotseat_engine.loading.sources import transfer
from hotseat_engine.loading.sources.cache import WeightCache
from tests.support.hub import FaultyHub


@pytest.fixture(autouse=True)
def _no_pauses_and_nothing_of_the_users(monkeypatch, tmp_path):
    monkeypatch.setattr(transfer, "_RETRY_PAUSES", (0, 0, 0))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "huggingface"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    for name in ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT"):
        monkeypatch.setattr(constants, name, 10)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith(("AWS_", "HF_TOKEN"))]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def hub(tiny, monkeypatch):
    with FaultyHub(tiny) as hub:
        yield hub.use(monkeypatch)


@pytest.fixture
def bucket(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return s3


@pytest.fixture
def cache(tmp_path):
    return WeightCache(tmp_path / "cache")
