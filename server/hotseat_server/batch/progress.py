"""A batch's progress: its counts, shown as a bar on a terminal, as log lines and as metrics."""

import asyncio
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from rich import progress as bars
from rich.console import Console

from hotseat_server.terminal.console import STATS_SECONDS

logger = logging.getLogger(__name__)

_DRAW_SECONDS = 0.2


@dataclass(eq=False)
class Tally(Collector):
    total: int
    succeeded: int = 0
    failed: int = 0
    retries: int = 0

    @property
    def done(self) -> int:
        return self.succeeded + self.failed

    def count(self, has_failed: bool) -> None:
        self.failed += has_failed
        self.succeeded += not has_failed

    def __str__(self) -> str:
        return f"{self.done} of {self.total} requests done: {self.succeeded} succeeded, {self.failed} failed"

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("hotseat_batch_requests", "Requests in the input.", self.total)
        results = CounterMetricFamily("hotseat_batch_results", "Lines in the output.", labels=["result"])
        results.add_metric(["succeeded"], self.succeeded)
        results.add_metric(["failed"], self.failed)
        yield results
        yield CounterMetricFamily("hotseat_batch_retries", "Times that a request was sent again.", self.retries)


async def draw_bar(tally: Tally, console: Console) -> NoReturn:
    columns = (bars.BarColumn(), bars.MofNCompleteColumn(), "{task.fields[failed]} failed", bars.TimeRemainingColumn())
    with bars.Progress("Requests", *columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=tally.total, completed=tally.done, failed=tally.failed)
        while True:
            bar.update(task, completed=tally.done, failed=tally.failed, refresh=True)
            await asyncio.sleep(_DRAW_SECONDS)


async def log_lines(tally: Tally, seconds: float = STATS_SECONDS) -> NoReturn:
    began, done_earlier = time.monotonic(), tally.done
    logger.info("%s", tally)
    while True:
        await asyncio.sleep(seconds)
        rate = (tally.done - done_earlier) / (time.monotonic() - began)
        left = f", about {timedelta(seconds=round((tally.total - tally.done) / rate))} to go" if rate else ""
        logger.info("%s; %.1f a second%s", tally, rate, left)
