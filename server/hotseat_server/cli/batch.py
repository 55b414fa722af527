"""`hotseat batch`, from its arguments to its exit code."""

import argparse
import contextlib
import functools
import os
import socket
import sys

from hotseat_engine.process.launcher import Launcher
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.job import run_job
from hotseat_server.batch.local import LocalServer
from hotseat_server.batch.output import Existing, open_output
from hotseat_server.batch.remote import RemoteServer
from hotseat_server.batch.sending import send_remaining
from hotseat_server.batch.source import Source
from hotseat_server.cli import setup
from hotseat_server.cli.arguments.batch import SERVER_CONCURRENCY
from hotseat_server.hosting import follow
from hotseat_server.terminal import console, flags
from hotseat_spec.logs import escaped

SUCCEEDED = 0
INCOMPLETE = 1
# Any crash gives 1, so this code differs: it tells a Kubernetes Job that another try would change nothing.
SOME_FAILED = 3


def run(arguments: argparse.Namespace, launcher: Launcher | None, metrics: socket.socket | None, stdout: int) -> int:
    """`launcher` is None with --server. `stdout` is the descriptor that `-o -` writes to. Raises SpecError."""
    console.set_up_logging("warning")
    existing: Existing = "resume" if arguments.resume else "overwrite" if arguments.overwrite else "refuse"
    try:
        send = functools.partial(
            send_remaining,
            routes=_local(arguments, launcher) if launcher else _remote(arguments),
            max_concurrency=arguments.max_concurrency,
            retry_timeout=arguments.retry_timeout,
            metrics_socket=metrics,
        )
        source, state = Source(arguments.input_file), arguments.state_dir or setup.state_root()
        with contextlib.closing(open_output(arguments.output_file, source, existing, state, stdout)) as output:
            return SOME_FAILED if run_job(source, output, send).failed else SUCCEEDED
    except BatchError as error:
        print(f"hotseat: {escaped(error)}", file=sys.stderr)
        return INCOMPLETE


def _local(arguments: argparse.Namespace, launcher: Launcher) -> LocalServer:
    if arguments.api_key is not None:
        raise BatchError("--api-key is for --server. With a model of its own, a batch opens no API.")
    overrides = flags.given_settings(arguments)
    setup.note_needless(arguments)
    if arguments.file:
        assignment = follow.read_manifest(arguments.file, overrides, has_keys=True)
    else:
        assignment = follow.from_flags(arguments.model or arguments.named_model or "", overrides)
    return LocalServer(launcher, assignment, arguments.enable_log_requests)


def _remote(arguments: argparse.Namespace) -> RemoteServer:
    given = [name for section in flags.given_settings(arguments).values() for name in section]
    if given:
        raise BatchError(f"With --server, settings are that server's own. Take out the flag for {given[0]}.")
    # OPENAI_API_KEY is not read, since that would hand OpenAI's key to whatever server --server names.
    key = (os.environ.get("HOTSEAT_API_KEY") or None) if arguments.api_key is None else arguments.api_key
    return RemoteServer(
        arguments.server, key=key, timeout=arguments.request_timeout, default_concurrency=SERVER_CONCURRENCY
    )
