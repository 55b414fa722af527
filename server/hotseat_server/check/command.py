"""Checks each ModelServer in the files, and prints what it finds."""

import argparse


def run(arguments: argparse.Namespace) -> bool:
    raise NotImplementedError
