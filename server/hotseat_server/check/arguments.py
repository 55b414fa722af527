"""The arguments of `hotseat check`."""

import argparse
from pathlib import Path


def add_arguments(check: argparse.ArgumentParser) -> None:
    check.add_argument("files", nargs="+", type=Path, metavar="FILE", help="A file of manifests.")
