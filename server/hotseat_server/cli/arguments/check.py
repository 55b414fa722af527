"""The arguments of `hotseat check`."""

import argparse
from pathlib import Path

from hotseat_server.check.gpus import GPU_GIBIBYTES, read_gpu
from hotseat_server.terminal import flags
from hotseat_spec.base import Bytes


def add_arguments(check: argparse.ArgumentParser) -> None:
    check.description = (
        "Validate each ModelServer, and say from its model's config and file headers whether that is supported, how "
        "much memory it needs and how much context fits. It downloads no weights and needs no GPU."
    )
    check.epilog = (
        "Exit code: 0 all is well, 1 something would fail, 2 bad arguments, 3 something cannot be seen from here, "
        "4 a source cannot be reached or refuses access."
    )
    check.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="A file of manifests, a folder of them, or - for stdin."
    )
    check.add_argument("--offline", action="store_true", help="Check only the manifests, and read no model.")
    check.add_argument(
        "--gpu",
        dest="gpus",
        action="append",
        default=[],
        type=read_gpu,
        metavar="GPU",
        help=f"The GPU of ModelServers that ask for any: a size such as 24Gi, or one of {', '.join(GPU_GIBIBYTES)}. "
        "If it is given more than once, they must fit each.",
    )
    check.add_argument(
        "--memory-limit",
        type=flags.checked(Bytes),
        metavar="SIZE",
        help="The host memory of ModelServers that have no resources.limits.memory.",
    )
    check.add_argument(
        "--local",
        dest="copies",
        action="append",
        default=[],
        type=_read_copy,
        metavar="SOURCE=FOLDER",
        help="Read a source, and those below it, from a copy on this machine, as in pvc://models=./models.",
    )
    check.add_argument(
        "--trust-remote-code",
        action="store_true",
        help="Run a model's own Python code here, if its manifest sets model.trustRemoteCode and it needs that.",
    )


def _read_copy(text: str) -> tuple[str, Path]:
    source, _, folder = text.partition("=")
    if not source or not folder:
        raise argparse.ArgumentTypeError(f"{text} is not written as SOURCE=FOLDER")
    if not Path(folder).expanduser().is_dir():
        raise argparse.ArgumentTypeError(f"{folder} is not a folder")
    return source.rstrip("/"), Path(folder).expanduser().absolute()
