"""One batch from start to end: read the input, subtract the stored results, send the rest, and report."""

import contextlib
import logging
import sqlite3
import sys
import time
from collections.abc import Awaitable, Callable, Iterator

from hotseat_server.batch import results
from hotseat_server.batch.dispatcher import Dispatcher
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.ledger import Ledger
from hotseat_server.batch.output import BatchOutput
from hotseat_server.batch.progress import Tally
from hotseat_server.batch.sending import run_until_signal
from hotseat_server.batch.source import Source
from hotseat_spec.logs import escaped

logger = logging.getLogger(__name__)


def run_job(source: Source, output: BatchOutput, send: Callable[[Ledger, Dispatcher], Awaitable[None]]) -> Tally:
    """Raises BatchError, or SystemExit after a signal. Bad files are refused before a model loads."""
    try:
        with contextlib.closing(Ledger()) as ledger:
            tally = _fill_ledger(source, output, ledger)
            with _reporting(output, tally):
                dispatcher = Dispatcher(output, tally)
                if ledger.needs_model():
                    run_until_signal(send(ledger, dispatcher))
                else:
                    for request in ledger.remaining():
                        dispatcher.write(results.refused(request))
                output.finish()
            return tally
    except sqlite3.OperationalError as error:
        raise BatchError(f"The requests cannot be kept in a temporary file: {error}. Set TMPDIR.") from None


def _fill_ledger(source: Source, output: BatchOutput, ledger: Ledger) -> Tally:
    for request in source.requests():
        ledger.add(request)
    if ledger.size == 0:
        # Most likely the program that writes the input has failed, and success would hide that.
        raise BatchError(f"There is no request in {source}.")
    tally = Tally(ledger.size)
    for number, result in output.stored_results():
        outcome = ledger.mark_done(result.id, result.custom_id)
        if outcome != "marked":
            which = "" if result.custom_id is None else f" (custom_id {result.custom_id!r:.100})"
            why = "an earlier line answers too" if outcome == "repeated" else f"is not in {source}, or has changed"
            problem = f"Line {number} of {output}{which} answers a request that {why}."
            raise BatchError(f"{problem} Delete that line, or give another output if this is another batch.")
        tally.count(result.has_failed)
    if tally.done:
        logger.info("Resuming: %d of %d requests have a result in %s", tally.done, tally.total, output)
    return tally


@contextlib.contextmanager
def _reporting(output: BatchOutput, tally: Tally) -> Iterator[None]:
    """However the batch ends, its last line says how much was done and where the results are."""
    began = time.monotonic()
    try:
        yield
    except BatchError as error:
        raise BatchError(f"{error}{_what_is_left(output, tally)}") from None
    except SystemExit:
        print(f"hotseat: Stopped by a signal.{escaped(_what_is_left(output, tally))}", file=sys.stderr)
        raise
    level, seconds = logging.WARNING if tally.failed else logging.INFO, time.monotonic() - began
    logger.log(level, "%s. This run took %.1f s. The results are in %s", tally, seconds, output)


def _what_is_left(output: BatchOutput, tally: Tally) -> str:
    if tally.done == 0:
        return ""
    rest = ", and --resume does the rest" if tally.done < tally.total else ""
    return f" {tally}." + (f" The results are kept in {output}{rest}." if output.can_resume else "")
