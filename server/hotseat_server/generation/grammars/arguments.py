"""The grammar of a call's arguments where they are not JSON: in tags, in Gemma's notation or in Python's.

llguidance writes only JSON from a schema. Objects, arrays and bare strings are written here, and it does the rest.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hotseat_engine.api.errors import RequestError
from hotseat_server.chat.answers.layout import GEMMA_QUOTE, ParameterTags
from hotseat_server.generation.grammars.patterns import FORMATS, search_match, whole_match
from hotseat_server.generation.grammars.rules import ANY_TEXT, Rules, Terminal, either, literal
from hotseat_server.generation.grammars.schemas import Schema

_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")

_Branch = list[Schema]
"""Schemas that all hold for a value. None of them has a reference or a union at its top."""


@dataclass(frozen=True, kw_only=True)
class _Members:
    """How an object's members are written."""

    before_key: str = ""
    before_value: str
    separator: str = ""
    quotes: Sequence[str] = ("",)
    """A key has any one of these around it."""
    any_key: str = "/[A-Za-z_][A-Za-z0-9_.-]*/"


_GEMMA = _Members(before_value=":", separator=",")
_KEYWORDS = _Members(before_value="=", separator=", ", any_key="/[A-Za-z_][A-Za-z0-9_]*/")
_DICT = _Members(before_value=": ", separator=", ", quotes="'\"", any_key=r"""/[^'"\\\x00-\x1F]+/""")
_UNESCAPED = r"/[^'\\\x00-\x1F]*/"
_ESCAPED = r"/([^'\\\x00-\x1F]|\\['\\nrt])*/"


