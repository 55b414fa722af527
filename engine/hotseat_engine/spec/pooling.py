"""What follows the layers of a model that reads a text in one step: an embedding model or a reranker."""

from typing import Literal

from msgspec import Struct

from hotseat_engine.spec.norm import NormSpec
from hotseat_engine.spec.weights import WeightSpec

PoolingMode = Literal["mean", "first", "last", "max"]
DenseActivation = Literal["identity", "tanh", "sigmoid", "relu", "gelu", "gelu_tanh", "silu"]


class DenseSpec(Struct, frozen=True, kw_only=True):
    """A linear layer, its activation and then any norm."""

    module: str
    inputs: int
    outputs: int
    has_bias: bool = True
    activation: DenseActivation = "identity"
    norm: NormSpec | None = None
    folder: str = ""
    """An inner folder with a weights file of its own, whose tensors' names get the folder's name as a prefix."""

    def weights(self, key: str) -> list[WeightSpec]:
        """The matrix, and then the norm's weight."""
        shape, names = (self.outputs, self.inputs), (f"{self.module}.weight",)
        matrix = WeightSpec(key=key, shape=shape, names=names, has_bias=self.has_bias)
        return [matrix, self.norm.weight(f"{key}.norm", self.outputs)] if self.norm else [matrix]


class Pooling(Struct, frozen=True, kw_only=True):
    """How the model makes one vector of its tokens' states."""

    mode: PoolingMode
    normalize: bool = False
    lower_case: bool = False
    """Texts are put in lower case. The prepared tokenizer does that."""
    dense: tuple[DenseSpec, ...] = ()
    """The layers that the pooled vector goes through, before it is normalised."""
    reranks: bool = False
    """The model reads a query with a document, and its vector is one logit, that of the document being relevant."""
    answer_tokens: tuple[int, ...] = ()
    """For a language model that reranks: the logit is that of the first token, less that of any second one."""
    prompts: dict[str, str] = {}
    """Texts that may go before an input, by their names."""
    default_prompt: str = ""
    pools_prompt: bool = True
    dimensions: int | None = None
    """Only so many of the vector's first numbers are kept, and they are not normalised again."""

    @property
    def has_pair_template(self) -> bool:
        """A decoder is shown a pair in a prompt, and an encoder between its tokenizer's special tokens."""
        return self.reranks and self.mode == "last"

    @property
    def folders(self) -> list[str]:
        return [dense.folder for dense in self.dense if dense.folder]

    def dense_weights(self) -> list[list[WeightSpec]]:
        return [dense.weights(f"dense.{index}") for index, dense in enumerate(self.dense)]
