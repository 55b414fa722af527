"""What the server shows on standard error: log lines, progress, and throughput under load."""

import asyncio
import logging
import math
import sys
import time
from collections.abc import Callable, Mapping

from rich import progress as bars
from rich.console import Console

from hotseat_engine.api.errors import size_text
from hotseat_engine.api.request import Stats
from hotseat_spec.logs import escape_logs, escaped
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
    """Shows each model's progress as a bar on a terminal, or as occasional log lines."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._bars: bars.Progress | None = None
        self._tasks: dict[str, bars.TaskID] = {}
        self._last_lines: dict[str, float] = {}

    def __call__(self, progress: Progress | None, model: str = "") -> None:
        """None ends the model's step. `model` is empty if the server has only one."""
        if progress is None:
            self._end(model)
            return
        title = f"{progress.step} {model}".strip()
        if self._console.is_terminal:
            self._draw(progress, model, title)
        # A model's small files come and go too quickly to be worth a line.
        elif progress.total_bytes >= 2**20:
            self._log(progress, model, title)

    def _end(self, model: str) -> None:
        self._last_lines.pop(model, None)
        if self._bars is not None and model in self._tasks:
            self._bars.remove_task(self._tasks.pop(model))
            if not self._tasks:
                self._bars.stop()
                self._bars = None

    def _draw(self, progress: Progress, model: str, title: str) -> None:
        if self._bars is None:
            self._bars = bars.Progress(
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(),
                bars.DownloadColumn(binary_units=True),
                bars.TransferSpeedColumn(),
                bars.TimeRemainingColumn(),
                console=self._console,
                transient=True,
            )
            self._bars.start()
        if model not in self._tasks:
            self._tasks[model] = self._bars.add_task(escaped(title))
        self._bars.update(self._tasks[model], completed=progress.done_bytes, total=progress.total_bytes, refresh=True)

    def _log(self, progress: Progress, model: str, title: str) -> None:
        due = time.monotonic() - self._last_lines.get(model, -math.inf) >= _PROGRESS_LINE_SECONDS
        if due or progress.done_bytes == progress.total_bytes:
            self._last_lines[model] = time.monotonic()
            logger.info("%s: %s of %s", title, size_text(progress.done_bytes), size_text(progress.total_bytes))


async def log_throughput(
    by_model: Callable[[], Mapping[str, Stats]], enabled: Callable[[], bool], seconds: float = STATS_SECONDS
) -> None:
    """Logs a line for each model and interval in which there was work. A server's only model has the empty name."""
    before, since = by_model(), time.monotonic()
    while True:
        await asyncio.sleep(seconds)
        now, elapsed = by_model(), time.monotonic() - since
        if enabled():
            for model, stats in now.items():
                _log_interval(model, before.get(model, Stats()), stats, elapsed)
        before, since = now, since + elapsed


def _log_interval(model: str, before: Stats, now: Stats, seconds: float) -> None:
    prompt, generated = now.prompt_tokens - before.prompt_tokens, now.generated_tokens - before.generated_tokens
    if prompt > 0 or generated > 0 or now.running:
        logger.info(
            "%s: %.1f prompt tokens/s (%.0f%% cached), %.1f output tokens/s; "
            "%d running, %d waiting; KV cache %.1f%% full",
            f"Throughput of {model}" if model else "Throughput",
            prompt / seconds,
            100 * (now.cached_tokens - before.cached_tokens) / max(prompt, 1),
            generated / seconds,
            now.running,
            now.waiting,
            100 * now.cache_usage,
        )
