"""Makes a ModelConfig of a checkpoint's small files."""

from pathlib import Path

from msgspec.structs import replace
from transformers import AutoConfig

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.loading.formats.quantization import read_quantization
from hotseat_engine.loading.pooling import MODULES_FILE, with_pooling
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.spec.config import ModelConfig, unsupported


def read_config(path: Path, trust_remote_code: bool = False) -> ModelConfig:
    """Raises ModelError for a model that cannot be run as it is meant to be."""
    checkpoint = open_checkpoint(path)
    fields = checkpoint.config()
    try:
        config = _read_fields(checkpoint, fields, trust_remote_code)
    except ModelError:
        raise
    except Exception as error:  # transformers has no one type for a bad value
        raise ModelError("BadConfig", f"{checkpoint.config_file} is not valid: {one_line(error)}.") from None
    has_window = any(layer.mixer.window for layer in config.layers)
    if not config.causal and (config.pooling is None or has_window):
        raise unsupported("bidirectional attention " + ("with a window" if has_window else "to generate with"))
    return config


def _read_fields(checkpoint: Checkpoint, fields: Fields, trust_remote_code: bool) -> ModelConfig:
    for architecture in fields.get("architectures") or ():
        if str(architecture).endswith(("Classification", "QuestionAnswering", "RewardModel")):
            raise unsupported(f"the head of {architecture}")
    if not isinstance(kind := fields.get("model_type"), str):
        raise ModelError("BadConfig", f"{checkpoint.config_file} has no model_type.")
    quantization = read_quantization(checkpoint, fields)
    if kind not in FAMILIES:
        if checkpoint.has_file(MODULES_FILE):
            kinds = "bert, roberta, xlm-roberta or a native decoder family"
            raise ModelError("UnsupportedModel", f"The embedding model's type is {kind!r}, and must be {kinds}.")
        from hotseat_engine.models.transformers_backend.probe import probe_config  # it takes seconds to import

        return probe_config(checkpoint.path, fields, quantization, trust_remote_code)
    config = replace(FAMILIES[kind](AutoConfig.for_model(**fields)), quantization=quantization)
    config = with_pooling(config, checkpoint)
    if not config.is_valid():
        problem = "has numbers of layers, heads or experts that no model can have"
        raise ModelError("BadConfig", f"{checkpoint.config_file} {problem}.")
    return config
