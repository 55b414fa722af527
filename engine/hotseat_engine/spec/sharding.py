"""Which part of a model a rank has. This is arithmetic only."""

from dataclasses import dataclass

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.weights import Segment, WeightSpec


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

    @property
    def layers(self) -> range:
        """Later stages get any layers that are left over, since the first has the embedding and the head."""
        count = len(self.config.layers)
        return range(count * self.stage // self.stages, count * (self.stage + 1) // self.stages)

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
        config = self.config
        if self.tensor_size == self.stages == 1:
            return 1
        tables = config.embedding().num_parameters * (1 if config.tied_head else 2) / config.num_parameters()
        layers = (1 - tables) * len(self.layers) / len(config.layers)
        return (tables * self.is_first_stage + layers) / self.tensor_size

    def check(self) -> None:
        """Raises ModelError unless the model can be sharded like this."""
        config = self.config
        if self.tensor_size * self.stages > 1 and config.pooling is not None:
            problem = "An embedding model runs on one device. Give it more replicas instead."
            raise ModelError("UnsupportedModel", problem)
        if self.stages > len(config.layers):
            problem = f"pipelineParallelSize is {self.stages}, but the model has only {len(config.layers)} layers."
            raise ModelError("BadConfig", problem)
        for mixer in config.mixers:
            mixer.check_tensor_size(self.tensor_size)

    def _run(self, segment: Segment, start: int) -> range:
        units = self.units(segment)
        return range(start + units.start * segment.unit, start + units.stop * segment.unit)
