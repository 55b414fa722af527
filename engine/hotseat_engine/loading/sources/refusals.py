"""What the hub and S3 have in common when they refuse: how they are quoted, and the waits that they ask for."""

import email.utils
import hashlib
import math
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from hotseat_engine.api.errors import ModelError, Reason

# A mistaken header must not keep a server from its source for days.
_MAX_WAIT_SECONDS = 3600
_MAX_QUOTE_CHARACTERS = 300
# These are a hub token, a header with any token, a URL's password, and a URL's query, which may be a signature.
_SECRETS = re.compile(r"\bhf_[A-Za-z0-9_]{20,}|(?<=Bearer )\S+|(?<=://)[^/\s@]+(?=@)|(?<=\?)\w[\w-]*=\S+")


def quote(words: object, secrets: Iterable[str | None]) -> str:
    """A server's or a library's words as one short line, which is safe to show to whoever can read a status."""
    text = str(words)
    for secret in filter(None, secrets):
        text = text.replace(secret, "***")
    printable = "".join(each if each.isprintable() else " " for each in text[: 10 * _MAX_QUOTE_CHARACTERS])
    return " ".join(_SECRETS.sub("***", printable).split())[:_MAX_QUOTE_CHARACTERS].rstrip(".") or type(words).__name__


def retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date. 0 if it cannot be read."""
    if header.strip().isdecimal():
        return float(header)
    with suppress(ValueError, OverflowError):
        return max(email.utils.parsedate_to_datetime(header).timestamp() - time.time(), 0)
    return 0


class RateLimit:
    """Keeps a source's wait in a file, so that it also holds for another model, process or pod with the same cache."""

    def __init__(self, cache_root: Path, reason: Reason, *account: str | None) -> None:
        """`account` is whatever tells one limit from another, such as the endpoint and the token."""
        self._file = cache_root / "waits" / hashlib.sha256(repr(account).encode()).hexdigest()[:16]
        self._reason: Reason = reason

    def refusal(self, problem: str, seconds: float) -> ModelError:
        """The error for a source that is busy or down, and that may have asked for a wait."""
        if seconds <= 0:
            return ModelError(self._reason, problem)
        until = time.time() + min(seconds, _MAX_WAIT_SECONDS)
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(f"{until} {problem}")
        return self._error(problem, until)

    def check(self) -> None:
        """Raises the refusal again, unless its wait is over."""
        with suppress(OSError, ValueError):
            until, _, problem = self._file.read_text().partition(" ")
            if 0 < float(until) - time.time() <= _MAX_WAIT_SECONDS:
                raise self._error(problem, float(until))

    def _error(self, problem: str, until: float) -> ModelError:
        clock = time.strftime("%H:%M:%S", time.gmtime(math.ceil(until)))
        message = f"{problem} It asks for a wait, and is not asked again before {clock} UTC."
        return ModelError(self._reason, message, retry_after=until - time.time())
