"""The mixers that keep a state of fixed size: the gated delta rule and Mamba-2."""

import math

from msgspec import Struct
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.state import RecurrentState
from hotseat_engine.spec.weights import Segment, WeightSpec, linear


class RecurrentSpec(Struct, frozen=True, kw_only=True, tag=True):
    """A short convolution over queries, keys and values, then a decaying matrix for each head, then a gated norm.

    Ranks divide the heads. Mamba-2 calls the queries C, the keys B and the key heads groups.
    """

    module: str
    """The checkpoint has all the mixer's weights below this."""
    heads: int
    key_heads: int
    """Neighbouring heads share a query and a key."""
    key_size: int
    value_size: int
    conv_width: int
    norm_eps: float

    @property
    def key_segment(self) -> Segment:
        return Segment(self.key_heads, self.key_size, replicated=True)

    @property
    def value_segment(self) -> Segment:
        return Segment(self.heads, self.value_size)

    def state(self, tensor_size: int) -> RecurrentState:
        """What each of so many ranks keeps of a sequence."""
        heads, key_heads = (len(each.units_of(0, tensor_size)) for each in (self.value_segment, self.key_segment))
        return RecurrentState(
            channels=2 * key_heads * self.key_size + heads * self.value_size,
            width=self.conv_width,
            heads=heads,
            key_size=self.key_size,
            value_size=self.value_size,
        )

    def activation_size(self, hidden_size: int) -> int:
        """About how many numbers each token of a step takes here, with the residual stream."""
        return 3 * hidden_size + 4 * self.key_segment.size + 6 * self.value_segment.size

    def is_valid(self) -> bool:
        has_sizes = min(self.heads, self.key_heads, self.key_size, self.value_size) > 0
        return has_sizes and self.conv_width > 1 and self.heads % self.key_heads == 0

    def check_tensor_size(self, size: int) -> None:
        """Raises ModelError unless so many ranks can divide the heads."""
        if self.heads % size or (self.key_heads % size and not self._can_share_key_heads(size)):
            heads = f"{self.heads} recurrent heads in {self.key_heads} groups"
            raise ModelError("BadConfig", f"tensorParallelSize is {size}, which does not divide the model's {heads}.")

    def _can_share_key_heads(self, ranks: int) -> bool:
        return ranks % self.key_heads == 0

    def _shared_weights(self, hidden_size: int, channels: list[Segment]) -> list[WeightSpec]:
        """The convolution over these channels, what sets each head's decay, and the output projection."""
        convolution = self._divided("convolution", "conv1d.weight", *channels)
        return [
            replace(convolution, shape=(*convolution.shape, self.conv_width)),
            self._divided("log_rates", "A_log", Segment(self.heads)),
            self._divided("step_bias", "dt_bias", Segment(self.heads)),
            linear("out", [f"{self.module}.out_proj"], outputs=hidden_size, inputs=self.value_segment),
        ]

    def _divided(self, key: str, name: str, *segments: Segment) -> WeightSpec:
        size = sum(segment.size for segment in segments)
        return WeightSpec(key=key, shape=(size,), names=(f"{self.module}.{name}",), row_segments=segments)


class DeltaRuleSpec(RecurrentSpec, frozen=True, kw_only=True):
    """The gated delta rule. Each head's output is normalised, and then gated."""

    interleaved: bool = False
    """As in Qwen3-Next, the checkpoint fuses each input projection, and orders its rows by key head."""

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        channels = [self.key_segment, self.key_segment, self.value_segment]
        inputs = self._projection("inputs", ("qkv", "z"), [*channels, self.value_segment], hidden_size)
        controls = self._projection("controls", ("b", "a"), [Segment(self.heads)] * 2, hidden_size)
        return [
            inputs,
            # The betas and the steps are few and sensitive. Quantized checkpoints leave them as floats too.
            replace(controls, quantizable=False, takes_int8=False),
            WeightSpec(key="output_norm", shape=(self.value_size,), names=(f"{self.module}.norm.weight",)),
            *self._shared_weights(hidden_size, channels),
        ]

    def _projection(self, key: str, parts: tuple[str, str], outputs: list[Segment], hidden_size: int) -> WeightSpec:
        """The second of the two parts is the last segment."""
        prefix = f"{self.module}.in_proj_"
        if self.interleaved:
            fused = linear(key, [prefix + "".join(parts)], outputs=outputs, inputs=hidden_size)
            return replace(fused, interleave=self.key_heads)
        weight = linear(key, [prefix + part for part in parts], outputs=outputs, inputs=hidden_size)
        return replace(weight, segments_per_name=(len(outputs) - 1, 1))


class Mamba2Spec(RecurrentSpec, frozen=True, kw_only=True):
    """The output is gated, and then normalised over the heads of each group."""

    has_bias: bool = False
    conv_bias: bool = True
    step_range: tuple[float, float] = (0.0, math.inf)

    def weights(self, hidden_size: int) -> list[WeightSpec]:
        channels = [self.value_segment, self.key_segment, self.key_segment]
        outputs = [self.value_segment, *channels, Segment(self.heads)]
        weights = [
            linear("inputs", [f"{self.module}.in_proj"], outputs=outputs, inputs=hidden_size),
            self._divided("skip", "D", Segment(self.heads)),
            self._divided("output_norm", "norm.weight", self.value_segment),
            *self._shared_weights(hidden_size, channels),
        ]
        biases = {"inputs": self.has_bias, "out": self.has_bias, "convolution": self.conv_bias}
        return [replace(weight, has_bias=biases.get(weight.key, False)) for weight in weights]

    def _can_share_key_heads(self, ranks: int) -> bool:
        """A norm is either within a rank, or over all of them."""
        return self.key_heads == 1
