"""The feed-forward blocks: a dense MLP, and a mixture of experts."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.spec.weights import Segment, WeightSpec, linear

Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "clamped_swiglu"]


class DenseMlpSpec(Struct, frozen=True, kw_only=True, tag=True):
    """Ranks divide the intermediate size."""

    intermediate_size: int
    activation: Activation
    gated: bool = True
    has_bias: bool = False
    up_modules: tuple[str, ...] = ("layers.{layer}.mlp.gate_proj", "layers.{layer}.mlp.up_proj")
    down_module: str = "layers.{layer}.mlp.down_proj"
    transposed: bool = False

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        inner = Segment(self.intermediate_size)
        up = linear("up", self.up_modules, outputs=[inner] * (2 if self.gated else 1), inputs=hidden_size)
        down = linear("down", [self.down_module], outputs=hidden_size, inputs=inner)
        return [replace(weight, has_bias=self.has_bias, transposed=self.transposed) for weight in (up, down)]

    def activation_size(self, hidden_size: int) -> int:
        return 3 * self.intermediate_size

    def is_valid(self) -> bool:
        return True


class ExpertsSpec(Struct, frozen=True, kw_only=True, tag=True):
    """A mixture of gated MLPs, of which a router picks `top_k` for each token. Ranks divide every expert."""

    num_experts: int
    top_k: int
    intermediate_size: int
    activation: Activation
    renormalize: bool
    """The routing weights of a token's experts are scaled to add up to 1."""
    router_module: str = "layers.{layer}.mlp.gate"
    experts_module: str = "layers.{layer}.mlp.experts"

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        inner, prefix = Segment(self.intermediate_size), self.experts_module
        gate_name, up_name, down_name = (f"{prefix}.{{expert}}.{part}_proj" for part in ("gate", "up", "down"))
        router = linear("router", [self.router_module], outputs=self.num_experts, inputs=hidden_size)
        up = linear("up", [gate_name, up_name], outputs=[inner, inner], inputs=hidden_size)
        down = linear("down", [down_name], outputs=hidden_size, inputs=inner)
        return [
            # Rounding the router would save little, and its choices are close.
            replace(router, quantizable=False, takes_int8=False),
            replace(up, experts=self.num_experts, stacked_name=f"{prefix}.gate_up_proj", takes_lora=False),
            replace(down, experts=self.num_experts, stacked_name=f"{prefix}.down_proj", takes_lora=False),
        ]

    def activation_size(self, hidden_size: int) -> int:
        return 3 * self.top_k * (self.intermediate_size + hidden_size)

    def is_valid(self) -> bool:
        return 0 < self.top_k <= self.num_experts
