"""The native families. Each is a function that turns a `transformers` configuration into layer specs.

An option that changes the maths and that no layer has is an error, never ignored.
"""

from collections.abc import Callable, Mapping
from typing import Any

from hotseat_engine.models.families import (
    bert,
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    llama4,
    minimax,
    modernbert,
    nemotron,
    nomic,
    qwen,
    qwen_hybrid,
)
from hotseat_engine.spec.config import ModelConfig

FAMILIES: Mapping[str, Callable[[Any], ModelConfig]] = {
    **bert.FAMILIES,
    **deepseek.FAMILIES,
    **gemma.FAMILIES,
    **gemma4.FAMILIES,
    **glm.FAMILIES,
    **gpt2.FAMILIES,
    **gpt_oss.FAMILIES,
    **granite.FAMILIES,
    **llama.FAMILIES,
    **llama4.FAMILIES,
    **minimax.FAMILIES,
    **modernbert.FAMILIES,
    **nemotron.FAMILIES,
    **nomic.FAMILIES,
    **qwen.FAMILIES,
    **qwen_hybrid.FAMILIES,
}
"""By model_type. A configuration comes as `transformers` loads it, with defaults filled in and old fields renamed."""