class Arguments:
    """Its methods return None for a schema that no value matches."""

    def __init__(self, rules: Rules, notation: Literal["gemma", "python"] | ParameterTags, schema: Schema) -> None:
        """`schema` is from `fit_schema`, and llguidance can compile it."""
        self._rules, self._notation, self._root = rules, notation, schema
        self._names: dict[str, str | None] = {}

    def expression(self) -> str | None:
        if isinstance(tags := self._notation, ParameterTags):
            layout = _Members(before_key=tags.before_key, before_value=tags.before_value)
        elif self._notation == "python":
            layout = _KEYWORDS
        else:
            return self._value([self._root])
        choices = [self._members(branch, layout) for branch in self._branches([self._root])]
        return _any_of([each for each in choices if each is not None])

    def _branches(self, schemas: Sequence[Any]) -> Iterator[_Branch]:
        """The ways in which a value can match all the schemas."""
        return (list(itertools.chain(*each)) for each in itertools.product(*map(self._expand, schemas)))

    def _expand(self, schema: Any) -> list[_Branch]:
        if not isinstance(schema, dict):
            return [[]] if schema else []
        own = {key: value for key, value in schema.items() if key not in (*_APPLICATORS, "$defs", "x-guidance")}
        parts = [*schema.get("allOf", ())]
        if "$ref" in schema:
            parts.append(self._root["$defs"][schema["$ref"].rpartition("/")[2]])
        unions = [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        return [[own, *branch] for chosen in itertools.product(*unions) for branch in self._branches([*parts, *chosen])]

    def _value(self, schemas: Sequence[Any]) -> str | None:
        """A value that matches all the schemas. In tags, it has its closing tag."""
        # An `allOf` within a recursive schema would otherwise give a new key at each depth.
        distinct = {json.dumps(each): each for each in schemas if each is not True}
        if (key := "".join(distinct)) not in self._names:
            self._names[key] = name = self._rules.reserve()
            branches = self._branches(list(distinct.values()))
            if body := _any_of([choice for branch in branches for choice in self._choices(branch) if choice]):
                self._rules.define(name, body)
            else:
                self._names[key] = None
        return self._names[key]

    def _choices(self, branch: _Branch) -> Iterator[str | None]:
        types = _types(branch)
        if (listed := _listed_values(branch)) is not None:
            strings = [value for value in listed if isinstance(value, str)]
            if strings and "string" in types:
                yield self._string([*branch, {"enum": strings}])
            yield from (self._constant(value) for value in listed if _type_of(value) in types - {"string"})
            return
        for name in _TYPES:
            if name not in types or (name == "integer" and "number" in types):
                continue
            if name == "string":
                yield self._string(branch)
            elif isinstance(self._notation, ParameterTags) or name in ("number", "integer"):
                yield self._json([{"type": name}, *branch])
            elif name == "array":
                yield self._array(branch)
            elif name == "object":
                members = self._members(branch, _GEMMA if self._notation == "gemma" else _DICT)
                yield None if members is None else f'"{{" {members} "}}"'
            else:
                yield from map(self._constant, (True, False) if name == "boolean" else (None,))

    def _constant(self, value: Any) -> str | None:
        if isinstance(self._notation, ParameterTags):
            return self._json([{"const": value}])
        if isinstance(value, dict):
            properties = {key: {"const": each} for key, each in value.items()}
            closed = {"properties": properties, "required": list(value), "additionalProperties": False}
            return self._value([{"type": "object"} | closed])
        if isinstance(value, list):
            items = [{"const": each} for each in value]
            return self._array([{"prefixItems": items, "items": False, "minItems": len(items)}])
        return literal(repr(value) if self._notation == "python" else json.dumps(value))

    def _json(self, branch: _Branch) -> str:
        schema = {"x-guidance": self._root["x-guidance"], "allOf": branch}
        if '"$ref"' in json.dumps(branch):
            schema["$defs"] = self._root.get("$defs", {})
        closer = self._notation.after_value if isinstance(self._notation, ParameterTags) else ""
        return f"{self._rules.rule(f'%json {json.dumps(schema)}')} {self._rules.text(closer)}"

    def _string(self, branch: _Branch) -> str:
        limits = [search_match(pattern) for pattern in _all(branch, "pattern")]
        limits += [whole_match(FORMATS[name]) for name in _all(branch, "format")]
        if (listed := _listed_values(branch)) is not None:
            limits.append(either(map(literal, listed)))
        if (lengths := _count(branch, "Length")) != (0, None):
            limits.append(f"/(?s:.){_repeat(*lengths)}/")
        if self._notation == "python":
            # An escape would be counted and matched as two characters.
            quoted = Terminal(f"({' & '.join([*limits, _UNESCAPED if limits else _ESCAPED])})")
            return either([self._json([{"type": "string"}, *branch]), self._rules.text("'", quoted, "'")])
        content = " & ".join(limits) or ANY_TEXT
        if isinstance(self._notation, ParameterTags):
            return self._rules.enclosed(content, self._notation.after_value)
        return f"{self._rules.text(GEMMA_QUOTE)} {self._rules.enclosed(content, GEMMA_QUOTE)}"

    def _array(self, branch: _Branch) -> str | None:
        low, high = _count(branch, "Items")
        tuples = [_tuple(each) for each in branch]
        length = max([1, *(len(prefix) for prefix, _ in tuples)])
        length = length if high is None else min(length, high)
        comma = literal("," if self._notation == "gemma" else ", ")
        # The rule is built from its end. None means that the array cannot have this many items.
        rest = "" if low <= length else None
        if high != length and (item := self._value([others for _, others in tuples])):
            rest = f"({comma} {item}){_repeat(max(low - length, 0), high and high - length)}"
        for index in reversed(range(length)):
            item = self._value([prefix[index] if index < len(prefix) else others for prefix, others in tuples])
            if item is None or rest is None:
                rest = "" if low <= index else None
            else:
                rest = self._rules.rule(f"{comma if index else ''} {item} {rest}") + ("?" if low <= index else "")
        return None if rest is None else f'"[" {rest} "]"'

    def _members(self, branch: _Branch, layout: _Members) -> str | None:
        if not self._root["x-guidance"].get("lenient") and _count(branch, "Properties") != (0, None):
            raise RequestError("minProperties and maxProperties cannot be held in this model's calls", "grammar")
        rules, comma = self._rules, self._rules.text(layout.separator)
        required = [name for names in _all(branch, "required") for name in names]
        names = list(dict.fromkeys([*itertools.chain(*_all(branch, "properties")), *required]))
        if self._notation == "gemma":
            # Gemma's template sorts the keys of declarations and of calls, so the model writes them in that order.
            names.sort(key=str.lower)

        def member(key: str, schemas: Sequence[Any]) -> str | None:
            value = self._value(schemas)
            quoted = Terminal(either(f"{literal(quote)} {key} {literal(quote)}" for quote in layout.quotes))
            return value and f"{rules.text(layout.before_key, quoted, layout.before_value)} {value}"

        undeclared = layout.any_key + (f" & ~{either(map(literal, names))}" if names else "")
        patterns = {search_match(key): each for by in _all(branch, "patternProperties") for key, each in by.items()}
        extras = [member(f"({undeclared} & {pattern})", [each]) for pattern, each in patterns.items()]
        unmatched = undeclared + (f" & ~{either(patterns)}" if patterns else "")
        extras.append(member(f"({unmatched})", _all(branch, "additionalProperties")))
        extra = _any_of(list(filter(None, extras)))

        # Both are built from the end. `first` is for where no member has been written yet, and `later` for after one.
        later = f"({comma} {extra})*" if extra else ""
        first = f"({extra} {later})?" if extra else ""
        for name in reversed(names):
            schemas = [each.get("properties", {}).get(name, each.get("additionalProperties", True)) for each in branch]
            if (written := member(literal(name), schemas)) is None:
                if name in required:
                    return None
            elif name in required:
                first, later = rules.rule(f"{written} {later}"), rules.rule(f"{comma} {written} {later}")
            else:
                first = rules.rule(f"{written} {later} | {first or literal('')}")
                later = rules.rule(f"({comma} {written})? {later}")
        return first or literal("")


def _any_of(choices: Sequence[str]) -> str | None:
    return either(choices) if choices else None


def _all(branch: _Branch, keyword: str) -> list[Any]:
    return [each[keyword] for each in branch if keyword in each]


def _count(branch: _Branch, unit: str) -> tuple[int, int | None]:
    lows, highs = (list(map(int, _all(branch, side + unit))) for side in ("min", "max"))
    return max(lows, default=0), min(highs, default=None)


def _repeat(low: int, high: int | None) -> str:
    return f"{{{low},{'' if high is None else high}}}"


def _tuple(schema: Schema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and of the others. Older drafts name them differently."""
    if isinstance(items := schema.get("items", True), list):
        return items, schema.get("additionalItems", True)
    return schema.get("prefixItems", []), items


def _types(branch: _Branch) -> set[str]:
    types = set(_TYPES)
    for given in _all(branch, "type"):
        names = {given} if isinstance(given, str) else set(given)
        types &= names | ({"integer"} if "number" in names else set())
    return types


def _type_of(value: Any) -> str:
    kinds = {str: "string", float: "number", int: "integer", bool: "boolean", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def _listed_values(branch: _Branch) -> list[Any] | None:
    """What every enum and const allows, or None if there are none."""
    lists = [*_all(branch, "enum"), *([value] for value in _all(branch, "const"))]
    return [value for value in lists[0] if all(value in other for other in lists[1:])] if lists else None
