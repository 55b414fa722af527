"""The native families. Each is a function that turns a `transformers` configuration into layer specs.

An option that changes the maths and that no layer has is an error, never ignored.
"""

from collections.abc import Callable, Mapping
from typing import Any

from hotseat_engine.models.families import bert, gemma, gpt2, llama, qwen
from hotseat_engine.spec.config import ModelConfig

FAMILIES: Mapping[str, Callable[[Any], ModelConfig]] = {
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "mixtral": llama.read_mixtral,
    "phi3": llama.read_phi3,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "qwen3_moe": qwen.read_qwen3_moe,
    "gemma2": gemma.read_gemma2,
    "gemma3_text": gemma.read_gemma3_text,
    "gemma3": gemma.read_gemma3,
    "gpt2": gpt2.read_gpt2,
    "bert": bert.read_bert,
    "roberta": bert.read_roberta,
    "xlm-roberta": bert.read_roberta,
}
"""By model_type. A configuration comes as `transformers` loads it, with defaults filled in and old fields renamed."""
