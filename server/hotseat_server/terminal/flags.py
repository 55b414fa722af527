"""Command-line flags, made from the settings that a manifest has."""

import argparse
import difflib
import json
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from hotseat_spec.base import Flag, NoFlag, Settings
from hotseat_spec.manifest import SpecError
from hotseat_spec.settings import (
    AdapterSettings,
    EngineSettings,
    ModelSettings,
    RolloutSettings,
    ServerSettings,
    SharingSettings,
)

SECTIONS: Mapping[str, type[Settings]] = {
    "model": ModelSettings,
    "engine": EngineSettings,
    "rollout": RolloutSettings,
    "server": ServerSettings,
    "sharing": SharingSettings,
}

ALWAYS_ON = (
    "--enable-lora",
    "--enable-prompt-adapter",
    "--enable-auto-tool-choice",
    "--enable-prefix-caching",
    "--launch-kobold-api",
    "--uvloop",
    "--disable-frontend-multiprocessing",
)
"""Other servers' flags for what is always on here. They are accepted and have no effect."""

ADAPTER_FLAGS = ("--lora-modules", "--prompt-adapters")

PERMISSIONS: Mapping[str, str] = {"trust_remote_code": "trustRemoteCode", "allow_pickle": "allowPickle"}
"""The model's settings that only whoever starts the server may turn on, and their spelling in a manifest."""


def has_flag(field: FieldInfo) -> bool:
    return not field.is_required() and NoFlag() not in field.metadata


def flag_names(name: str, field: FieldInfo) -> list[str]:
    return [*(mark.name for mark in field.metadata if isinstance(mark, Flag)), f"--{name.replace('_', '-')}"]


def add_settings(parser: argparse.ArgumentParser) -> None:
    for section, settings in SECTIONS.items():
        group = parser.add_argument_group(f"spec.{section}")
        for name, field in settings.model_fields.items():
            if has_flag(field):
                options = _argument_options(field)
                options.update(dest=f"{section}.{field.alias}", default=argparse.SUPPRESS, help=_help(field))
                group.add_argument(*flag_names(name, field), **options)


def given_settings(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The settings whose flags were used, by section, spelled as in a manifest."""
    given: dict[str, dict[str, Any]] = {}
    for key, value in vars(arguments).items():
        section, dot, name = key.partition(".")
        if dot:
            given.setdefault(section, {})[name] = value
    return given | ({"adapters": _by_name(arguments.adapters)} if arguments.adapters else {})


def settings_from(given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Like `given_settings`, from values under their flags' names in snake_case. Raises SpecError."""
    known = {
        _snake_case(flag): (section, field)
        for section, settings in SECTIONS.items()
        for name, field in settings.model_fields.items()
        if has_flag(field)
        for flag in flag_names(name, field)
    }
    found: dict[str, dict[str, Any]] = {}
    adapters = []
    for name, value in given.items():
        if value is None or _snake_case(name) in map(_snake_case, (*ALWAYS_ON, "--tokenizer-mode")):
            continue
        if _snake_case(name) in map(_snake_case, ADAPTER_FLAGS):
            adapters += value if isinstance(value, list) else [value]
            continue
        if _snake_case(name) not in known:
            hint = "".join(f" (did you mean {close}?)" for close in difflib.get_close_matches(name[:80], known, n=1))
            raise SpecError(f"{name[:80]} is not a setting that a model can be loaded with{hint}")
        section, field = known[_snake_case(name)]
        is_one_of_many = get_origin(field.annotation) is tuple and isinstance(value, str)
        found.setdefault(section, {})[str(field.alias)] = [value] if is_one_of_many else value
    try:
        return found | ({"adapters": _by_name(map(read_adapter, adapters))} if adapters else {})
    except argparse.ArgumentTypeError as error:
        raise SpecError(f"An adapter is not given properly: {error}") from None


def read_adapter(given: object) -> dict[str, Any]:
    """An entry of spec.adapters, from NAME=PATH or from vLLM's JSON. It is an argparse type."""
    if isinstance(given, str) and given.lstrip().startswith("{"):
        given = checked(dict[str, Any], is_json=True)(given)
    elif isinstance(given, str) and "=" in given:
        given = dict(zip(("name", "source"), given.split("=", 1), strict=True))
    if not isinstance(given, dict):
        raise argparse.ArgumentTypeError(f'{given!r:.200} is neither NAME=PATH nor {{"name": NAME, "path": PATH}}')
    # An adapter belongs to the model that it is given with, so vLLM's base_model_name is not needed.
    named = ((key, value) for key, value in given.items() if key != "base_model_name")
    fields = {"source" if key in ("path", "local_path") else key: value for key, value in named}
    checked(AdapterSettings)(fields)
    return fields


def _by_name(adapters: Iterable[dict[str, Any]]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for adapter in adapters:
        if named.setdefault(adapter["name"], adapter) is not adapter:
            raise SpecError(f"Two adapters have the name {adapter['name']}.")
    return named


def _snake_case(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def checked(annotation: Any, is_json: bool = False) -> Any:
    """An argparse type that validates as pydantic would, so that the error names the flag."""

    def convert(text: str) -> Any:
        try:
            value = json.loads(text) if is_json else text
            converted = TypeAdapter(annotation).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            where = "".join(f"{part}: " for part in problem["loc"])
            raise argparse.ArgumentTypeError(where + problem["msg"].removeprefix("Value error, ")) from None
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
        return value if is_json else converted

    return convert


PORT = checked(Annotated[int, Field(ge=0, le=65535)])


def _argument_options(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": "store_true"}
    if get_origin(field.annotation) is Literal:
        return {"choices": get_args(field.annotation)}
    if is_section(field.annotation):
        return {"type": checked(field.annotation, is_json=True), "metavar": "JSON"}
    if get_origin(field.annotation) is tuple:
        item = get_args(field.annotation)[0]
        if is_section(item):
            return {"action": "extend", "nargs": "+", "type": checked(item, is_json=True), "metavar": "JSON"}
        one, many = checked(item), checked(list[item], is_json=True)  # type: ignore[valid-type]
        # Other servers take a list as JSON.
        read = lambda text: many(text) if text.startswith("[") else [one(text)]  # noqa: E731
        return {"action": _ExtendWithLists, "nargs": "+", "type": read, "metavar": "NAME"}
    return {"type": checked(field.rebuild_annotation()), "metavar": "VALUE"}


def is_section(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


class _ExtendWithLists(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, lists: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest, ()), *(item for each in lists for item in each)])


def _help(field: FieldInfo) -> str:
    shown = " ".join(field.default) if isinstance(field.default, tuple) else field.default
    default = f" Default: {shown}." if shown and not is_section(field.annotation) else ""
    return f"{field.description}{default}".replace("%", "%%")
