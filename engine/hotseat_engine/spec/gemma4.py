"""What only Gemma 4 has: an input of each layer's own, experts beside the dense MLP, and a scalar for each layer."""

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.spec.layers import LayerSpec, MixerSpec, MlpSpec
from hotseat_engine.spec.mlp import Activation, ExpertsSpec
from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.weights import Segment, WeightSpec, linear

_LAYER = "layers.{layer}"
_EXPERT_NORMS = {
    "dense_output_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_output_norm": "post_feedforward_layernorm_2",
}


class LayerInputsSpec(Struct, frozen=True, kw_only=True):
    """For each token and layer, a vector that is part of a table's row plus a projection of the token's embedding."""

    size: int
    vocab_size: int
    eps: float
    activation: Activation
    """Of the gate through which a layer takes its input."""

    def weights(self, hidden_size: int, layers: int) -> list[WeightSpec]:
        """Those that make the inputs of all layers."""
        width, tokens = layers * self.size, Segment(self.vocab_size)
        table = linear("inputs_table", ["embed_tokens_per_layer"], outputs=[tokens], inputs=width)
        return [
            replace(table, quantizable=False, takes_lora=False),
            linear("inputs_projection", ["per_layer_model_projection"], outputs=width, inputs=hidden_size),
            NormSpec(module="per_layer_projection_norm", eps=self.eps).weight("inputs_norm", self.size),
        ]

    def activation_size(self, layers: int) -> int:
        return 4 * layers * self.size


class Gemma4LayerSpec(LayerSpec, frozen=True, kw_only=True):
    """After its two blocks the layer may take its own input, and then a scalar multiplies the residual stream."""

    experts: ExpertsSpec | None = None
    """Their output is added to the MLP's. Each of the two has its own norms, and so has the router's input."""
    inputs: LayerInputsSpec | None = None

    def parts(self) -> list[MixerSpec | MlpSpec]:
        return [*super().parts(), *([self.experts] if self.experts else [])]

    def norms(self) -> dict[str, NormSpec]:
        assert self.mlp_norm is not None
        modules = dict(_EXPERT_NORMS if self.experts else {})
        if self.inputs:
            modules["input_output_norm"] = "post_per_layer_input_norm"
        own = {key: replace(self.mlp_norm, module=f"{_LAYER}.{module}") for key, module in modules.items()}
        return super().norms() | own

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        weights = [WeightSpec(key="scalar", shape=(1,), names=(f"{_LAYER}.layer_scalar",))]
        if self.experts:
            weights.append(WeightSpec(key="router_norm", shape=(hidden_size,), names=(f"{_LAYER}.router.scale",)))
        if self.inputs:
            # These are so small that dividing them among the ranks would not pay for the exchange.
            size = self.inputs.size
            weights.append(linear("input_gate", [f"{_LAYER}.per_layer_input_gate"], outputs=size, inputs=hidden_size))
            weights.append(linear("input_out", [f"{_LAYER}.per_layer_projection"], outputs=hidden_size, inputs=size))
        return super().weights(hidden_size) + weights
