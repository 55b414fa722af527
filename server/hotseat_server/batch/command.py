"""One run of `hotseat batch`, from its arguments to its exit code. What can be refused is, before a model loads."""

import argparse
import contextlib
import logging
import os
import signal
import socket
import sqlite3
import sys
import time
from collections.abc import Callable

import uvloop

from hotseat_engine.process.launcher import Launcher
from hotseat_server.batch import results
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.job import Job
from hotseat_server.batch.ledger import Ledger
from hotseat_server.batch.local import Local
from hotseat_server.batch.output import Existing, Output, open_output
from hotseat_server.batch.progress import Tally
from hotseat_server.batch.remote import Remote
from hotseat_server.batch.runner import Runner
from hotseat_server.batch.source import Source
from hotseat_server.cli import setup
from hotseat_server.hosting import follow
from hotseat_server.terminal import console, flags

logger = logging.getLogger(__name__)

SUCCEEDED = 0
INCOMPLETE = 1
# Not 1, which any crash gives too: a Job must know that another try would change nothing.
SOME_FAILED = 3


def run(arguments: argparse.Namespace, launcher: Launcher | None, metrics: socket.socket | None, stdout: int) -> int:
    """There is a launcher unless there is a --server. `stdout` is the real one's descriptor. Raises SpecError."""
    console.set_up_logging("warning")
    existing: Existing = "resume" if arguments.resume else "overwrite" if arguments.overwrite else "refuse"
    try:
        routes = _local(arguments, launcher) if launcher else _remote(arguments)
        source, state = Source(arguments.input_file), arguments.state_dir or setup.state_root()
        with (
            contextlib.closing(open_output(arguments.output_file, source, existing, state, stdout)) as output,
            contextlib.closing(Ledger()) as ledger,
        ):
            tally = _take_stock(source, output, ledger)
            runner = Runner(output, tally)
            job = Job(arguments, ledger, runner, tally)

            def work() -> signal.Signals | None:
                if ledger.has_work():
                    return _run_job(job, routes, metrics)
                for request in ledger.left():
                    runner.write(results.refused(request))
                return None

            return _see_through(work, output, tally)
    except BatchError as error:
        print(f"hotseat: {error}", file=sys.stderr)
    except sqlite3.OperationalError as error:
        print(f"hotseat: The requests cannot be kept in a temporary file: {error}. Set TMPDIR.", file=sys.stderr)
    return INCOMPLETE


def _local(arguments: argparse.Namespace, launcher: Launcher) -> Local:
    if arguments.api_key is not None:
        raise BatchError("--api-key is for --server. With a model of its own, a batch opens no API.")
    overrides = flags.given_settings(arguments)
    setup.note_needless(arguments)
    if arguments.file:
        assignment = follow.read_manifest(arguments.file, overrides, has_keys=True)
    else:
        assignment = follow.from_flags(arguments.model or arguments.named_model or "", overrides)
    return Local(launcher, assignment, arguments.enable_log_requests)


def _remote(arguments: argparse.Namespace) -> Remote:
    given = [name for section in flags.given_settings(arguments).values() for name in section]
    if given:
        raise BatchError(f"With --server, settings are that server's own. Take out the flag for {given[0]}.")
    # OPENAI_API_KEY is not read, since that would hand it to whichever server this is.
    key = (os.environ.get("HOTSEAT_API_KEY") or None) if arguments.api_key is None else arguments.api_key
    return Remote(arguments.server, key, arguments.request_timeout)


def _take_stock(source: Source, output: Output, ledger: Ledger) -> Tally:
    for request in source.requests():
        ledger.add(request)
    if ledger.size == 0:
        # Most likely what was to write it failed, and success would hide that.
        raise BatchError(f"There is no request in {source}.")
    tally = Tally(ledger.size)
    for number, result in output.earlier():
        outcome = ledger.mark_done(result.id, result.custom_id)
        if outcome != "marked":
            which = "" if result.custom_id is None else f" (custom_id {result.custom_id!r:.100})"
            why = "an earlier line answers too" if outcome == "repeated" else f"is not in {source}, or has changed"
            problem = f"Line {number} of {output}{which} answers a request that {why}."
            raise BatchError(f"{problem} Delete that line, or give another output if this is another batch.")
        tally.count(result.has_failed)
    tally.earlier = tally.done
    if tally.earlier:
        logger.info("Resuming: %d of %d requests have a result in %s", tally.earlier, tally.total, output)
    return tally


def _run_job(job: Job, routes: Local | Remote, metrics: socket.socket | None) -> signal.Signals | None:
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        return uvloop.run(job.run(routes, metrics))
    finally:
        # The loop leaves the default ones, which process 1 of a container would ignore during the upload.
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _see_through(work: Callable[[], signal.Signals | None], output: Output, tally: Tally) -> int:
    """However it ends, the last line says what was done and where that is."""
    began = time.monotonic()
    try:
        if number := work():
            sys.exit(128 + number)
        output.finish()
    except BatchError as error:
        raise BatchError(f"{error}{_what_is_left(output, tally)}") from None
    except SystemExit:
        print(f"hotseat: Stopped by a signal.{_what_is_left(output, tally)}", file=sys.stderr)
        raise
    level, seconds = logging.WARNING if tally.failed else logging.INFO, time.monotonic() - began
    logger.log(level, "%s. This run took %.1f s. The results are in %s", tally, seconds, output)
    return SOME_FAILED if tally.failed else SUCCEEDED


def _what_is_left(output: Output, tally: Tally) -> str:
    if tally.done == 0:
        return ""
    rest = ", and --resume does the rest" if tally.done < tally.total else ""
    return f" {tally}." + (f" The results are kept in {output}{rest}." if output.can_resume else "")
