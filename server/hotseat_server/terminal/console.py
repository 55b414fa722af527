"""What the server shows on standard error: log lines, progress, and throughput under load."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable

from rich import progress as bars
from rich.console import Console

from hotseat_engine.api.errors import size_text
from hotseat_engine.api.request import Stats
from hotseat_spec.logs import escape_logs
from hotseat_spec.server_status import Progress

logger = logging.getLogger(__name__)

_PROGRESS_LINE_SECONDS = 5
STATS_SECONDS = 10


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, because a progress bar replaces it with a stream that writes above the bar.
        try:
            print(record.getMessage() if hasattr(record, "bare") else self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)


def set_up_logging(uvicorn_level: str) -> None:
    escape_logs()
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[_Handler()]
    )
    for package in ("hotseat_server", "hotseat_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
    # uvicorn's trace level is not a standard logging level.
    logging.getLogger("uvicorn").setLevel(5 if uvicorn_level == "trace" else uvicorn_level.upper())


class ProgressDisplay:
    """Shows progress as a bar on a terminal, or as occasional log lines. A call with None ends the step."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._bar: bars.Progress | None = None
        self._last_line: float | None = None

    def __call__(self, progress: Progress | None) -> None:
        if progress is None:
            if self._bar is not None:
                self._bar.stop()
            self._bar = self._last_line = None
        elif self._console.is_terminal:
            self._draw(progress)
        # A model's small files come and go too quickly to be worth a line.
        elif progress.total_bytes >= 2**20:
            self._log(progress)

    def _draw(self, progress: Progress) -> None:
        if self._bar is None:
            columns = (bars.BarColumn(), bars.DownloadColumn(binary_units=True), bars.TransferSpeedColumn())
            self._bar = bars.Progress(
                progress.step, *columns, bars.TimeRemainingColumn(), console=self._console, transient=True
            )
            self._bar.add_task(progress.step)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=progress.done_bytes, total=progress.total_bytes, refresh=True)

    def _log(self, progress: Progress) -> None:
        due = self._last_line is None or time.monotonic() - self._last_line >= _PROGRESS_LINE_SECONDS
        if due or progress.done_bytes == progress.total_bytes:
            self._last_line = time.monotonic()
            logger.info("%s: %s of %s", progress.step, size_text(progress.done_bytes), size_text(progress.total_bytes))


async def log_throughput(
    totals: Callable[[], Stats], enabled: Callable[[], bool], seconds: float = STATS_SECONDS
) -> None:
    """Logs a line for each interval in which there was work."""
    before, since = totals(), time.monotonic()
    while True:
        await asyncio.sleep(seconds)
        now, elapsed = totals(), time.monotonic() - since
        prompt, generated = now.prompt_tokens - before.prompt_tokens, now.generated_tokens - before.generated_tokens
        if enabled() and (prompt or generated or now.running):
            cached = (now.cached_tokens - before.cached_tokens) / max(prompt, 1)
            logger.info(
                "Throughput: %.1f prompt tokens/s (%.0f%% cached), %.1f output tokens/s; "
                "%d running, %d waiting; KV cache %.1f%% full",
                prompt / elapsed,
                100 * cached,
                generated / elapsed,
                now.running,
                now.waiting,
                100 * now.cache_usage,
            )
        before, since = now, since + elapsed
