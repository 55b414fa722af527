"""Reads a config.json that has no weights beside it."""

import json

import pytest

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.model_config import read_config


def config_refusal(folder, model_type, fields):
    (folder / "config.json").write_text(json.dumps(fields | {"model_type": model_type}))
    with pytest.raises(ModelError) as raised:
        read_config(folder)
    return str(raised.value)
