"""The command line's grammar, a module for each command. It imports nothing slow, so that `--help` is quick."""

import argparse
from importlib.metadata import version

from hotseat_server.cli.arguments import batch, check, serve


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hotseat", description="An LLM server that switches models as it runs.")
    parser.add_argument("--version", action="version", version=f"hotseat {version('hotseat')}")
    commands = parser.add_subparsers(dest="command", required=True)
    serve.add_arguments(commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False))
    batch.add_arguments(commands.add_parser("batch", help="run an OpenAI batch file", allow_abbrev=False))
    check.add_arguments(commands.add_parser("check", help="check manifests before applying them", allow_abbrev=False))
    return parser
