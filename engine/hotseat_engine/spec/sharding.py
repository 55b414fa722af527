"""Which part of a model a rank has. This is arithmetic only."""

import functools
from dataclasses import dataclass

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.attention import AttentionSpec
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.weights import FINAL_NORM, Segment, WeightSpec


@dataclass(frozen=True)
class Shard:
    """Pipeline stages divide the layers. Within a stage, ranks divide the segments that each weight declares."""

    config: ModelConfig
    tensor_size: int = 1
    stages: int = 1
    rank: int = 0

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def stage(self) -> int:
        return self.rank // self.tensor_size

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.stages - 1

    @functools.cached_property
    def layers(self) -> range:
        """Stages are as even as the model allows. Later ones get the odd layers, since the first has the embedding."""
        count, starts, cuts = len(self.config.layers), [0], self._possible_cuts()
        for stage in range(1, self.stages):
            # Each of the stages after this one needs a place to start at too.
            choices = [cut for cut in cuts[: len(cuts) - (self.stages - 1 - stage)] if cut > starts[-1]]
            even = count * stage // self.stages
            starts.append(min((abs(cut - even), cut) for cut in choices)[1])
        return range(*[*starts, count][self.stage : self.stage + 2])

    def units(self, segment: Segment) -> range:
        """This rank's units of a segment, such as its heads."""
        return segment.units_of(self.tensor_rank, self.tensor_size)

    def rows(self, weight: WeightSpec) -> list[range] | None:
        """This rank's runs of a weight's rows, or None for all."""
        if self.tensor_size == 1 or not weight.row_segments:
            return None
        runs, start = [], 0
        for segment in weight.row_segments:
            runs.append(self._run(segment, start))
            start += segment.size
        return runs

    def columns(self, weight: WeightSpec) -> range | None:
        """This rank's columns of a weight, or None for all."""
        if self.tensor_size == 1 or weight.column_segment is None:
            return None
        return self._run(weight.column_segment, 0)

    def weight_share(self) -> float:
        """About what fraction of the weights this rank holds."""
        if self.tensor_size == self.stages == 1:
            return 1
        config, own, total = self.config, 0.0, 0
        for weight in config.weights().values():
            size = 2 * weight.num_parameters
            if config.quantization and config.is_quantized(weight):
                size = weight.copies * config.quantization.weight_bytes(weight)
            own += size * self._share_of(weight)
            total += size
        return own / total

    def check(self) -> None:
        """Raises ModelError unless the model can be sharded like this."""
        config = self.config
        if self.tensor_size * self.stages > 1 and config.pooling is not None:
            problem = "An embedding model or a reranker runs on one device. Give it more replicas instead."
            raise ModelError("UnsupportedModel", problem)
        if self.stages > len(config.layers):
            problem = f"pipelineParallelSize is {self.stages}, but the model has only {len(config.layers)} layers."
            raise ModelError("BadConfig", problem)
        if self.stages > (most := len(self._possible_cuts()) + 1):
            problem = f"pipelineParallelSize is {self.stages}, but may be {most} at most for this model"
            raise ModelError("BadConfig", f"{problem}: layers that share keys and values must be in one stage.")
        for mixer in config.mixers:
            mixer.check_tensor_size(self.tensor_size)
        for weight in config.weights().values() if self.tensor_size > 1 else ():
            if weight.column_segment and not weight.column_segment.units_of(self.tensor_size - 1, self.tensor_size):
                problem = f"tensorParallelSize is {self.tensor_size}, which leaves a rank no part of"
                raise ModelError("BadConfig", f"{problem} {weight.stacked_name or weight.names[0]}.")

    def _possible_cuts(self) -> list[int]:
        """The layers that a later stage may start with. A layer that reads another's cache must be in its stage."""
        cuts = set(range(1, len(self.config.layers)))
        for index, layer in enumerate(self.config.layers):
            if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_layer is not None:
                cuts -= set(range(layer.mixer.kv_layer + 1, index + 1))
        return sorted(cuts)

    def _holds(self, weight: WeightSpec) -> bool:
        """Whether this rank's stage has the weight."""
        if weight.layer is not None:
            return weight.layer in self.layers
        return self.is_last_stage if weight.key == FINAL_NORM else self.is_first_stage

    def _share_of(self, weight: WeightSpec) -> float:
        if not self._holds(weight):
            return 0
        rows, columns = self.rows(weight), self.columns(weight)
        share = 1 if rows is None else sum(map(len, rows)) / weight.shape[0]
        return share if columns is None else share * len(columns) / weight.shape[1]

    def _run(self, segment: Segment, start: int) -> range:
        units = self.units(segment)
        return range(start + units.start * segment.unit, start + units.stop * segment.unit)
