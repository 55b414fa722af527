"""Which part of a model a rank has. This is arithmetic only."""

from dataclasses import dataclass

from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError
from hotseat_engine.spec.config import ModelConfig
from hotseat_engine.spec.state import PagedKV


@dataclass(frozen=True)
class Shard:
    """A block's first matrix is cut by its outputs and its second by its inputs, so ranks meet once a block."""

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
        """Later stages get any that are left over, since the first has the embedding and the head."""
        count = self.config.layers
        return range(count * self.stage // self.stages, count * (self.stage + 1) // self.stages)

    @property
    def heads(self) -> range:
        return self._part(self.config.heads)

    @property
    def kv_heads(self) -> range:
        """With more ranks than KV heads, neighbours have the same one."""
        group = self.config.heads // self.config.kv_heads
        return range(self.heads[0] // group, self.heads[-1] // group + 1)

    @property
    def vocabulary(self) -> range:
        return self._part(self.config.vocab_size)

    def layer_states(self) -> list[PagedKV]:
        """For each layer of the whole model, the part of its state that a rank in its stage keeps."""
        return [replace(state, kv_heads=len(self.kv_heads)) for state in self.config.layer_states()]

    def rows(self, module: str) -> list[range] | None:
        """This rank's outputs of a module, or None for all."""
        config, name = self.config, module.rpartition(".")[2]
        if self.tensor_size == 1:
            return None
        if name in ("embedding", "head"):
            return [self.vocabulary]
        if name == "qkv":
            parts = ((0, self.heads), (config.heads, self.kv_heads), (config.heads + config.kv_heads, self.kv_heads))
            return [_scaled(_moved(heads, first), config.head_size) for first, heads in parts]
        if name == "up":
            width = self._mlp_size(module)
            return [_moved(self._part(width), half * width) for half in range(2 if config.gated else 1)]
        return None

    def columns(self, module: str) -> range | None:
        """This rank's inputs of a module, or None for all."""
        name = module.rpartition(".")[2]
        if self.tensor_size == 1 or name not in ("out", "down"):
            return None
        return _scaled(self.heads, self.config.head_size) if name == "out" else self._part(self._mlp_size(module))

    def weight_share(self) -> float:
        """About how much of the weights it holds."""
        config = self.config
        if self.tensor_size == self.stages == 1:
            return 1
        ends = config.vocab_size * config.hidden_size * (1 if config.tied_head else 2) / config.num_parameters()
        return (ends * self.is_first_stage + (1 - ends) * len(self.layers) / config.layers) / self.tensor_size

    def check(self) -> None:
        """Raises ModelError unless the model can be cut like this."""
        config, size = self.config, self.tensor_size
        if size * self.stages > 1 and config.pooling is not None:
            raise ModelError(
                "UnsupportedModel", "An embedding model runs on one device. Give it more replicas instead."
            )
        if self.stages > config.layers:
            problem = f"pipelineParallelSize is {self.stages}, but the model has only {config.layers} layers."
            raise ModelError("BadConfig", problem)
        if config.heads % size or (config.kv_heads % size and size % config.kv_heads):
            heads = f"{config.heads} attention heads and {config.kv_heads} KV heads"
            raise ModelError("BadConfig", f"tensorParallelSize is {size}, which does not divide the model's {heads}.")

    def _mlp_size(self, module: str) -> int:
        is_expert = module.count(".") == 2
        return self.config.mixture.mlp_size if is_expert and self.config.mixture else self.config.mlp_size

    def _part(self, size: int) -> range:
        """Only the last rank's may be shorter."""
        each = -(-size // self.tensor_size)
        return range(size)[self.tensor_rank * each :][:each]


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _scaled(span: range, by: int) -> range:
    return range(span.start * by, span.stop * by)
