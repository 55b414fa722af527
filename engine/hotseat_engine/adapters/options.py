"""Reads adapter_config.json. PEFT keeps gaining options, so one that is set and is not known here is refused."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from hotseat_engine.api.errors import ModelError
from hotseat_engine.loading.formats.checkpoint import read_json

CONFIG_FILE = "adapter_config.json"

# These options are about training, or say only what the tensors' names and shapes say too.
_IGNORED = frozenset(
    (
        *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
        *("inference_mode", "runtime_config", "target_modules", "exclude_modules", "layers_to_transform"),
        *("layers_pattern", "lora_dropout", "fan_in_fan_out", "merge_weights", "ensure_weight_tying"),
        *("megatron_config", "megatron_core", "qalora_group_size", "init_lora_weights", "loftq_config"),
        *("eva_config", "corda_config", "astra_config", "lora_ga_config", "velora_config"),
        *("token_dim", "num_transformer_submodules", "num_attention_heads", "num_layers", "prompt_tuning_init"),
        *("prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs", "encoder_hidden_size"),
        *("encoder_reparameterization_type", "encoder_num_layers", "encoder_dropout"),
    )
)
# PEFT treats a mixture's router as a bare parameter, so a LoRA on the router sets target_parameters.
_IGNORED_VALUES = (("bias", "none"), ("target_parameters", ["gate.weight"]))
_MEANINGS: Mapping[str, str] = {
    "use_dora": "it is DoRA",
    "modules_to_save": "it replaces whole modules",
    "bias": "it changes the model's biases",
    "lora_bias": "it adds biases",
    "trainable_token_indices": "it changes token embeddings",
    "target_parameters": "it changes experts or other bare parameters",
    "layer_replication": "it adds layers",
    "alora_invocation_tokens": "it applies only after certain tokens",
}
# Other initializations, such as PiSSA, also subtract something from the model's own weights.
_PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")

_Rank = Annotated[int, Meta(ge=1)]


class LoraOptions(Struct, frozen=True):
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = next((rank for key, rank in self.rank_pattern.items() if _matches(key, module)), self.r)
        alpha = next((alpha for key, alpha in self.alpha_pattern.items() if _matches(key, module)), self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


class SoftPromptOptions(Struct, frozen=True):
    num_virtual_tokens: _Rank


# P-tuning saves its encoder's output, which is a soft prompt like any other.
_KINDS: Mapping[str, type[LoraOptions | SoftPromptOptions]] = {
    "LORA": LoraOptions,
    "PROMPT_TUNING": SoftPromptOptions,
    "P_TUNING": SoftPromptOptions,
}


def read_options(folder: Path) -> LoraOptions | SoftPromptOptions:
    fields = {name: value for name, value in read_json(folder / CONFIG_FILE).items() if value is not None}
    if (kind := _KINDS.get(str(fields.get("peft_type")))) is None:
        raise bad_adapter(f"Its peft_type is {fields.get('peft_type')}, and Hotseat runs only {', '.join(_KINDS)}.")
    if (task := fields.get("task_type", "CAUSAL_LM")) != "CAUSAL_LM":
        raise bad_adapter(f"Its task_type is {task}, not CAUSAL_LM.")
    _refuse_other_maths(fields, kind.__struct_fields__)
    try:
        options = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise bad_adapter(f"Its {CONFIG_FILE} is not valid: {error}.") from None
    assert isinstance(options, LoraOptions | SoftPromptOptions)
    return options


def bad_adapter(why: str) -> ModelError:
    return ModelError("BadAdapter", why)


def _refuse_other_maths(fields: Mapping[str, Any], understood: tuple[str, ...]) -> None:
    for name, value in fields.items():
        if value and name not in _IGNORED and name not in understood and (name, value) not in _IGNORED_VALUES:
            meaning = f" ({_MEANINGS[name]})" if name in _MEANINGS else ""
            raise bad_adapter(f"It sets {name}{meaning}, which Hotseat does not have. Merge it into the model.")
    if (method := str(fields.get("init_lora_weights")).lower()) not in _PLAIN_INITIALIZATIONS:
        advice = "Have PEFT save it with path_initial_model_for_weight_conversion, or merge it into the model."
        problem = f"Its init_lora_weights is {method}, so it is for a model whose weights were changed."
        raise bad_adapter(f"{problem} {advice}")


def _matches(pattern: str, module: str) -> bool:
    """A pattern is a regular expression for the last parts of a module's name."""
    try:
        return re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module) is not None
    except re.error as error:
        raise bad_adapter(f"Its pattern {pattern!r} is not a regular expression: {error}.") from None
