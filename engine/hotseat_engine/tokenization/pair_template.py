"""The prompt in which a language model that reranks is shown a query and a document."""

import re
from collections.abc import Callable, Mapping

import tokenizers
from msgspec import Struct

INSTRUCTION, QUERY, DOCUMENT = "\ue000", "\ue001", "\ue002"
"""Private-use characters, which mark the places of a request's texts."""


class PairTemplate(Struct, frozen=True):
    """A template that was rendered once with marks for the texts, so that no request runs its code.

    A part is a special token's id, or the text between two such tokens.
    """

    plain: list[int | str]
    instructed: list[int | str] | None
    """None if the template shows no instruction."""


def read_pair_template(
    render: Callable[[list[dict[str, str]]], str], backend: tokenizers.Tokenizer
) -> PairTemplate | None:
    """None unless `render` shows messages with the roles query and document, as sentence-transformers sends them."""
    special = {token.content: at for at, token in backend.get_added_tokens_decoder().items() if token.special}
    pair = [{"role": "query", "content": QUERY}, {"role": "document", "content": DOCUMENT}]
    plain, instructed = render(pair), render([{"role": "system", "content": INSTRUCTION}, *pair])
    if not plain.count(QUERY) == plain.count(DOCUMENT) == 1:
        return None
    has_all = all(instructed.count(mark) == 1 for mark in (INSTRUCTION, QUERY, DOCUMENT))
    return PairTemplate(_split(plain, special), _split(instructed, special) if has_all else None)


def fill(parts: list[int | str], texts: Mapping[str, str], encode: Callable[[str], list[int]]) -> list[int]:
    """The prompt's tokens, with each mark replaced by its text."""
    table = {ord(mark): text for mark, text in texts.items()}
    return [token for part in parts for token in ([part] if isinstance(part, int) else encode(part.translate(table)))]


def _split(text: str, special: Mapping[str, int]) -> list[int | str]:
    tokens = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
    return [special.get(part, part) for part in (re.split(f"({tokens})", text) if special else [text]) if part]
