"""A continuous-batching inference engine.

from hotseat_engine import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
print(llm.generate(["The capital of France is"], SamplingParams(temperature=0, max_tokens=8))[0].text)
"""

from typing import TYPE_CHECKING

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.api.request import Delta

if TYPE_CHECKING:
    from hotseat_engine.llm import LLM, Completion

__all__ = ["LLM", "Completion", "Delta", "ModelError", "RequestError", "SamplingParams"]


def __getattr__(name: str) -> object:
    # These two bring in torch, which the HTTP process must do without.
    if name in ("LLM", "Completion"):
        from hotseat_engine import llm

        return getattr(llm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
