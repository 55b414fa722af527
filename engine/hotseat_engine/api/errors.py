"""The two kinds of error that are the user's to fix. Their messages are shown as they are."""

import math
from typing import Literal

Reason = Literal[
    "ModelNotFound",
    "AccessDenied",
    "HubUnreachable",
    "StorageUnreachable",
    "DiskFull",
    "FileSystemError",
    "BadConfig",
    "UnsupportedModel",
    "BadTokenizer",
    "BadWeights",
    "BadAdapter",
    "EmbeddingChanged",
    "DeviceUnavailable",
    "OutOfMemory",
    "CheckFailed",
    "Timeout",
    "Killed",
    "EngineFailed",
]


class ModelError(Exception):
    """A model cannot be served."""

    def __init__(self, reason: Reason, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.reason = reason
        self.retry_after = retry_after
        """The seconds for which the source has asked to be left alone."""

    @property
    def transient(self) -> bool:
        """Whether the same attempt may work later."""
        return self.reason in ("HubUnreachable", "StorageUnreachable")


class UntrustedCodeError(ModelError):
    """A model needs its own Python code, and model.trustRemoteCode is not set."""


class RequestError(ValueError):
    """One request cannot be run."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ChatTemplateError(RequestError):
    """A chat template failed by itself, and not by refusing the messages with `raise_exception`."""


def one_line(error: BaseException) -> str:
    """Another library's error as one short line, to be quoted in one of our messages."""
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__


def size_text(size: float) -> str:
    if 0 < size < 2**20:
        return f"{size / 2**10:.0f} KiB"
    return f"{size / 2**30:.1f} GiB" if abs(size) >= 2**30 else f"{size / 2**20:.0f} MiB"


def need_text(size: float) -> str:
    """A required size, rounded up so that providing the amount shown is enough."""
    step = 2**30 / 10 if size >= 2**30 else 2**20
    return size_text(math.ceil(size / step) * step)
