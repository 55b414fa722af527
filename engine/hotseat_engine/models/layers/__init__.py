"""The code of each kind of mixer and MLP. It is written in kernels, and so runs on any back end."""

from collections.abc import Callable, Mapping
from typing import Any

from hotseat_engine.models.layers.attention import PagedAttention
from hotseat_engine.models.layers.base import LayerContext, Mixer, Mlp
from hotseat_engine.models.layers.mlp import DenseMlp, MixtureOfExperts
from hotseat_engine.spec.layers import AttentionSpec, DenseMlpSpec, ExpertsSpec

MIXERS: Mapping[type, Callable[[Any, LayerContext], Mixer]] = {AttentionSpec: PagedAttention}
MLPS: Mapping[type, Callable[[Any, LayerContext], Mlp]] = {DenseMlpSpec: DenseMlp, ExpertsSpec: MixtureOfExperts}
