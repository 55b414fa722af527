# mypy: disable-error-code="import-untyped"
"""Tries Triton's kernels on the device at hand, and remembers which passed beside the compiled kernels."""

import dataclasses
import functools
import hashlib
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from hotseat_kernels.interface import Kernels

logger = logging.getLogger(__name__)

Probe = Callable[..., Iterator[Tensor]]

_MAX_ERROR = 0.05
"""As a share of a row's length. Rounding to bfloat16 gives about a tenth of this."""
_TIMED_RUNS = 4


class Trials:
    """Chooses the back end that runs an operation, once for each set of sizes, types and options."""

    def __init__(self, fallback: Kernels) -> None:
        self._fallback = fallback
        self._chosen: dict[Hashable, Kernels] = {}
        self.all_passed = True

    def choose(
        self,
        candidates: Mapping[str, Kernels],
        probe: Probe,
        arguments: tuple[object, ...],
        timed: Probe | None = None,
    ) -> Kernels:
        """A candidate that matches the fallback, or else the fallback. Of several, it is the fastest at `timed`.

        Only the first call with such arguments waits for the GPU.
        """
        key = (probe.__name__, _signature(arguments))
        if key not in self._chosen:
            cache = get_cache_manager(hashlib.sha256(repr((_setup(self._fallback.device), key)).encode()).hexdigest())
            name = next((name for name in candidates if cache.get_file(name)), None)
            if name is None and (name := self._best(candidates, probe, arguments, timed)):
                # A failure is not kept, so that every load warns of it.
                cache.put(repr(key), name)
            self._chosen[key] = self._fallback if name is None else candidates[name]
            self.all_passed &= name is not None
            # The engine is measuring how much memory a step needs.
            torch.cuda.empty_cache()
        return self._chosen[key]

    def _best(
        self, candidates: Mapping[str, Kernels], probe: Probe, arguments: tuple[object, ...], timed: Probe | None
    ) -> str | None:
        operation, passed = probe.__name__, []
        for name, kernels in candidates.items():
            if problem := self._problem(kernels, probe, arguments):
                logger.warning("The %s kernel for %s is not used, because %s.", name, operation, problem)
            else:
                passed.append(name)
        if not passed:
            logger.warning("PyTorch runs %s instead, with no CUDA graphs, which is much slower.", operation)
            return None
        if timed is None or len(passed) == 1:
            logger.info("The %s kernel for %s matches PyTorch.", passed[0], operation)
            return passed[0]
        seconds = {name: _seconds(timed(candidates[name], *arguments)) for name in passed}
        fastest = min(seconds, key=seconds.__getitem__)
        times = ", ".join(f"{name} {each * 1000:.2f} ms" for name, each in seconds.items())
        logger.info("The kernels for %s match PyTorch, and the %s one is fastest: %s.", operation, fastest, times)
        return fastest

    def _problem(self, kernels: Kernels, probe: Probe, arguments: tuple[object, ...]) -> str | None:
        found = probe(kernels, *arguments)
        for expected in probe(self._fallback, *arguments):
            try:
                actual = next(found)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton's compiler and its launcher share no type of error.
                return f"it cannot run here ({type(error).__name__}: {error})"
            if not (share := _relative_error(actual, expected)) <= _MAX_ERROR:
                return f"its result differs from PyTorch's by {share:.0%}"
        return None


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """That of the worst row. Where the weights make even PyTorch's result infinite or NaN, nothing is compared."""
    actual, expected = (torch.where(expected.isfinite(), each, 0).flatten(1).float() for each in (actual, expected))
    lengths, errors = (torch.linalg.vector_norm(each, dim=1) for each in (expected, actual - expected))
    # A row whose terms nearly cancel is held to the scale of the others.
    return float((errors / (lengths + lengths.mean() / 10 + 1e-20)).max())


def _seconds(runs: Iterator[Tensor]) -> float:
    """The best time of a few runs, each of which yields one tensor."""
    times = []
    for _ in range(_TIMED_RUNS):
        began = time.perf_counter()
        next(runs).sum().item()
        times.append(time.perf_counter() - began)
    return min(times)


def _signature(value: object) -> Hashable:
    """All that decides which binaries a call takes. A tensor's first dimension does not: it counts rows or blocks."""
    if isinstance(value, Tensor):
        return value.shape[1:], value.dtype
    if isinstance(value, tuple):
        return tuple(map(_signature, value))
    if dataclasses.is_dataclass(value):
        return tuple(_signature(getattr(value, name)) for name in value.__dataclass_fields__)
    return value


@functools.cache
def _setup(device: torch.device) -> tuple[str, ...]:
    """A trial holds for one kind of GPU, and for one version of the kernels and of the libraries."""
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return name, source.hexdigest(), triton.__version__, str(torch.__version__)
