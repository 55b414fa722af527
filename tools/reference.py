"""Prints docs/reference.md, from the settings and the command line's parser."""

import argparse
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from hotseat_server.arguments import make_parser
from hotseat_server.flags import SECTIONS, flag_names, has_flag, is_section
from hotseat_spec.base import Settings
from hotseat_spec.settings import AdapterSettings, Check, ModelServerSpec, SamplingDefaults

HEAD = """\
# Settings

<!-- Written by `make generate` from crds/hotseat_spec/settings.py. -->

A setting is a field of a ModelServer's `spec`, and most are also flags of `hotseat serve`. Times are seconds, or
written like `500ms`, `30s` and `5m`. Sizes are bytes, or written like `512Mi` and `2Gi`.
"""


def row(name: str, field: FieldInfo, in_server: bool) -> str:
    text = " ".join((field.description or "").split())
    if get_origin(field.annotation) is Literal:
        text += " One of " + ", ".join(f"`{value}`" for value in get_args(field.annotation)) + "."
    default = "required" if field.is_required() else ""
    if isinstance(field.default, int | float | str):
        default = f"`{field.default}`".replace("False", "false")
    elif isinstance(field.default, tuple):
        default = ", ".join(f"`{item}`" for item in field.default)
    flags = ", ".join(f"`{flag}`" for flag in flag_names(name, field)) if in_server and has_flag(field) else ""
    return f"| `{field.alias}` | {flags} | {default} | {text} |"


def table(title: str, settings: type[Settings]) -> str:
    fields = settings.model_fields
    if settings is ModelServerSpec:
        fields = {name: field for name, field in fields.items() if not is_section(field.annotation)}
    rows = [row(name, field, settings in SECTIONS.values()) for name, field in fields.items()]
    return "\n".join(
        [
            f"## {title}",
            "",
            str(settings.__doc__),
            "",
            "| Field | Flag | Default | Meaning |",
            "|---|---|---|---|",
            *rows,
            "",
        ]
    )


def process_flags() -> str:
    commands = next(action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    rows = [
        f"| {', '.join(f'`{flag}`' for flag in action.option_strings or ['MODEL'])} | {action.help} |"
        for action in commands.choices["serve"]._actions
        if "." not in action.dest and action.dest != "help"
    ]
    return "\n".join(["## Other arguments of `hotseat serve`", "", "| Argument | Meaning |", "|---|---|", *rows])


def main() -> None:
    print(HEAD)
    print(table("spec", ModelServerSpec))
    for name, field in ModelServerSpec.model_fields.items():
        if is_section(field.annotation):
            print(table(f"spec.{name}", field.annotation))
        if name == "model":
            print(table("spec.adapters[]", AdapterSettings))
        if name == "rollout":
            print(table("spec.rollout.checks[]", Check))
        if name == "server":
            print(table("spec.server.samplingDefaults", SamplingDefaults))
    print(process_flags())


if __name__ == "__main__":
    main()
