"""Reads a ModelServer manifest with no API server to check it, and words validation errors for people."""

import difflib
from collections.abc import Sequence
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from hotseat_spec import API_VERSION, KIND
from hotseat_spec.settings import ModelServerSpec


class SpecError(ValueError):
    """A manifest or a spec that cannot be used. The message names the field."""


def parse_spec(fields: object) -> ModelServerSpec:
    try:
        return ModelServerSpec.model_validate(fields)
    except ValidationError as error:
        raise SpecError("; ".join(_explain(problem) for problem in error.errors())) from None


def parse_yaml(content: bytes) -> list[Any]:
    """The documents that are not empty."""
    try:
        return [document for document in yaml.load_all(content, _Loader) if document is not None]
    except Exception as error:  # PyYAML lets others through, such as ValueError for the date 2025-02-30
        raise SpecError(f"not valid YAML: {' '.join(str(error).split())}") from None


def parse_manifest(content: bytes) -> tuple[str, ModelServerSpec]:
    """The name and spec of the one ModelServer in a YAML or JSON file. Objects of other kinds are passed over."""
    found = [each for each in parse_yaml(content) if isinstance(each, dict) and each.get("kind") == KIND]
    if len(found) != 1:
        raise SpecError(f"expected one object with `kind: {KIND}`, found {len(found)}")
    manifest = found[0]
    if manifest.get("apiVersion") != API_VERSION:
        raise SpecError(f"apiVersion must be {API_VERSION}, not {manifest.get('apiVersion')}")
    # Most likely a section of spec that lost its indentation, and would otherwise be ignored.
    if strays := sorted(map(str, manifest.keys() - {"apiVersion", "kind", "metadata", "spec", "status"})):
        raise SpecError(f"unknown top-level field {strays[0]}; settings belong under spec")
    metadata = manifest.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    if not isinstance(name, str) or not name:
        raise SpecError("metadata.name is required")
    return name, parse_spec(manifest.get("spec") or {})


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, as kubectl does, where PyYAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _explain(problem: Any) -> str:
    location = problem["loc"]
    path = "spec" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)
    if problem["type"] == "missing":
        return f"{path} is required"
    if problem["type"] in ("extra_forbidden", "invalid_key"):
        close = difflib.get_close_matches(str(location[-1]), _fields_at(location[:-1]), n=1)
        return f"{path} is not a known field" + (f" (did you mean {close[0]}?)" if close else "")
    if problem["type"] == "model_type":
        return f"{path} must be a mapping of fields, not {problem['input']!r}"
    return f"{path}: {problem['msg'].removeprefix('Value error, ')}"


def _fields_at(location: Sequence[str | int]) -> list[str]:
    model: Any = ModelServerSpec
    for part in location:
        if isinstance(part, int):
            model = get_args(model)[0]
        else:
            model = next(field for name, field in model.model_fields.items() if part in (name, field.alias)).annotation
    assert issubclass(model, BaseModel)
    return [field.alias or name for name, field in model.model_fields.items()]
