"""Records kernel calls as CUDA graphs."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graphs:
    """They share one pool of memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Torch ends a pool with its last graph.
        self._latest: torch.cuda.CUDAGraph | None = None

    def record(self, work: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which waits for the card and empties the allocator's cache each time.
        with torch.cuda.stream(self._stream):
            # Compiling, and a library's first call with a shape, cannot be captured.
            done = work()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()
            result.copy_(done)
        torch.cuda.current_stream().wait_stream(self._stream)
        self._latest = graph
        return result, graph.replay
