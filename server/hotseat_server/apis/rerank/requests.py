"""The bodies of /rerank and /score, and the plain request that they parse to."""

import json
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from hotseat_server.generation.reranking import PairInputs
from hotseat_server.http.body import Body, Items, aliased
from hotseat_server.http.errors import ApiError

MAX_PAIRS = 2048
_MAX_INSTRUCTION_CHARACTERS = 8192


class _PairsBody(Body):
    model: str | None = None
    instruction: str | None = Field(
        None, max_length=_MAX_INSTRUCTION_CHARACTERS, validation_alias=AliasChoices("instruction", "instruct")
    )
    """What makes a document relevant, for a reranker that takes an instruction."""
    truncate: bool = aliased("truncate", "truncation", default=True)
    """If false, a pair that is too long for the model is refused, and not cut."""
    truncate_prompt_tokens: int = Field(-1, ge=-1)
    """The most tokens of a pair. -1 stands for what the model takes."""
    max_tokens_per_doc: int = Field(0, ge=0)
    """Keep this many of each document's first tokens. 0 keeps all."""
    priority: int = 0

    def _inputs(self, pairs: Sequence[tuple[str, str]]) -> PairInputs:
        if self.truncate_prompt_tokens == 0:
            raise ApiError(400, "truncate_prompt_tokens must be -1, or at least 1.", "truncate_prompt_tokens")
        return PairInputs(
            pairs=pairs,
            model=self.model,
            instruction=self.instruction,
            truncate=self.truncate,
            pair_tokens=self.truncate_prompt_tokens if self.truncate_prompt_tokens > 0 else None,
            document_tokens=self.max_tokens_per_doc or None,
            priority=self.priority,
            size_bytes=self.size,
        )

    def _check_count(self, field: str, count: int) -> None:
        if not 1 <= count <= MAX_PAIRS:
            name = self.spelled(field)
            raise ApiError(400, f"{name} must have from 1 to {MAX_PAIRS} items, and has {count}.", name)


class RerankRequest(_PairsBody):
    query: str
    documents: Items[str | dict[str, Any]]
    """Up to 2048 texts, or objects with a text."""
    rank_fields: Annotated[Items[str], Field(min_length=1, max_length=64)] = ["text"]
    """The fields of a document's object that the model reads."""
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    """How many of the best documents to give. 0 gives all."""
    return_documents: bool = True

    def to_request(self) -> PairInputs:
        self._check_count("documents", len(self.documents))
        return self._inputs([(self.query, self._text(index)) for index in range(len(self.documents))])

    def _text(self, index: int) -> str:
        if isinstance(document := self.documents[index], str):
            return document
        found = {name: document[name] for name in self.rank_fields if document.get(name) is not None}
        if not found:
            problem = f"Document {index} has no {' and no '.join(name[:40] for name in self.rank_fields)}."
            raise ApiError(400, f"{problem} rank_fields names the fields to read.", f"documents[{index}]")
        texts = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in found.items()
        }
        return "\n".join(text if len(self.rank_fields) == 1 else f"{name}: {text}" for name, text in texts.items())


class ScoreRequest(_PairsBody):
    queries: str | Items[str] = Field(validation_alias=AliasChoices("queries", "text_1"))
    """One query for all documents, or one for each. Its other name is text_1."""
    documents: str | Items[str] = Field(validation_alias=AliasChoices("documents", "text_2"))
    """Up to 2048 texts. Its other name is text_2."""

    def to_request(self) -> PairInputs:
        queries, documents = ([texts] if isinstance(texts, str) else texts for texts in (self.queries, self.documents))
        self._check_count("documents", len(documents))
        if len(queries) not in (1, len(documents)):
            name = self.spelled("queries")
            problem = f"{name} must have one text, or one for each of the {len(documents)} documents"
            raise ApiError(400, f"{problem}, and has {len(queries)}.", name)
        return self._inputs(list(zip(queries * (len(documents) // len(queries)), documents, strict=True)))
