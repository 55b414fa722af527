"""Structured output: what an answer must match, before it is compiled to a grammar."""

import json
from dataclasses import dataclass, field

from hotseat_server.generation.grammars.rules import GuideKind
from hotseat_server.generation.grammars.schemas import Schema, with_layout
from hotseat_server.http.errors import ApiError

__all__ = ["MAX_GRAMMAR_LENGTH", "Guide", "Schema", "check_guide_length", "schema_guide"]

MAX_GRAMMAR_LENGTH = 256 << 10


@dataclass(frozen=True)
class Guide:
    kind: GuideKind
    text: str
    param: str = field(compare=False)
    """The field to name in an error."""


def check_guide_length(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise ApiError(400, f"{param} is longer than {MAX_GRAMMAR_LENGTH} characters.", param)


def schema_guide(schema: Schema, param: str, *, strict: bool, whitespace: str = "") -> Guide:
    """Unless it is `strict`, what a grammar cannot hold is passed over. An empty schema stands for any object."""
    return Guide("json_schema", json.dumps(with_layout(schema or {"type": "object"}, whitespace, not strict)), param)
