"""Starts the operator, whose libraries a plain install lacks."""

import importlib.util
import sys


def main() -> None:
    if not all(map(importlib.util.find_spec, ("aiohttp", "kopf", "kubernetes"))):
        sys.exit("hotseat-operator: Its libraries are missing. Install Hotseat with its extra, as hotseat[operator].")
    from hotseat_operator import cli

    cli.main()


if __name__ == "__main__":
    main()
