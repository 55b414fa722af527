"""A route's answer, in one form for routes in this process and for those of a remote server."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import httpx
import msgspec


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes
    """JSON on one line. Content that is not JSON is replaced by an error object that quotes its start."""
    is_json: bool
    request_id: str
    retry_after: str

    @classmethod
    def of(cls, response: httpx.Response) -> Self:
        status, headers = response.status_code, response.headers
        text, is_json = response.content.decode(errors="replace"), True
        try:
            body = msgspec.json.format(text, indent=-1).encode()
        except (ValueError, RecursionError):
            quote = {"message": " ".join(text[:300].split()) or f"Status {status}, with no body."}
            body, is_json = msgspec.json.encode({"error": quote}), False
        return cls(status, body, is_json, headers.get("x-request-id", ""), headers.get("retry-after", ""))

    @cached_property
    def error(self) -> dict[str, Any]:
        """OpenAI's error object. Some servers send it bare, without the `error` key around it."""
        with contextlib.suppress(ValueError):
            match msgspec.json.decode(self.body):
                case {"error": dict(found)} | dict(found):
                    return found
        return {}

    @property
    def message(self) -> str:
        return str(self.error.get("message") or self.body[:300].decode(errors="replace"))


class Unreachable(Exception):
    """No answer came."""

    def __init__(self, cause: str, was_connected: bool) -> None:
        super().__init__(cause)
        self.was_connected = was_connected


Send = Callable[[str, bytes], Awaitable[Answer]]
"""Posts a body to a route. Raises Unreachable."""
