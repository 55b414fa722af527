"""The feed-forward blocks: a dense MLP, and a mixture of experts."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.spec.weights import EXPERT, Segment, WeightSpec, linear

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
        return self.intermediate_size > 0


class RouterSpec(Struct, frozen=True, kw_only=True):
    """Scores the experts for each token. An expert's weight is the softmax of the scores, unless `sigmoid`."""

    module: str = "layers.{layer}.mlp.gate"
    has_bias: bool = False
    sigmoid: bool = False
    """The scores are then computed in float32, and take no bias and no LoRA."""
    choice_bias: str | None = None
    """The name of a tensor that is added to the sigmoids for choosing experts, but not for mixing them."""
    groups: int = 1
    top_groups: int = 1
    """Neighbouring experts form `groups`, and a token chooses within this many, by the best two sigmoids of each."""
    scale: float = 1.0
    """Multiplies the weights, after they are renormalised."""
    expert_scales: str | None = None
    """The name of a tensor with one more such factor for each expert."""
    weights_inputs: bool = False
    """As in Llama 4, a weight multiplies the expert's input, and not its output."""

    def weights(self, hidden_size: int, experts: int) -> list[WeightSpec]:
        scores = _exact(linear("router", [self.module], outputs=experts, inputs=hidden_size))
        vectors = {"choice_bias": self.choice_bias, "expert_scales": self.expert_scales}
        return [
            replace(scores, has_bias=self.has_bias, takes_lora=not self.sigmoid),
            *(WeightSpec(key=key, shape=(experts,), names=(name,)) for key, name in vectors.items() if name),
        ]

    def can_choose(self, top_k: int, experts: int) -> bool:
        if not 0 < self.top_groups <= self.groups or experts % self.groups:
            return False
        group_size = experts // self.groups
        return 0 < top_k <= self.top_groups * group_size and (self.groups == 1 or group_size > 1)


class StackedExperts(Struct, frozen=True, kw_only=True):
    """The two tensors that hold all of a layer's experts, in a checkpoint that has no module for each."""

    up: str
    down: str
    transposed: bool = False
    """Floats are stored as [experts, inputs, outputs]."""
    interleaved: bool = False
    """The outputs of the gate and of the up projection alternate."""


class LatentSpace(Struct, frozen=True, kw_only=True):
    """A narrower space that the experts work in, with the projections into it and out of it. No rank divides them."""

    size: int
    in_module: str
    out_module: str
    has_bias: bool = False

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        into = linear("latent_in", [self.in_module], outputs=self.size, inputs=hidden_size)
        out = linear("latent_out", [self.out_module], outputs=hidden_size, inputs=self.size)
        return [replace(weight, has_bias=self.has_bias) for weight in (into, out)]


class SharedExpert(Struct, frozen=True, kw_only=True):
    """An MLP that every token passes through. Its output is added to that of the token's experts."""

    mlp: DenseMlpSpec
    gate_module: str | None = None
    """A linear layer with one output, whose sigmoid multiplies the MLP's."""

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        weights = self.mlp.weights(hidden_size)
        if self.gate_module:
            weights.append(_exact(linear("shared_gate", [self.gate_module], outputs=1, inputs=hidden_size)))
        return weights


class ExpertsSpec(Struct, frozen=True, kw_only=True, tag=True):
    """A mixture of MLPs, of which a router picks `top_k` for each token. Ranks divide every expert."""

    num_experts: int
    top_k: int
    intermediate_size: int
    activation: Activation
    renormalize: bool
    """The routing weights of a token's experts are scaled to add up to 1."""
    gated: bool = True
    has_bias: bool = False
    limit: float = 0.0
    """Where clamped_swiglu clamps its inputs."""
    shard_unit: int = 1
    """Ranks divide the intermediate size in runs of this many, and the last may get fewer runs than the others."""
    router: RouterSpec = RouterSpec()
    shared: SharedExpert | None = None
    latent: LatentSpace | None = None
    experts_module: str = "layers.{layer}.mlp.experts"
    """Below it, each expert's number has gate_proj, up_proj and down_proj."""
    stacked: StackedExperts | None = None
    """By default gate_up_proj, or up_proj if there is no gate, and down_proj, right below `experts_module`."""

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        return [
            *self.router.weights(hidden_size, self.num_experts),
            *self._expert_weights(self.latent.size if self.latent else hidden_size),
            *(weight for part in (self.latent, self.shared) if part for weight in part.weights(hidden_size)),
        ]

    def activation_size(self, hidden_size: int) -> int:
        shared = self.shared.mlp.activation_size(hidden_size) + 2 * hidden_size if self.shared else 0
        return 3 * self.top_k * (self.intermediate_size + hidden_size) + shared

    def is_valid(self) -> bool:
        has_sizes = self.intermediate_size > 0 and (self.shared is None or self.shared.mlp.is_valid())
        return has_sizes and self.router.can_choose(self.top_k, self.num_experts)

    def _expert_weights(self, width: int) -> list[WeightSpec]:
        inner, prefix = Segment(self.intermediate_size // self.shard_unit, self.shard_unit), self.experts_module
        parts = ("gate", "up") if self.gated else ("up",)
        stacked = self.stacked or StackedExperts(up=f"{prefix}.{'_'.join(parts)}_proj", down=f"{prefix}.down_proj")
        up_modules = [f"{prefix}.{EXPERT}.{part}_proj" for part in parts]
        up = linear("experts_up", up_modules, outputs=[inner] * len(parts), inputs=width)
        up = replace(up, interleave=self.intermediate_size if stacked.interleaved else 1)
        down = linear("experts_down", [f"{prefix}.{EXPERT}.down_proj"], outputs=width, inputs=inner)
        return [
            replace(
                weight,
                experts=self.num_experts,
                has_bias=self.has_bias,
                stacked_name=name,
                stacked_transposed=stacked.transposed,
                takes_lora=False,
            )
            for weight, name in ((up, stacked.up), (down, stacked.down))
        ]


def gated_mlp(module: str, intermediate_size: int, activation: Activation) -> DenseMlpSpec:
    """An MLP whose gate_proj, up_proj and down_proj are below `module`."""
    return DenseMlpSpec(
        intermediate_size=intermediate_size,
        activation=activation,
        up_modules=(f"{module}.gate_proj", f"{module}.up_proj"),
        down_module=f"{module}.down_proj",
    )


def _exact(weight: WeightSpec) -> WeightSpec:
    """Rounding a router or a gate would save little, and its choices are close."""
    return replace(weight, quantizable=False, takes_int8=False)
