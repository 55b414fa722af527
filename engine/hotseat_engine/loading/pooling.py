"""Reads what the files of sentence-transformers say of an embedding model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.formats.base import Fields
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
_TEXT_METHOD = {"method": "forward", "method_output_name": "last_hidden_state"}
_USUAL: Mapping[str, object] = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
}
"""The one value that is supported, of each of these options."""
_LOADER_OPTIONS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_TAKEN = frozenset(
    {"max_seq_length", "model_max_length", "do_lower_case", "modality_config", *_LOADER_OPTIONS}
    # These change how a vector is computed, and not the vector.
    | {"backend", "unpad_inputs", "attn_implementation", "dtype", "torch_dtype", "add_pooling_layer", "use_cache"}
    | {"trust_remote_code", "use_fast", "padding_side", "cache_dir"}
    # These count only where a caller says that a text is a query or a document, which no request can.
    | {"query_length", "document_length"}
)
_POOLING_OPTIONS = ("pooling_mode", "embedding_dimension", "word_embedding_dimension", "include_prompt")


class _PipelineModule(msgspec.Struct):
    type: str
    path: str = ""


def with_pooling(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """The config as it is, unless this is an embedding model."""
    if checkpoint.has_file(MODULES_FILE):
        pooling = _read_modules(checkpoint)
    elif config.post_norm:
        # This is what sentence-transformers does with a bare encoder.
        pooling = Pooling(mode="mean", normalize=False)
    else:
        return config
    _check_model(checkpoint.settings(_MODEL_FILE), config.hidden_size)
    inputs = checkpoint.settings(*_INPUT_FILES)
    loader = {name: value for options in _LOADER_OPTIONS for name, value in (inputs.get(options) or {}).items()}
    _check_inputs(inputs, loader)
    limit = loader.get("model_max_length") or inputs.get("max_seq_length")
    limit = limit or checkpoint.settings("tokenizer_config.json").get("model_max_length")
    if not isinstance(limit, int | float | None):
        problem = f"max_seq_length or model_max_length in {checkpoint.path} must be a number, not {limit!r}."
        raise ModelError("BadConfig", problem)
    return replace(
        config,
        pooling=replace(pooling, lower_case=bool(inputs.get("do_lower_case"))),
        max_positions=int(min(config.max_positions, limit or config.max_positions)),
    )


def _check_model(fields: Fields, size: int) -> None:
    if (fields.get("prompts") or {}).get(fields.get("default_prompt_name")):
        raise unsupported("a prompt before every text (default_prompt_name)")
    if (fields.get("truncate_dim") or size) < size:
        raise unsupported(f"shortened vectors (truncate_dim in {_MODEL_FILE})")
    if (kind := fields.get("model_type")) not in (None, _USUAL["model_type"]):
        raise unsupported(f"the sentence-transformers model_type {kind}")


def _check_inputs(inputs: Fields, loader: Fields) -> None:
    """`loader` has the options that sentence-transformers would pass on to `transformers`."""
    unusual = [name for name, value in inputs.items() if value and name not in _TAKEN and value != _USUAL.get(name)]
    # Here false is no default: it may turn off what the config or the tokenizer has turned on.
    unusual += [name for name in loader if name not in _TAKEN or name == "do_lower_case"]
    # With the modality "message", every text is put into the chat template.
    modalities = inputs.get("modality_config") or {"text": _TEXT_METHOD}
    if "message" in modalities or modalities.get("text") != _TEXT_METHOD:
        unusual.append("modality_config")
    if unusual:
        raise unsupported(f"the sentence-transformers option {unusual[0]}")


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


def _read_modules(checkpoint: Checkpoint) -> Pooling:
    modules = _modules(checkpoint.path)
    kinds = [
        module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type
        for module in modules
    ]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(f"the sentence-transformers modules {' + '.join(kinds)}")
    if Path(modules[0].path) != Path():
        raise unsupported(f"a Transformer module in the inner folder {modules[0].path}")
    file = f"{modules[1].path or '.'}/config.json"
    fields = checkpoint.settings(file) or read_json(checkpoint.path / file)
    normalize = checkpoint.settings(*(f"{module.path}/config.json" for module in modules[2:] if module.path))
    if names := [name for name, value in normalize.items() if value not in (None, "sentence_embedding")]:
        raise unsupported(f"the option {names[0]} of Normalize")
    if names := [name for name, value in fields.items() if value and not name.startswith(_POOLING_OPTIONS)]:
        raise unsupported(f"the pooling option {names[0]}")
    switched = [name.removeprefix("pooling_mode_") for name, on in fields.items() if on and "pooling_mode_" in name]
    modes = fields.get("pooling_mode") or switched or "mean"
    name = modes if isinstance(modes, str) else " + ".join(modes)
    if name not in _MODES:
        raise unsupported(f"{name} pooling")
    return Pooling(mode=_MODES[name], normalize="Normalize" in kinds)
