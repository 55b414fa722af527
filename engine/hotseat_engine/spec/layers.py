"""A layer and its parts: a mixer, which exchanges information between tokens, an MLP, and norms.

Each part declares its weights. Its `*_module` fields are what a checkpoint calls them, by default as Llama's does.
A new kind of part is a class that `MixerSpec` or `MlpSpec` names, and a file in `models/layers` that runs it.
"""

from typing import TypeAlias

from msgspec import Struct

from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.latent import LatentAttentionSpec
from hotseat_engine.spec.mlp import DenseMlpSpec, ExpertsSpec
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.recurrent import DeltaRuleSpec, Mamba2Spec
from hotseat_engine.spec.weights import WeightSpec

# These are unions of tagged classes, since a config travels between processes as msgpack. Every mixer has the
# public methods of AttentionSpec.
MixerSpec: TypeAlias = AttentionSpec | LatentAttentionSpec | DeltaRuleSpec | Mamba2Spec
MlpSpec: TypeAlias = DenseMlpSpec | ExpertsSpec


class LayerSpec(Struct, frozen=True, kw_only=True, tag=True):
    """Each of the two blocks normalises its input, and may normalise its output before the residual stream gets it.

    A layer may lack either block, and then has none of its norms.
    """

    mixer_norm: NormSpec | None = None
    mixer: MixerSpec | None = None
    mlp_norm: NormSpec | None = None
    mlp: MlpSpec | None = None
    mixer_output_norm: NormSpec | None = None
    mlp_output_norm: NormSpec | None = None
    output_scale: float = 1.0
    """Multiplies each block's output."""

    def parts(self) -> list[MixerSpec | MlpSpec]:
        return [part for part in (self.mixer, self.mlp) if part is not None]

    def norms(self) -> dict[str, NormSpec]:
        """By the keys of their weights."""
        norms = {
            "mixer_norm": self.mixer_norm,
            "mixer_output_norm": self.mixer_output_norm,
            "mlp_norm": self.mlp_norm,
            "mlp_output_norm": self.mlp_output_norm,
        }
        return {key: norm for key, norm in norms.items() if norm is not None}

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        norms = [norm.weight(key, hidden_size) for key, norm in self.norms().items()]
        return norms + [weight for part in self.parts() for weight in part.weights(hidden_size)]
