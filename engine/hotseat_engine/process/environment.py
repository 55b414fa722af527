"""The environment of the processes that run a model."""

import os
import tempfile
from pathlib import Path

# These stop libraries from starting threads, which would make the standby unsafe to fork, and drawing progress bars.
_QUIET = (("OPENBLAS_NUM_THREADS", "1"), ("TOKENIZERS_PARALLELISM", "false"), ("HF_HUB_DISABLE_PROGRESS_BARS", "1"))
_COMPILER_CACHES = (("TRITON_CACHE_DIR", "triton"), ("TORCHINDUCTOR_CACHE_DIR", "inductor"))


class Environment:
    """Keeps compiled kernels beside the weights, so that a pod which starts on the same volume compiles nothing."""

    def __init__(self, kernels: Path) -> None:
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self.variables = os.environ | dict(_QUIET)
        for variable, name in _COMPILER_CACHES:
            if not self.variables.get(variable):
                self.variables[variable] = str(self._writable(kernels / name))

    def close(self) -> None:
        if self._temporary is not None:
            self._temporary.cleanup()

    def _writable(self, folder: Path) -> Path:
        """The folder, or a temporary one if the volume is read-only."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            if self._temporary is None:
                self._temporary = tempfile.TemporaryDirectory(prefix="hotseat-", ignore_cleanup_errors=True)
            return Path(self._temporary.name, folder.name)
        return folder
