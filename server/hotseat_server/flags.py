"""Command-line flags, made from the settings that a manifest has."""

import argparse
import json
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from hotseat_spec.base import Flag, NoFlag, Settings
from hotseat_spec.settings import EngineSettings, ModelSettings, RolloutSettings, ServerSettings

SECTIONS: Mapping[str, type[Settings]] = {
    "model": ModelSettings,
    "engine": EngineSettings,
    "rollout": RolloutSettings,
    "server": ServerSettings,
}


def has_flag(field: FieldInfo) -> bool:
    return not field.is_required() and NoFlag() not in field.metadata


def flag_names(name: str, field: FieldInfo) -> list[str]:
    return [*(mark.name for mark in field.metadata if isinstance(mark, Flag)), f"--{name.replace('_', '-')}"]


def add_settings(parser: argparse.ArgumentParser) -> None:
    for section, settings in SECTIONS.items():
        group = parser.add_argument_group(f"spec.{section}")
        for name, field in settings.model_fields.items():
            if has_flag(field):
                options = _reading(field)
                options.update(dest=f"{section}.{field.alias}", default=argparse.SUPPRESS, help=_help(field))
                group.add_argument(*flag_names(name, field), **options)


def given_settings(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The settings whose flags were used, by section, spelled as in a manifest."""
    given: dict[str, dict[str, Any]] = {}
    for key, value in vars(arguments).items():
        section, dot, name = key.partition(".")
        if dot:
            given.setdefault(section, {})[name] = value
    return given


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


def _reading(field: FieldInfo) -> dict[str, Any]:
    if field.annotation is bool:
        return {"action": "store_true"}
    if get_origin(field.annotation) is Literal:
        return {"choices": get_args(field.annotation)}
    if get_origin(field.annotation) is tuple:
        item = get_args(field.annotation)[0]
        is_json = isinstance(item, type) and issubclass(item, Settings)
        return {
            "action": "extend",
            "nargs": "+",
            "type": checked(item, is_json),
            "metavar": "JSON" if is_json else "NAME",
        }
    return {"type": checked(field.rebuild_annotation()), "metavar": "VALUE"}


def _help(field: FieldInfo) -> str:
    default = "" if field.default in (None, False, ()) else f" Default: {field.default}."
    return f"{field.description}{default}".replace("%", "%%")
