"""Fits a JSON schema to what llguidance can hold, and closes its objects to keys that nobody declared."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from hotseat_engine.api.errors import RequestError
from hotseat_server.generation.grammars.patterns import FORMATS, UUID, without_assertions

Schema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_SCHEMA_MAPS = ("properties", "patternProperties")
_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_OPEN_KEYS = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# SDKs write the largest float for a number with no bound, and llguidance fails on bounds far smaller than that.
_MAX_BOUND = 1e18
# No grammar holds uniqueItems, yet SDKs write it for every set and call the schema strict.
_DROPPED = frozenset(
    {"title", "description", "default", "examples", "$schema", "$id", "$anchor", "$defs", "definitions", "uniqueItems"}
)


def with_layout(schema: Schema, whitespace: str = "", lenient: bool = False) -> Schema:
    """Keeps the JSON on one line by default, since a model that may add white space can go on adding it for ever."""
    layout: Schema = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    if whitespace:
        layout = {"whitespace_pattern": whitespace}
    return {"x-guidance": layout | {"coerce_one_of": True, "lenient": lenient}} | schema


def fit_schema(schema: Schema) -> Schema:
    """Takes the result of `with_layout`. Every reference in the result is to a member of its own $defs."""
    options = schema["x-guidance"]
    is_lenient = isinstance(options, dict) and bool(options.get("lenient"))
    fitted = _Fitting(schema, is_lenient=is_lenient, tries_keywords=False).result()
    if is_lenient and problem_of(fitted):
        return _Fitting(schema, is_lenient=True, tries_keywords=True).result()
    return fitted


def problem_of(schema: Schema) -> str:
    """Why llguidance cannot compile the schema, or nothing."""
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


class _Fitting:
    def __init__(self, root: Schema, *, is_lenient: bool, tries_keywords: bool) -> None:
        self._root, self._is_lenient, self._tries_keywords = root, is_lenient, tries_keywords
        self._names: dict[tuple[int, bool], str] = {}
        self._pending: list[tuple[str, Any, bool]] = []

    def result(self) -> Schema:
        fitted, definitions = self._fit(self._root), {}
        # The list grows as references are found.
        for name, target, is_part in self._pending:
            definitions[name] = self._fit(target, is_part)
        return (fitted or {"allOf": [False]}) | ({"$defs": definitions} if definitions else {})

    def _fit(self, schema: Any, is_part: bool = False) -> Any:
        """A schema that `is_part` of an object's description stays open, since other parts declare keys too."""
        if isinstance(schema, list):
            return [self._fit(each, is_part) for each in schema]
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") == {}:
            return False
        node = _simplified(schema) if is_part else self._closed(_simplified(schema))
        if self._tries_keywords:
            node = _without_failing_keywords(node, keeps_type=schema is self._root)
        has_parts = is_part or _is_composed(node)
        for key, value in list(node.items()):
            if key in _SCHEMA_MAPS and isinstance(value, dict):
                node[key] = {name: self._fit(each) for name, each in value.items()}
            elif key in _SUBSCHEMAS:
                node[key] = self._fit(value)
            elif key in (*_UNIONS, "allOf"):
                node[key] = self._fit(value, has_parts)
            elif key == "$ref" and (target := self._resolve(value)) is not None:
                node[key] = f"#/$defs/{self._name(target, has_parts)}"
            elif key == "$ref":
                if not self._is_lenient:
                    raise RequestError(f"the reference {value!s:.100} is not found in the schema", "grammar")
                del node[key]
        return node

    def _closed(self, node: Schema) -> Schema:
        if not isinstance(node.get("properties", {}), dict) or not ("properties" in node or _is_composed(node)):
            return node
        parts = list(self._parts(node, set()))
        declared = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
        if not declared or any(key in part for part in parts for key in _OPEN_KEYS):
            return node
        required = [name for part in parts for name in _listed(part, "required") if isinstance(name, str)]
        names = dict.fromkeys([*(name for each in declared for name in each), *required], True)
        # llguidance writes keys in the order in which it first meets them, so these come first.
        return {"properties": {}} | node | {"properties": names | node.get("properties", {}), _OPEN_KEYS[0]: False}

    def _parts(self, node: Any, seen: set[int]) -> Iterator[Schema]:
        """The schema, and all those within it that describe the same value."""
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            parts = [self._resolve(node.get("$ref")), node.get("then"), node.get("else")]
            for part in (*parts, *(each for key in ("allOf", *_UNIONS) for each in _listed(node, key))):
                yield from self._parts(part, seen)

    def _name(self, target: Any, is_part: bool) -> str:
        if (key := (id(target), is_part)) not in self._names:
            self._names[key] = str(len(self._names))
            self._pending.append((self._names[key], target, is_part))
        return self._names[key]

    def _resolve(self, reference: Any) -> Any:
        """None if the reference leads to nothing within the schema."""
        if not isinstance(reference, str):
            return None
        pointer = unquote(reference.removeprefix(str(self._root.get("$id", "")).removesuffix("#")))
        if pointer not in ("", "#") and not pointer.startswith("#/"):
            named = (each for each in _objects(self._root) if reference in (each.get("$id"), f"#{each.get('$anchor')}"))
            return next(named, None)
        target: Any = self._root
        try:
            for step in pointer.split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            return None
        return target


