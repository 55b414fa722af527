"""Reads what the files of sentence-transformers say of an embedding model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.formats.checkpoint import Checkpoint, read_json
from hotseat_engine.spec.config import ModelConfig, Pooling, unsupported

MODULES_FILE = "modules.json"
_INPUT_FILES = ("sentence_bert_config.json", "sentence_roberta_config.json", "sentence_xlm-roberta_config.json")
_MODEL_FILE = "config_sentence_transformers.json"
SETTINGS_FILES = (MODULES_FILE, *_INPUT_FILES, _MODEL_FILE)
# Each mode is here by its present name, and by that of the pooling_mode_* switch that older releases wrote.
_MODES: Mapping[str, Literal["mean", "first", "last", "max"]] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "first",
    "cls_token": "first",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}


class _PipelineModule(msgspec.Struct):
    type: str
    path: str = ""


def with_pooling(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """The config as it is, unless this is an embedding model."""
    if checkpoint.has_file(MODULES_FILE):
        pooling = _read_modules(checkpoint.path)
    elif config.post_norm:
        # This is what sentence-transformers does with a bare encoder.
        pooling = Pooling(mode="mean", normalize=False)
    else:
        return config
    model = checkpoint.settings(_MODEL_FILE)
    if (model.get("prompts") or {}).get(model.get("default_prompt_name")):
        raise unsupported("a prompt before every text (default_prompt_name)")
    inputs = checkpoint.settings(*_INPUT_FILES)
    limit = inputs.get("max_seq_length") or checkpoint.settings("tokenizer_config.json").get("model_max_length")
    return replace(
        config,
        pooling=replace(pooling, lower_case=bool(inputs.get("do_lower_case"))),
        max_positions=int(min(config.max_positions, limit or config.max_positions)),
    )


def module_files(folder: Path) -> list[Path]:
    """The settings of the modules that modules.json lists, if it can be read."""
    try:
        return [folder / module.path / "config.json" for module in _modules(folder) if "\0" not in module.path]
    except ModelError:
        return []


def _modules(folder: Path) -> list[_PipelineModule]:
    try:
        return msgspec.json.decode((folder / MODULES_FILE).read_bytes(), type=list[_PipelineModule])
    except (OSError, msgspec.DecodeError) as error:
        raise ModelError("BadConfig", f"{folder / MODULES_FILE} cannot be read: {one_line(error)}.") from None


def _read_modules(folder: Path) -> Pooling:
    modules = _modules(folder)
    kinds = [
        module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type
        for module in modules
    ]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(f"the sentence-transformers modules {' + '.join(kinds)}")
    fields = read_json(folder / modules[1].path / "config.json")
    switched = [name.removeprefix("pooling_mode_") for name, on in fields.items() if on and "pooling_mode_" in name]
    modes = fields.get("pooling_mode") or switched or "mean"
    name = modes if isinstance(modes, str) else " + ".join(modes)
    if name not in _MODES:
        raise unsupported(f"{name} pooling")
    return Pooling(mode=_MODES[name], normalize="Normalize" in kinds)
