"""Reads the modules that sentence-transformers lists in modules.json."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from hotseat_engine.api.errors import ModelError, one_line
from hotseat_engine.loading.formats.checkpoint import Checkpoint, read_json
from hotseat_engine.spec.config import ModelConfig, unsupported
from hotseat_engine.spec.pooling import DenseActivation, DenseSpec, Pooling, PoolingMode

T = TypeVar("T")

MODULES_FILE = "modules.json"
MODULE_KINDS = ("Pooling", "Normalize", "Dense", "LogitScore")
"""The modules that have a folder, whose name is a number, an underscore and the kind."""
# Each mode is here by its present name, and by that of the pooling_mode_* switch that older releases wrote.
_MODES: Mapping[str, PoolingMode] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "first",
    "cls_token": "first",
    "max": "max",
    "max_tokens": "max",
    "lasttoken": "last",
}
_POOLING_OPTIONS = ("pooling_mode", "embedding_dimension", "word_embedding_dimension", "include_prompt")
_ACTIVATIONS: Mapping[str, DenseActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
_DENSE_FOLDER = re.compile(r"\d+_Dense")


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _Dense(msgspec.Struct):
    in_features: int
    out_features: Annotated[int, msgspec.Meta(gt=0)]
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"


class _LogitScore(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


def module_files(folder: Path) -> list[Path]:
    """The settings of the modules that modules.json lists, if it can be read."""
    return [folder / module.path / "config.json" for module in _modules_if_any(folder) if "\0" not in module.path]


def weight_folders(folder: Path) -> list[str]:
    """The inner folders that have weights of their own."""
    return [module.path for module in _modules_if_any(folder) if _DENSE_FOLDER.fullmatch(module.path)]


def read_modules(checkpoint: Checkpoint, config: ModelConfig) -> Pooling:
    """A config that already has its pooling has a classifier, which no module may follow."""
    modules, classifier = _modules(checkpoint.path), config.pooling
    kinds = " + ".join(module.kind for module in modules)
    usable = "Transformer" if classifier else r"Transformer \+ (LogitScore|Pooling( \+ Dense)*( \+ Normalize)?)"
    if not re.fullmatch(usable, kinds):
        raise unsupported(f"the sentence-transformers modules {kinds}{' after a classifier' if classifier else ''}")
    if Path(modules[0].path) != Path():
        raise unsupported(f"a Transformer module in the inner folder {modules[0].path}")
    if classifier:
        return classifier
    if modules[1].kind == "LogitScore":
        return _read_logit_score(checkpoint, modules[1], config)
    fields, size, layers = _fields(checkpoint, modules[1]), config.hidden_size, []
    for module in modules[2:]:
        if module.kind == "Dense":
            layers.append(_read_dense(checkpoint, module, size))
            size = layers[-1].outputs
        elif module.path:
            _refuse_options(checkpoint.settings(f"{module.path}/config.json"), module, ())
    if names := [name for name, value in fields.items() if value and not name.startswith(_POOLING_OPTIONS)]:
        raise unsupported(f"the pooling option {names[0]}")
    switched = [name.removeprefix("pooling_mode_") for name, on in fields.items() if on and "pooling_mode_" in name]
    modes = fields.get("pooling_mode") or switched or "mean"
    name = modes if isinstance(modes, str) else " + ".join(modes)
    if name not in _MODES:
        raise unsupported(f"{name} pooling")
    return Pooling(
        mode=_MODES[name],
        normalize=modules[-1].kind == "Normalize",
        dense=tuple(layers),
        pools_prompt=bool(fields.get("include_prompt", True)),
    )


def convert_settings(fields: Mapping[str, Any], kind: type[T], file: Path) -> T:
    """A count may be written as 8.0 or "8", as an editor or a converter may leave it."""
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ModelError("BadConfig", f"{file} is not valid: {one_line(error)}.") from None


def _read_dense(checkpoint: Checkpoint, module: _Module, size: int) -> DenseSpec:
    if not _DENSE_FOLDER.fullmatch(module.path):
        raise unsupported(f"a Dense module in the folder {module.path!r} (and not in one such as 2_Dense)")
    fields = _fields(checkpoint, module)
    _refuse_options(fields, module, _Dense.__struct_fields__)
    dense = convert_settings(fields, _Dense, checkpoint.path / module.path / "config.json")
    if dense.in_features != size:
        problem = f"{module.path} takes {dense.in_features} numbers, but the module before it gives {size}."
        raise ModelError("BadConfig", problem)
    name = dense.activation_function
    if not name.startswith("torch.") or (activation := _ACTIVATIONS.get(name.rpartition(".")[2])) is None:
        raise unsupported(f"the activation {name} in {module.path}")
    return DenseSpec(
        module=f"{module.path}.linear",
        inputs=size,
        outputs=dense.out_features,
        has_bias=dense.bias,
        activation=activation,
        folder=module.path,
    )


def _read_logit_score(checkpoint: Checkpoint, module: _Module, config: ModelConfig) -> Pooling:
    fields = _fields(checkpoint, module)
    _refuse_options(fields, module, _LogitScore.__struct_fields__, "causal_logits")
    score = convert_settings(fields, _LogitScore, checkpoint.path / module.path / "config.json")
    tokens = tuple(token for token in (score.true_token_id, score.false_token_id) if token is not None)
    if not all(0 <= token < config.vocab_size for token in tokens):
        raise ModelError("BadConfig", f"{module.path} names a token that is not among the model's {config.vocab_size}.")
    if config.is_encoder or config.logit_soft_cap or config.logit_divisor != 1:
        raise unsupported(f"LogitScore on a {config.family} model")
    return Pooling(mode="last", reranks=True, answer_tokens=tokens)


def _refuse_options(
    fields: Mapping[str, Any], module: _Module, known: Sequence[str], feature: str = "sentence_embedding"
) -> None:
    """An option that is not known may only be off, or name the feature that the module usually reads."""
    if names := [name for name, value in fields.items() if name not in known and value not in (None, False, feature)]:
        raise unsupported(f"the option {names[0]} of {module.kind}")


def _fields(checkpoint: Checkpoint, module: _Module) -> dict[str, Any]:
    file = f"{module.path or '.'}/config.json"
    return checkpoint.settings(file) or read_json(checkpoint.path / file)


def _modules(folder: Path) -> list[_Module]:
    try:
        return msgspec.json.decode((folder / MODULES_FILE).read_bytes(), type=list[_Module])
    except (OSError, msgspec.DecodeError) as error:
        raise ModelError("BadConfig", f"{folder / MODULES_FILE} cannot be read: {one_line(error)}.") from None


def _modules_if_any(folder: Path) -> list[_Module]:
    try:
        return _modules(folder)
    except ModelError:
        return []
