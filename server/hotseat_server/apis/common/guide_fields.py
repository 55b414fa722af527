"""The fields that ask for structured output, as OpenAI, vLLM and KoboldCpp name them."""

import json
from typing import Any, Literal

from pydantic import Field

from hotseat_engine.grammars import Kind
from hotseat_server.generation.guides import Guide, Schema, check_guide_length, schema_guide
from hotseat_server.http.body import Body, Fields, Items, parse_object
from hotseat_server.http.errors import ApiError


class JsonSchema(Fields):
    name: str = ""
    definition: Schema = Field({}, alias="schema")
    strict: bool = False
    """Refuse a schema that a grammar cannot hold, and do not pass over those parts."""


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class StructuredOutputs(Fields):
    definition: Schema | str = Field("", alias="json")
    regex: str = ""
    choice: Items[str] = []
    grammar: str = ""
    json_object: bool = False


class GuideFields(Body):
    """At most one may be set. An empty one counts as absent."""

    response_format: ResponseFormat = ResponseFormat()
    guided_json: Schema | str = ""
    guided_regex: str = ""
    guided_choice: Items[str] = []
    guided_grammar: str = ""
    """GBNF or Lark."""
    guided_whitespace_pattern: str = Field("", max_length=256)
    structured_outputs: StructuredOutputs = StructuredOutputs()
    grammar: str = ""
    """GBNF, Lark or a JSON schema."""

    def guide(self) -> Guide | None:
        wanted, nested, an_object = self.response_format, self.structured_outputs, {"type": "object"}
        if wanted.type == "json_schema" and wanted.json_schema is None:
            raise ApiError(400, "response_format.json_schema is required.", "response_format.json_schema")
        schema = wanted.json_schema.definition if wanted.json_schema and wanted.type == "json_schema" else None
        given: list[tuple[str, Kind, Any]] = [
            ("response_format", "json_schema", wanted.type != "text" and (schema or an_object)),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar.strip()),
            ("structured_outputs.json", "json_schema", nested.definition),
            ("structured_outputs.json_object", "json_schema", nested.json_object and an_object),
            ("structured_outputs.regex", "regex", nested.regex),
            ("structured_outputs.choice", "choice", nested.choice),
            ("structured_outputs.grammar", "grammar", nested.grammar.strip()),
            ("grammar", "json_schema" if self.grammar.lstrip().startswith("{") else "grammar", self.grammar.strip()),
        ]
        guides = [self._guide(name, kind, value) for name, kind, value in given if value]
        if len(guides) > 1:
            raise ApiError(400, f"{guides[0].param} and {guides[1].param} cannot be used together.", guides[1].param)
        return guides[0] if guides else None

    def _guide(self, name: str, kind: Kind, value: Any) -> Guide:
        if isinstance(value, str):
            check_guide_length(value, name)
        if kind == "json_schema":
            try:
                schema = parse_object(value.encode()) if isinstance(value, str) else value
            except ApiError:
                raise ApiError(400, f"{name} must be a JSON schema, which is an object.", name) from None
            # Only response_format can say that it is not strict.
            wanted = self.response_format.json_schema
            is_strict = name != "response_format" or bool(wanted and wanted.strict)
            return schema_guide(schema, name, strict=is_strict, whitespace=self.guided_whitespace_pattern)
        return Guide(kind, value if isinstance(value, str) else json.dumps(value), name)