def _listed(node: Schema, key: str) -> list[Any]:
    return value if isinstance(value := node.get(key), list) else []


def _objects(value: Any) -> Iterator[Schema]:
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects(each)


def _is_composed(node: Schema) -> bool:
    """Whether several schemas describe the value at once."""
    others = len(_listed(node, "allOf")) + sum(key in node for key in ("$ref", *_UNIONS))
    return others + ("properties" in node or "required" in node) > 1


def _simplified(schema: Schema) -> Schema:
    """Rewrites or drops what SDKs put in strict schemas although llguidance would refuse it."""
    node = {key: value for key, value in schema.items() if key not in _DROPPED}
    for key in _BOUNDS:
        if isinstance(node.get(key), int | float) and abs(node[key]) > _MAX_BOUND:
            del node[key]
    if isinstance(node.get("pattern"), str):
        node["pattern"] = without_assertions(node["pattern"])
    if isinstance(name := node.get("format"), str) and name not in FORMATS:
        del node["format"]
        if version := re.fullmatch("uuid([1-8])", name):
            node.setdefault("pattern", "^" + UUID.replace("VERSION", version[1]).replace("VARIANT", "[89abAB]") + "$")
    if isinstance(names := node.pop("propertyNames", None), dict) and not any(key in node for key in _SCHEMA_MAPS):
        values = node.get("additionalProperties", True)
        if listed := _listed(names, "enum"):
            node |= {"properties": dict.fromkeys(map(str, listed), values), "additionalProperties": False}
        elif isinstance(pattern := names.get("pattern"), str):
            node |= {"patternProperties": {without_assertions(pattern): values}, "additionalProperties": False}
    return node


def _without_failing_keywords(node: Schema, *, keeps_type: bool) -> Schema:
    """Tries the node without its subschemas, which are tried by themselves."""
    bare = {key: value for key, value in node.items() if key not in (*_SUBSCHEMAS, *_UNIONS, "allOf", "$ref")}
    bare |= {key: dict.fromkeys(bare[key], True) for key in _SCHEMA_MAPS if isinstance(bare.get(key), dict)}
    bare.pop("x-guidance", None)
    if not problem_of(with_layout(bare, lenient=True)):
        return node
    kept: Schema = {}
    # Other keywords can only conflict within a type, so that comes first.
    for key in sorted(bare, key=lambda key: key != "type"):
        if (keeps_type and key == "type") or not problem_of(with_layout(kept | {key: bare[key]}, lenient=True)):
            kept[key] = bare[key]
    dropped = bare.keys() - kept.keys()
    if dropped.intersection(_SCHEMA_MAPS):
        dropped.add("additionalProperties")
    return {key: value for key, value in node.items() if key not in dropped}
