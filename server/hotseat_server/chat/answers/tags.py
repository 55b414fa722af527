"""Reads arguments that stand between tags, and types their bare text by the tool's schema."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from hotseat_server.chat.answers.layout import CallFormat, ParameterTags
from hotseat_server.chat.answers.stream import SHORT_SPACE, Reading, Sink, Stream, discard
from hotseat_server.chat.answers.values import copy_value, quoted, scalar

_KEY = re.compile(r'[^<>"\n]{0,256}')
_ANY_TYPE = frozenset({"string", "number", "boolean", "null", "object", "array"})
_TYPE_BY_CLASS = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
_TYPE_BY_INITIAL = {"t": "boolean", "f": "boolean", "n": "null", "{": "object", "[": "array"}
# Where a string is allowed, longer text than this is taken for one, and so need not be held back.
_MAX_SCALAR_LENGTH = 64


class TagReader:
    """Reads the arguments of one call."""

    def __init__(
        self, stream: Stream, call_format: CallFormat, tags: ParameterTags, schema: Mapping[str, Any], is_exact: bool
    ) -> None:
        """A call that `is_exact` was written under a grammar, so each of its values has its closer."""
        self._stream, self._format, self._tags, self._schema = stream, call_format, tags, schema
        self._is_exact = is_exact
        self._undeclared = _follow(schema, schema).get("additionalProperties")
        self._unread: dict[str, list[object]] = {}
        for part in _parts(schema, schema):
            if isinstance(properties := part.get("properties"), Mapping):
                for key, declared in properties.items():
                    self._unread.setdefault(key, []).append(declared)

    def copy(self, write: Sink) -> Reading[None]:
        stream, tags, comma = self._stream, self._tags, ""
        write("{")
        while (yield from stream.accept(tags.before_key)):
            key, _ = yield from stream.look(_KEY)
            stream.skip(key)
            for piece in tags.before_value.replace("><", "> <").split():
                yield from stream.span()
                yield from stream.accept(piece)
            if tags.before_value.endswith("\n"):
                yield from stream.accept("\n")
            key = key.strip()
            write(f"{comma}{quoted(key)}: ")
            schemas = self._unread.pop(key, [self._undeclared])
            yield from self._copy_value(list(_parts({"anyOf": schemas}, self._schema)), write)
            yield from stream.span()
            comma = ", "
        write("}")

    def _copy_value(self, schemas: list[Mapping[str, Any]], write: Sink) -> Reading[None]:
        types = _json_types(schemas)
        if "string" not in types and (yield from self._stream.look(SHORT_SPACE))[1] in ("{", "["):
            yield from self._stream.span()
            yield from copy_value(self._stream, write)
            yield from self._read_text(discard)
        else:
            value = _BareValue(types, [value for each in schemas for value in _listed(each)], write)
            yield from self._read_text(value.add)
            value.end()

    def _read_text(self, sink: Sink) -> Reading[None]:
        """A value may hold the text of any tag, so a tag ends it only if what follows fits."""
        stream, tags = self._stream, self._tags
        closer, endings = tags.after_value.strip(), self._format.after_arguments.split()
        markers: tuple[str, ...] = (closer,) if self._is_exact else (closer, tags.before_key, endings[0])
        if tags.after_value.startswith("\n"):
            markers += tuple(f"\n{marker}" for marker in markers)
        while marker := (yield from stream.until(markers, sink)):
            if marker.endswith(closer):
                if (yield from self._is_next((tags.before_key, *endings), len(marker))):
                    stream.skip(marker)
                    return
            # In the two other cases, the model has left the closer out.
            elif marker.endswith(tags.before_key):
                if (yield from stream.look(_KEY, len(marker)))[0] in self._unread:
                    return
            elif (yield from self._ends_calls((*endings[1:], *self._format.end.split()), len(marker))):
                return
            stream.skip(marker)
            sink(marker)

    def _ends_calls(self, tags: tuple[str, ...], ahead: int) -> Reading[bool]:
        """Whether the tags come next, with no more than another call after them. Other text is the value's own."""
        for tag in tags:
            space, following = yield from self._stream.look(SHORT_SPACE, ahead)
            if not (yield from self._stream.sees((tag,), ahead + len(space))):
                return not following
            ahead += len(space) + len(tag)
        return (yield from self._is_next(self._format.openers if tags else (), ahead))

    def _is_next(self, literals: tuple[str, ...], ahead: int) -> Reading[bool]:
        """Whether one of the literals or the answer's end comes after any white space."""
        space, following = yield from self._stream.look(SHORT_SPACE, ahead)
        return not following or bool((yield from self._stream.sees(literals, ahead + len(space))))


class _BareValue:
    """Holds a value's text back only while it may be other than a string."""

    def __init__(self, types: frozenset[str], listed: list[object], write: Sink) -> None:
        self._types, self._listed, self._write = types, listed, write
        self._held: list[str] | None = []
        self._length = 0

    def add(self, text: str) -> None:
        if self._held is not None:
            self._held.append(text)
            self._length += len(text)
            initial, others = self._held[0][0], self._types - {"string"}
            may_be_nested = initial in "{[" and _TYPE_BY_INITIAL[initial] in others
            if may_be_nested or "string" not in self._types or (others and self._length <= _MAX_SCALAR_LENGTH):
                return
            text, self._held = "".join(self._held), None
            self._write('"')
        self._write(quoted(text)[1:-1])

    def end(self) -> None:
        if self._held is None:
            self._write('"')
            return
        text = "".join(self._held)
        value = text if text.startswith(("{", "[")) and _is_json(text) else scalar(text.strip())
        fits = value and ("string" not in self._types or _TYPE_BY_INITIAL.get(value[0], "number") in self._types)
        self._write(value if value and fits and text not in self._listed else quoted(text))


def _listed(schema: Mapping[str, Any]) -> list[object]:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else []


def _json_types(schemas: list[Mapping[str, Any]]) -> frozenset[str]:
    """The types that the schemas name, with integer as number, or all if they name none."""
    found: set[str] = set()
    for each in schemas:
        if declared := each.get("type"):
            names = declared if isinstance(declared, list) else [declared]
            found.update("number" if name == "integer" else str(name) for name in names)
        else:
            found.update(_TYPE_BY_CLASS.get(type(value), "number") for value in _listed(each))
    named = _ANY_TYPE & found or _ANY_TYPE
    return named | {"null"} if any(each.get("nullable") is True for each in schemas) else named


def _parts(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema, and those within it that describe the same value. It is a client's, and may have any shape."""
    pending, seen = [schema], set()
    while pending:
        if (each := _follow(pending.pop(), root)) and id(each) not in seen:
            seen.add(id(each))
            yield each
            for key in ("anyOf", "oneOf", "allOf"):
                pending += each[key] if isinstance(each.get(key), list) else []


def _follow(schema: object, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a schema refers to within its document. One that leads nowhere allows anything."""
    seen = set()
    while isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(schema, Mapping) else None
    return schema if isinstance(schema, Mapping) else {}


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
