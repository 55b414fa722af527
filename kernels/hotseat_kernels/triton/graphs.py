"""Records kernel calls as CUDA graphs."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphs:
    """All graphs share one memory pool, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Torch frees a pool with its last graph, so this reference keeps the pool alive.
        self._latest: torch.cuda.CUDAGraph | None = None
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def record(
        self, work: Callable[[], Tensor], can_capture: Callable[[], bool] = lambda: True
    ) -> tuple[Tensor, Callable[[], None]]:
        """`can_capture` is asked once the work has run. If it says no, a replay runs the work again."""
        self._stream.wait_stream(torch.cuda.current_stream())
        # This avoids `torch.cuda.graph`, which synchronizes the GPU and empties the allocator's cache each time.
        with torch.cuda.stream(self._stream):
            # A warm-up run comes first, since compiling and a library's first call with a shape cannot be captured.
            done = work()
            recording = self._capture(work, done) if can_capture() else None
        torch.cuda.current_stream().wait_stream(self._stream)

        def repeat() -> None:
            done.copy_(work())

        return recording or (done, repeat)

    def end_all(self) -> None:
        for graph in self._graphs:
            graph.reset()
        # The pool has gone with its last graph, and torch refuses to capture into it again.
        self._latest, self._pool = None, torch.cuda.graph_pool_handle()
        self._graphs.clear()

    def _capture(self, work: Callable[[], Tensor], done: Tensor) -> tuple[Tensor, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        # This makes cuBLAS take a workspace from our pool. Torch frees its usual one when any graph is destroyed.
        torch._C._cuda_clearCublasWorkspaces()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()
            torch._C._cuda_clearCublasWorkspaces()
        result.copy_(done)
        self._latest = graph
        self._graphs.add(graph)
        return result, graph.replay
