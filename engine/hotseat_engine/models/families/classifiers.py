"""The heads for sequence classification that make a reranker of a model."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.models.families import common, modernbert
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.pooling import DenseActivation, DenseSpec, Pooling


def _with_tanh(dense: str, out: str) -> Callable[[Any], Pooling]:
    def read(config: Any) -> Pooling:
        size = config.hidden_size
        hidden = DenseSpec(module=dense, inputs=size, outputs=size, activation="tanh")
        return Pooling(mode="first", reranks=True, dense=(hidden, DenseSpec(module=out, inputs=size, outputs=1)))

    return read


def _read_modernbert(config: Any) -> Pooling:
    size = config.hidden_size
    if (activation := common.read_activation(config.classifier_activation)) not in ("gelu", "gelu_tanh", "silu"):
        raise unsupported(f"the classifier_activation {config.classifier_activation}")
    hidden = DenseSpec(
        module="head.dense",
        inputs=size,
        outputs=size,
        has_bias=config.classifier_bias,
        activation=cast(DenseActivation, activation),
        norm=modernbert.read_norm(config, "head.norm"),
    )
    dense = (hidden, DenseSpec(module="classifier", inputs=size, outputs=1))
    return Pooling(mode="first" if config.classifier_pooling == "cls" else "mean", reranks=True, dense=dense)


def _read_qwen3(config: Any) -> Pooling:
    score = DenseSpec(module="score", inputs=config.hidden_size, outputs=1, has_bias=False)
    return Pooling(mode="last", reranks=True, dense=(score,))


_HEADS: Mapping[str, Callable[[Any], Pooling]] = {
    "bert": _with_tanh("pooler.dense", "classifier"),
    **dict.fromkeys(("roberta", "xlm-roberta", "mpnet"), _with_tanh("classifier.dense", "classifier.out_proj")),
    "modernbert": _read_modernbert,
    "qwen3": _read_qwen3,
}


def is_classifier(architecture: str, model_type: object) -> bool:
    """Whether this is a head that `with_classifier` knows."""
    return architecture.endswith("ForSequenceClassification") and model_type in list(_HEADS)


def with_classifier(model: ModelConfig, config: Any) -> ModelConfig:
    if config.num_labels != 1:
        problem = f"The model is a classifier with {config.num_labels} labels, and a reranker has one."
        raise ModelError("UnsupportedModel", problem)
    if model.positions and model.positions.added_row and config.type_vocab_size > 1:
        # The document's tokens are of the second type.
        model = replace(model, positions=replace(model.positions, token_types=2))
    return replace(model, pooling=_HEADS[config.model_type](config))
