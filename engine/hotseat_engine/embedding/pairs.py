"""What goes into a reranker and what comes out, with no torch."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from hotseat_engine.api.errors import RequestError
from hotseat_engine.embedding.vectors import Tokenized, start_of
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.tokenization.pair_template import DOCUMENT, INSTRUCTION, QUERY, PairTemplate, fill
from hotseat_engine.tokenization.tokenizer import Tokenizer


class PairLimits(NamedTuple):
    truncate: bool = True
    """A pair that is too long is cut, as in sentence-transformers, and not refused."""
    pair_tokens: int | None = None
    document_tokens: int | None = None
    total_tokens: float = math.inf
    """A query counts once for each document, so a small request can come to many tokens."""


def tokenize_pairs(
    prepared: Prepared,
    tokenizer: Tokenizer,
    pairs: Sequence[tuple[str, str]],
    limits: PairLimits,
    instruction: str | None = None,
) -> list[Tokenized]:
    """Each pair is a query and a document. Raises RequestError."""
    assert prepared.config.pooling is not None
    context, template = prepared.plan.max_model_len, tokenizer.data.pair_template
    default = prepared.config.pooling.default_prompt
    if instruction and not (template and template.instructed):
        raise RequestError("This reranker takes no instruction.", "instruction")
    joiner = _Template(template, tokenizer, instruction or default) if template else _SpecialTokens(tokenizer)
    prefix, limit = "" if template else default, min(limits.pair_tokens or context, context)
    queries = _encode_once({query for query, _ in pairs}, prefix, tokenizer, context)
    documents = _encode_once({document for _, document in pairs}, "", tokenizer, context)
    prompts, total = [], 0
    for index, pair in enumerate(pairs):
        query, document = queries[pair[0]], documents[pair[1]]
        counts, room = (len(query), min(len(document), limits.document_tokens or len(document))), limit - joiner.size
        while True:
            if sum(counts) > room and not limits.truncate:
                problem = f"Document {index} and its query have more than the {limit} tokens that a pair may have."
                raise RequestError(problem, "documents", "context_length_exceeded")
            if room < 2:
                problem = f"A pair may have {limit} tokens, and this model adds {limit - room} to the two texts."
                raise RequestError(problem, "instruction" if instruction else None, "context_length_exceeded")
            kept = _longest_first(*counts, room)
            prompt = joiner.join(query[: kept[0]], document[: kept[1]], pair, (len(query), len(document)))
            # Within a template, a text may have a token more than it has alone.
            if (excess := len(prompt.tokens) - limit) <= 0:
                break
            room = sum(kept) - excess
        if (total := total + len(prompt.tokens)) > limits.total_tokens:
            problem = f"The pairs have over {limits.total_tokens} tokens together. Send fewer documents at once."
            raise RequestError(problem, "documents")
        prompts.append(prompt)
    return prompts


def as_score(output: bytes) -> float:
    """The sigmoid of a reranker's logit. For a model that says yes or no, that is the softmax of the two."""
    (logit,) = struct.unpack("<f", output)
    return 1 / (1 + math.exp(min(-logit, 700)))


class _SpecialTokens:
    """Joins a pair as the tokenizer would, such as to [CLS] query [SEP] document [SEP]."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        sample = tokenizer.backend.encode("a", "a")
        first, second = ([at for at, text in enumerate(sample.sequence_ids) if text == each] for each in (0, 1))
        ids, types = sample.ids, sample.type_ids
        self._start, self._middle, self._end = ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :]
        self._first_type_size = types.index(1) - len(first) if 1 in types else None
        self.size = len(ids) - len(first) - len(second)

    def join(self, query: list[int], document: list[int], texts: tuple[str, str], counts: tuple[int, int]) -> Tokenized:
        start = 0 if self._first_type_size is None else self._first_type_size + len(query)
        return Tokenized(self._start + query + self._middle + document + self._end, start)


class _Template:
    """Joins a pair as text, since tokens merge across the ends of the two texts."""

    def __init__(self, template: PairTemplate, tokenizer: Tokenizer, instruction: str) -> None:
        self._tokenizer, self._instruction = tokenizer, instruction
        self._parts = template.instructed if instruction and template.instructed else template.plain
        self.size = len(self._fill("", ""))

    def join(self, query: list[int], document: list[int], texts: tuple[str, str], counts: tuple[int, int]) -> Tokenized:
        """`counts` are the tokens of the whole `texts`."""
        kept = (
            text if len(tokens) == count else self._tokenizer.decode(tokens).rstrip("\ufffd")
            for tokens, text, count in zip((query, document), texts, counts, strict=True)
        )
        return Tokenized(self._fill(*kept), 0)

    def _fill(self, query: str, document: str) -> list[int]:
        texts = {INSTRUCTION: self._instruction, QUERY: query, DOCUMENT: document}
        return fill(self._parts, texts, lambda text: self._tokenizer.encode_all(text, False))


def _encode_once(texts: set[str], prefix: str, tokenizer: Tokenizer, context: int) -> dict[str, list[int]]:
    starts = [prefix + start_of(text, tokenizer, context) for text in texts]
    encodings = tokenizer.backend.encode_batch_fast(starts, add_special_tokens=False)
    return {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}


def _longest_first(query: int, document: int, room: int) -> tuple[int, int]:
    """How many tokens each keeps. The longer text is cut until both are as long, and then both are."""
    shorter = min(query, document, room // 2)
    longer = min(max(query, document), room - shorter)
    return (longer, shorter) if query > document else (shorter, longer)
