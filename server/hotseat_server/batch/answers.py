"""A route's answer, in one form for routes in this process and for those of a remote server."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

import httpx
import msgspec


class Answer:
    """`body` is JSON on one line. Content that is not JSON is replaced by an error object that quotes its start."""

    def __init__(self, response: httpx.Response) -> None:
        self.status, self.headers = response.status_code, response.headers
        text = response.content.decode(errors="replace")
        try:
            self.body, self.is_json = msgspec.json.format(text, indent=-1).encode(), True
        except (ValueError, RecursionError):
            quote = {"message": " ".join(text[:300].split()) or f"Status {self.status}, with no body."}
            self.body, self.is_json = msgspec.json.encode({"error": quote}), False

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
