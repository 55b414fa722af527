"""Makes a ModelConfig of a checkpoint's small files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from transformers import AutoConfig

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.loading.formats.huggingface import SAFETENSORS
from hotseat_engine.loading.formats.quantization import read_quantization
from hotseat_engine.loading.modules import MODULES_FILE
from hotseat_engine.loading.pooling import with_pooling
from hotseat_engine.models.families import FAMILIES
from hotseat_engine.models.families.classifiers import is_classifier, with_classifier
from hotseat_engine.spec.config import ModelConfig, unsupported

_SAME_ARCHITECTURE: Mapping[str, str] = {"kimi_k2": "deepseek_v3"}
"""Types that `transformers` lacks, each with the type whose architecture it has."""
_HEADS = ("Classification", "QuestionAnswering", "RewardModel")
_UNSUPPORTED_PARTS: Mapping[str, str] = {
    "index_topk": "sparse attention with an indexer",
    "hc_mult": "several residual streams",
}
"""What neither a native family nor the transformers back end has, by the field that asks for it."""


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
    if not config.causal and config.pooling is None:
        raise unsupported("bidirectional attention to generate with")
    # The other decoders do not agree on how far a window reaches in both directions.
    is_embedding_gemma = config.family == "gemma3_text" and fields.get("use_bidirectional_attention")
    if not config.causal and config.has_window and not (config.is_encoder or is_embedding_gemma):
        raise unsupported("bidirectional attention with a window")
    return config


def _read_fields(checkpoint: Checkpoint, fields: Fields, trust_remote_code: bool) -> ModelConfig:
    heads = [name for name in map(str, fields.get("architectures") or ()) if name.endswith(_HEADS)]
    if unknown := [name for name in heads if not is_classifier(name, fields.get("model_type"))]:
        raise unsupported(f"the head of {unknown[0]}")
    if not isinstance(kind := fields.get("model_type"), str):
        raise ModelError("BadConfig", f"{checkpoint.config_file} has no model_type.")
    if (weights := fields.get("transformers_weights")) not in (None, *SAFETENSORS):
        raise unsupported(f"weights under another name ({weights} as transformers_weights)")
    text = fields.get("text_config") or fields
    if parts := [f"{part} ({name})" for name, part in _UNSUPPORTED_PARTS.items() if text.get(name)]:
        raise ModelError("UnsupportedModel", f"{kind} has {' and '.join(parts)}, which Hotseat does not support.")
    kind = _SAME_ARCHITECTURE.get(kind, kind)
    quantization = read_quantization(checkpoint, fields)
    if kind not in FAMILIES:
        if checkpoint.has_file(MODULES_FILE):
            kinds = "bert, roberta, xlm-roberta, mpnet, modernbert, nomic_bert or a native decoder family"
            raise ModelError("UnsupportedModel", f"The embedding model's type is {kind!r}, and must be {kinds}.")
        from hotseat_engine.models.transformers_backend.probe import probe_config  # it takes seconds to import

        return probe_config(checkpoint.path, fields, quantization, trust_remote_code)
    loaded = transformers_config(fields)
    config = FAMILIES[kind](loaded)
    config = with_pooling(with_classifier(config, loaded) if heads else config, checkpoint)
    if not config.is_valid():
        problem = "has numbers of layers, heads or experts that no model can have"
        raise ModelError("BadConfig", f"{checkpoint.config_file} {problem}.")
    # The memory plan needs each weight's scheme before any weight is downloaded.
    return replace(config, quantization=read_quantization(checkpoint, fields, config.weights().values()))


def transformers_config(fields: Fields) -> Any:
    """The fields as a configuration of `transformers`' own. No code that `auto_map` names is run."""
    kind = fields["model_type"]
    return AutoConfig.for_model(**_with_declared_types({**fields, "model_type": _SAME_ARCHITECTURE.get(kind, kind)}))


def _with_declared_types(value: Any) -> Any:
    """Undoes what `transformers` saves in another type than the one that it then insists on."""
    if isinstance(value, list):
        return [_with_declared_types(each) for each in value]
    if not isinstance(value, dict):
        return value
    # A number that JSON lacks is saved as an object, such as {"__float__": "Infinity"}.
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    # The first version that had Llama 4 saved this switch as the number 4.
    if isinstance(tuning := value.get("attn_temperature_tuning"), int):
        value = value | {"attn_temperature_tuning": bool(tuning)}
    return {name: _with_declared_types(each) for name, each in value.items()}
