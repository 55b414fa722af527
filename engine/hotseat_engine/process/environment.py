"""The environment of the processes that run a model."""

import os
import tempfile
from pathlib import Path

# Libraries that would start threads in the standby, or draw progress bars of their own.
_QUIET = (("OPENBLAS_NUM_THREADS", "1"), ("TOKENIZERS_PARALLELISM", "false"), ("HF_HUB_DISABLE_PROGRESS_BARS", "1"))
_COMPILERS = (("TRITON_CACHE_DIR", "triton"), ("TORCHINDUCTOR_CACHE_DIR", "inductor"))


class Environment:
    """Keeps compiled kernels beside the weights, so that a pod which starts on the same volume compiles nothing."""

    def __init__(self, kernels: Path) -> None:
        self._spare: tempfile.TemporaryDirectory[str] | None = None
        self.variables = os.environ | dict(_QUIET)
        for variable, name in _COMPILERS:
            if not self.variables.get(variable):
                self.variables[variable] = str(self._writable(kernels / name))

    def close(self) -> None:
        if self._spare is not None:
            self._spare.cleanup()

    def _writable(self, folder: Path) -> Path:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError:
            self._spare = self._spare or tempfile.TemporaryDirectory(prefix="hotseat-", ignore_cleanup_errors=True)
            return Path(self._spare.name, folder.name)
        return folder
