"""Reads what the files of sentence-transformers say of an embedding model or a reranker."""

import logging
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.base import Fields
from hotseat_engine.loading.formats.checkpoint import Checkpoint
from hotseat_engine.loading.modules import MODULES_FILE, convert_settings, read_modules
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.pooling import Pooling

logger = logging.getLogger(__name__)

_INPUT_FILES = ("sentence_bert_config.json", "sentence_roberta_config.json", "sentence_xlm-roberta_config.json")
_MODEL_FILE = "config_sentence_transformers.json"
SETTINGS_FILES = (MODULES_FILE, *_INPUT_FILES, _MODEL_FILE)
_LOADER_OPTIONS = ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs")
_TAKEN = frozenset(
    {"max_seq_length", "model_max_length", "do_lower_case", "modality_config", *_LOADER_OPTIONS}
    # These change how a vector is computed, and not the vector.
    | {"backend", "unpad_inputs", "attn_implementation", "dtype", "torch_dtype", "add_pooling_layer", "use_cache"}
    | {"trust_remote_code", "use_fast", "padding_side", "cache_dir"}
    # These count only in encode_query and encode_document. A request is a call of encode.
    | {"query_length", "document_length"}
)


class _ModelOptions(msgspec.Struct):
    model_type: str | None = None
    prompts: dict[str, Any] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Annotated[int, msgspec.Meta(ge=0)] | None = None


def with_pooling(config: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    """The config as it is, unless the model embeds or reranks."""
    if checkpoint.has_file(MODULES_FILE):
        pooling = read_modules(checkpoint, config)
    elif config.pooling or config.is_encoder:
        # Sentence-transformers takes the mean for a bare encoder.
        pooling = config.pooling or Pooling(mode="mean")
    else:
        return config
    options = convert_settings(checkpoint.settings(_MODEL_FILE), _ModelOptions, checkpoint.path / _MODEL_FILE)
    pooling = _with_model_options(pooling, options, config.hidden_size)
    inputs = checkpoint.settings(*_INPUT_FILES)
    loader = {name: value for options in _LOADER_OPTIONS for name, value in (inputs.get(options) or {}).items()}
    _check_inputs(inputs, loader, pooling)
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


def _with_model_options(pooling: Pooling, options: _ModelOptions, hidden_size: int) -> Pooling:
    if options.model_type not in (None, "CrossEncoder" if pooling.reranks else "SentenceTransformer"):
        raise unsupported(f"the sentence-transformers model_type {options.model_type} with these modules")
    prompts = {name: text or "" for name, text in (options.prompts or {}).items() if isinstance(text, str | None)}
    if (default := options.default_prompt_name or "") and default not in prompts:
        logger.warning("%s has no prompt %r, its default_prompt_name. Texts get no prompt.", _MODEL_FILE, default)
    size = pooling.dense[-1].outputs if pooling.dense else hidden_size
    dimensions = options.truncate_dim or size
    return replace(
        pooling,
        prompts=prompts,
        default_prompt=prompts.get(default, ""),
        dimensions=dimensions if dimensions < size else None,
    )


def _check_inputs(inputs: Fields, loader: Fields, pooling: Pooling) -> None:
    """`loader` has the options that sentence-transformers would pass on to `transformers`."""
    task, output, feature = "feature-extraction", "last_hidden_state", "token_embeddings"
    if pooling.answer_tokens:
        task, output, feature = "text-generation", "logits", "causal_logits"
    elif pooling.reranks:
        task, output, feature = "sequence-classification", "logits", "scores"
    usual = {"model_type": "SentenceTransformer", "transformer_task": task, "module_output_name": feature}
    unusual = [name for name, value in inputs.items() if value and name not in _TAKEN and value != usual.get(name)]
    # Here false is no default: it may turn off what the config or the tokenizer has turned on.
    unusual += [name for name in loader if name not in _TAKEN or name == "do_lower_case"]
    method = {"method": "forward", "method_output_name": output}
    modalities = inputs.get("modality_config") or {"text": method}
    # With the modality "message", every text is put into the chat template.
    if ("message" in modalities and not pooling.has_pair_template) or modalities.get("text") != method:
        unusual.append("modality_config")
    if unusual:
        raise unsupported(f"the sentence-transformers option {unusual[0]}")
