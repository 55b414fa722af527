"""The plain request for a reranker's scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from hotseat_engine.embedding import pairs
from hotseat_engine.embedding.vectors import Tokenized
from hotseat_server.generation.embedding import PoolingInputs, pool
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.capabilities import Capability
from hotseat_server.hosting.loaded_model import LoadedModel
from hotseat_server.http.record import RequestRecord

MAX_TOTAL_TOKENS = 4 << 20


@dataclass(frozen=True, kw_only=True)
class PairInputs(PoolingInputs):
    pairs: Sequence[tuple[str, str]]
    """Each is a query and a document."""
    instruction: str | None
    truncate: bool
    pair_tokens: int | None
    document_tokens: int | None

    def __len__(self) -> int:
        return len(self.pairs)

    def tokenize(self, model: LoadedModel) -> list[Tokenized]:
        limits = pairs.PairLimits(self.truncate, self.pair_tokens, self.document_tokens, MAX_TOTAL_TOKENS)
        return pairs.tokenize_pairs(model.engine.prepared, model.tokenizer, self.pairs, limits, self.instruction)


@dataclass(frozen=True, kw_only=True)
class Scores:
    model_name: str
    revision_id: str
    scores: list[float]
    """From 0 to 1, in the order of the pairs."""
    prompt_tokens: int


async def score(pipeline: Pipeline, request: PairInputs, record: RequestRecord) -> Scores:
    found = await pool(pipeline, request, record, Capability.RERANK)
    return Scores(
        model_name=found.model_name,
        revision_id=found.model.revision.id,
        scores=list(map(pairs.as_score, found.vectors)),
        prompt_tokens=found.prompt_tokens,
    )
