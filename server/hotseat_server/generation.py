"""The one path from prompts to tokens, which each API translates to and from."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from hotseat_engine.request import Delta, Sample, SamplingParams
from hotseat_server.errors import ApiError
from hotseat_server.metrics import Metrics
from hotseat_server.switching.served import Served


async def generate(
    served: Served, prompts: Sequence[tuple[list[int], SamplingParams]], metrics: Metrics, arrived: float
) -> AsyncGenerator[tuple[int, Delta, Sample], None]:
    """Each token with its prompt's index. `arrived` is by time.monotonic, and from before the request was held."""
    started: set[int] = set()
    async with aclosing(served.engine.generate(prompts)) as deltas:
        async for index, delta in deltas:
            if delta.sample is None:
                raise ApiError(500, "The model's output for this request is not a number.", code="model_error")
            if index not in started:
                started.add(index)
                metrics.count_first_token(time.monotonic() - arrived)
            if delta.finish_reason:
                metrics.count_finished(delta.finish_reason, time.monotonic() - arrived)
            yield index, delta, delta.sample
