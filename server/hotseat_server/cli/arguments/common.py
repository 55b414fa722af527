"""The arguments of every command that loads a model."""

import argparse
from pathlib import Path

from hotseat_server.terminal import flags
from hotseat_spec.base import Bytes


def add_loading(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--cache-dir",
        type=lambda text: Path(text).absolute(),
        metavar="FOLDER",
        help="Keep downloads here, within cache.size. Without it, hub models go to the Hugging Face cache, which is "
        "not bounded, and S3 models to ~/.cache/hotseat.",
    )
    command.add_argument("--require-gpu", action="store_true", help="Fail if the device is auto and no GPU is usable.")
    command.add_argument(
        "--memory-limit", type=flags.checked(Bytes), metavar="SIZE", help="Plan for no more host memory than this."
    )
    command.add_argument(
        *flags.ADAPTER_FLAGS,
        dest="adapters",
        action="extend",
        nargs="+",
        default=[],
        type=flags.read_adapter,
        metavar="NAME=PATH",
        help='LoRA adapters and soft prompts for MODEL, each from any source. Also as {"name": NAME, "path": PATH}.',
    )


def add_compatibility(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("from other servers' command lines")
    group.add_argument("--tokenizer-mode", metavar="MODE", help="Accepted. The fast tokenizer is always used.")
    group.add_argument(
        *flags.ALWAYS_ON, action=_AppendFlagName, nargs=0, dest="needless", default=[], help="Accepted, with a notice."
    )


class _AppendFlagName(argparse.Action):
    def __call__(self, parser: object, namespace: argparse.Namespace, values: object, flag: str | None = None) -> None:
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), flag])
