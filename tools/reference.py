"""Prints docs/reference.md, from the settings and the command line's parser."""

import argparse
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from hotseat_operator import cli as operator
from hotseat_server.cli.arguments import make_parser
from hotseat_server.terminal.flags import SECTIONS, flag_names, has_flag
from hotseat_spec.base import Settings
from hotseat_spec.checks import Check, CheckFunction, CheckMessage, ExpectedCall
from hotseat_spec.manifest import section_of
from hotseat_spec.settings import AdapterSettings, ModelEntry, ModelServerSpec, ModelSettings, SamplingDefaults

HEAD = """\
# Settings and commands

<!-- Written by `make generate` from crds/hotseat_spec/settings.py and the parsers. -->

A setting is a field of a ModelServer's `spec`, and most are also flags of `hotseat serve`. Times are seconds, or
written like `500ms`, `30s` and `5m`. Sizes are bytes, or written like `512Mi` and `2Gi`.
"""
COMMANDS = {
    "serve": "It takes the flags above, and these.",
    "batch": "It [runs a file of requests](batch.md), with the flags above for its model and engine, and these.",
    "check": "It [checks manifests](check.md) before they are applied.",
}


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
        fields = {name: field for name, field in fields.items() if not section_of(field.annotation)}
    if settings is ModelEntry:
        fields = {name: field for name, field in fields.items() if name not in ModelSettings.model_fields}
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


def arguments(title: str, parser: argparse.ArgumentParser, intro: str) -> str:
    """Those that are no settings."""
    rows = [
        f"| {', '.join(f'`{flag}`' for flag in action.option_strings or [action.metavar])} | {action.help} |"
        for action in parser._actions
        if "." not in action.dest and action.dest != "help" and action.help != argparse.SUPPRESS
    ]
    return "\n".join([f"## `{title}`", "", intro, "", "| Argument | Meaning |", "|---|---|", *rows, ""])


def main() -> None:
    print(HEAD)
    print(table("spec", ModelServerSpec))
    for name, field in ModelServerSpec.model_fields.items():
        if section := section_of(field.annotation):
            print(table(f"spec.{name}", section))
        if name == "model":
            print(table("spec.models[]", ModelEntry))
            print(table("spec.adapters[]", AdapterSettings))
        if name == "rollout":
            print(table("spec.rollout.checks[]", Check))
            print(table("spec.rollout.checks[].messages[]", CheckMessage))
            print(table("spec.rollout.checks[].tools[].function", CheckFunction))
            print(table("spec.rollout.checks[].expectCall", ExpectedCall))
        if name == "server":
            print(table("spec.server.samplingDefaults", SamplingDefaults))
    commands = next(action for action in make_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        print(arguments(f"hotseat {name}", parser, COMMANDS[name]))
    print(arguments("hotseat-operator", operator.make_parser(), "The [chart](chart.md) sets these."), end="")


if __name__ == "__main__":
    main()
