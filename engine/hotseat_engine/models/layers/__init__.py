"""The code of each kind of mixer and MLP. It is written in kernels, and so runs on any back end."""

from collections.abc import Callable, Mapping
from typing import Any

from hotseat_engine.models.layers.attention import PagedAttention
from hotseat_engine.models.layers.base import LayerContext, Mixer, Mlp
from hotseat_engine.models.layers.latent import LatentAttention
from hotseat_engine.models.layers.mlp import DenseMlp, MixtureOfExperts
from hotseat_engine.models.layers.recurrent import DeltaRule, Mamba2
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.latent import LatentAttentionSpec
from hotseat_engine.spec.mlp import DenseMlpSpec, ExpertsSpec
from hotseat_engine.spec.recurrent import DeltaRuleSpec, Mamba2Spec

MIXERS: Mapping[type, Callable[[Any, LayerContext], Mixer]] = {
    AttentionSpec: PagedAttention,
    LatentAttentionSpec: LatentAttention,
    DeltaRuleSpec: DeltaRule,
    Mamba2Spec: Mamba2,
}
MLPS: Mapping[type, Callable[[Any, LayerContext], Mlp]] = {DenseMlpSpec: DenseMlp, ExpertsSpec: MixtureOfExperts}
