"""Reads a ModelServer manifest with no API server to check it, and words validation errors for people."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from types import NoneType
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from hotseat_spec import API_VERSION, GROUP, KIND
from hotseat_spec.documents import read_documents
from hotseat_spec.settings import ModelEntry, ModelServerSpec

_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")


class SpecError(ValueError):
    """A manifest or a spec that cannot be used. Each of its problems names the field."""

    def __init__(self, *problems: str) -> None:
        super().__init__("; ".join(problems))
        self.problems = problems


def parse_spec(fields: object) -> ModelServerSpec:
    try:
        return ModelServerSpec.model_validate(fields)
    except ValidationError as error:
        # Pydantic also calls a list too short when it has items, but none that is valid.
        problems = [each for each in error.errors() if not (each["type"] == "too_short" and each["input"])]
        has_list = isinstance(fields, dict) and bool(fields.get("models"))
        raise SpecError(*(_explain(problem, has_list) for problem in problems)) from None


def parse_yaml(content: bytes) -> list[Any]:
    """The documents that are not empty."""
    try:
        return read_documents(content)
    except ValueError as error:
        raise SpecError(str(error)) from None


def find_manifests(content: bytes) -> list[dict[Any, Any]]:
    """The objects in a YAML or JSON file that are meant as ModelServers. Other kinds are skipped."""
    return list(filter(_is_model_server, _objects(parse_yaml(content))))


def parse_manifest(content: bytes) -> tuple[str, ModelServerSpec]:
    """The name and spec of the one ModelServer in a file."""
    found = find_manifests(content)
    if len(found) != 1:
        raise SpecError(f"expected one object with `kind: {KIND}`, found {len(found)}")
    return parse_object(found[0])


def parse_object(manifest: dict[Any, Any]) -> tuple[str, ModelServerSpec]:
    # An unknown field is most likely a section of spec that lost its indentation, and would otherwise be ignored.
    if strays := sorted(map(str, manifest.keys() - set(_TOP_LEVEL))):
        hint = did_you_mean(strays[0], _TOP_LEVEL) or "; settings belong under spec"
        raise SpecError(f"unknown top-level field {strays[0]}{hint}")
    for field, wanted in (("kind", KIND), ("apiVersion", API_VERSION)):
        if manifest.get(field) != wanted:
            raise SpecError(f"{field} must be {wanted}, not {manifest.get(field) or 'left out'}")
    metadata = manifest.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if not isinstance(name, str) or not name:
        raise SpecError("metadata.name is required" + (f", as text and not {name!r}" if name else ""))
    return name, parse_spec(manifest.get("spec") or {})


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A hint to append to a sentence about an unknown name. It is empty if no known name is close."""
    spellings = {_normalized(each): each for each in known}
    close = difflib.get_close_matches(_normalized(name), spellings, n=1)
    return f" (did you mean {spellings[close[0]]}?)" if close else ""


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The class of a field that is a section of the spec, whether or not the section may be left out."""
    kind = get_args(annotation)[0] if NoneType in get_args(annotation) else annotation
    return kind if isinstance(kind, type) and issubclass(kind, BaseModel) else None


def _objects(documents: list[Any]) -> Iterator[dict[Any, Any]]:
    """The objects of the documents, including those in the lists that `kubectl get` and `jq` write."""
    for document in documents:
        is_list = isinstance(document, dict) and document.get("kind") in ("List", f"{KIND}List")
        items = document.get("items") if is_list else document
        yield from (each for each in (items if isinstance(items, list) else [items]) if isinstance(each, dict))


def _is_model_server(manifest: dict[Any, Any]) -> bool:
    """Either `kind` or `apiVersion` will do, so that a typo in the other is reported and not skipped."""
    return manifest.get("kind") == KIND or str(manifest.get("apiVersion")).startswith(f"{GROUP}/")


def _explain(problem: Any, has_list: bool) -> str:
    location, given = problem["loc"], problem["input"]
    path = _path_of(location)
    match problem["type"]:
        case "missing":
            return f"{path} is required"
        case "extra_forbidden" | "invalid_key":
            return f"{path} is not a known field{_suggestion(location, has_list)}"
        case "model_type" if location == ("model",) and isinstance(given, list):
            return f"{path} is one model, and not a list (did you mean spec.models?)"
        case "too_short":
            return f"{path} must not be empty"
        case "too_long":
            return f"{path} has {len(given)} entries, and may have at most {problem['ctx']['max_length']}"
        case "model_type":
            return f"{path} must be a mapping of fields, not {given!r}"
        case "tuple_type":
            return f"{path} must be a list, not {given!r}"
        case "string_type" if isinstance(given, int | float):
            return f"{path} must be text, and YAML reads it as {given!r}: put it in quotes"
    return f"{path}: {problem['msg'].removeprefix('Value error, ')}"


def _path_of(location: Sequence[str | int]) -> str:
    return "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)


def _suggestion(location: Sequence[str | int], has_list: bool) -> str:
    """Prefers a field of the same name in another section to a loosely similar name in this section."""
    name, section = _normalized(str(location[-1])), _section_at(location[:-1])
    beside = [field.alias or own for own, field in section.model_fields.items()]
    is_in_entry = location[0] == "models"
    if is_in_entry and len(location) == 3 and name == "model":
        return " (an entry has its source and the model's other fields directly)"
    in_spec = [path for path in _paths(ModelServerSpec, "spec") if not (has_list and path.startswith("spec.model."))]
    in_entry = list(_paths(ModelEntry, _path_of(location[:2]) if is_in_entry else "spec.models[]"))
    for paths in (in_entry, in_spec) if is_in_entry else (in_spec, in_entry if has_list else []):
        elsewhere = [path for path in paths if _normalized(path.rpartition(".")[2]) == name]
        if elsewhere and not difflib.get_close_matches(name, map(_normalized, beside), cutoff=0.9):
            return f" (did you mean {' or '.join(elsewhere)}?)"
    return did_you_mean(name, beside)


def _section_at(location: Sequence[str | int]) -> type[BaseModel]:
    model: Any = ModelServerSpec
    for part in location:
        if isinstance(part, int):
            model = get_args(model)[0]
        else:
            model = next(field for name, field in model.model_fields.items() if part in (name, field.alias)).annotation
            model = section_of(model) or model
    assert isinstance(model, type) and issubclass(model, BaseModel)
    return model


def _paths(section: type[BaseModel], path: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield (own := f"{path}.{field.alias or name}")
        if inner := section_of(field.annotation):
            yield from _paths(inner, own)


def _normalized(name: str) -> str:
    """Gives the same text for a field's name, its flag and its name in Python."""
    return re.sub("[-_]", "", name[:80]).lower()
