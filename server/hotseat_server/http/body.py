"""Reads a request's body, up to a limit. Unknown fields are ignored, and null means absent."""

import asyncio
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Self, TypeVar

import pydantic_core
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, model_validator
from starlette.requests import Request

from hotseat_server.http.errors import ApiError
from hotseat_server.http.record import RequestRecord
from hotseat_server.http.timeouts import AwakeTimeout
from hotseat_server.http.turns import FairSemaphore
from hotseat_spec.paths import BODY_SECONDS
from hotseat_spec.paths import MAX_BODY_BYTES as MAX_BODY_BYTES

# A larger body is checked on a thread.
SMALL_BODY_BYTES = 32 << 10
# The parser holds the GIL, for up to half a second. So the largest bodies share one thread, which rests after each to
# give the event loop some turns.
_LARGE_BODY_BYTES = 256 << 10
_LARGE_BODY_THREAD = ThreadPoolExecutor(1)
# Bodies wait here, where clients take turns, and not in an executor's queue.
_MEDIUM_BODY_TURNS, _LARGE_BODY_TURNS = FairSemaphore(4), FairSemaphore(1)
_MAX_BRACKETS = 500_000
_LONE_SURROGATE = re.compile(rb"\\u(?:d[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f]..)", re.IGNORECASE)

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that reports only its first bad item, since a million errors would take long to format."""


def aliased(*names: str, default: Any = None) -> Any:
    """A field that clients send under any of several names."""
    return Field(default, validation_alias=AliasChoices(*names))


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"The request's body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    # Only a client that sends `Expect: 100-continue` reads an answer before it has sent the whole body.
    if "expect" in request.headers and int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body, parts = bytearray(), request.stream()
    while len(body) <= MAX_BODY_BYTES:
        goal = min(len(body) + 1024, MAX_BODY_BYTES + 1)
        try:
            async with AwakeTimeout(BODY_SECONDS):
                while len(body) < goal:
                    if (part := await anext(parts, None)) is None:
                        return bytes(body)
                    body += part
        except TimeoutError:
            raise ApiError(408, f"Less than 1 KiB of the request's body arrived in {BODY_SECONDS} s.") from None
    raise too_large


def parse_object(content: bytes) -> dict[str, Any]:
    # The parser holds the GIL, and lists and objects take most of its time.
    if content.count(b"[") + content.count(b"{") > _MAX_BRACKETS:
        raise ApiError(413, f"The request's body has over {_MAX_BRACKETS} opening brackets.")
    # JavaScript can cut a string in the middle of an emoji, and then writes the lone surrogate as an escape.
    if b"\\ud" in content or b"\\uD" in content:
        # An escaped backslash is first spelled otherwise, so that it is not taken for the start of an escape.
        content = _LONE_SURROGATE.sub(rb"\\ufffd", content.replace(rb"\\", rb"\u005c"))
    try:
        data = pydantic_core.from_json(content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The request's body must be a JSON object, but {error}.") from None
    if not isinstance(data, dict):
        raise ApiError(400, "The request's body must be a JSON object.")
    return data


class Fields(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class Body(Fields):
    _given: frozenset[str] = PrivateAttr(frozenset())
    _size: int = PrivateAttr(0)

    @property
    def size(self) -> int:
        """The length in bytes of the body as it was sent."""
        return self._size

    @classmethod
    async def read(cls, request: Request) -> Self:
        content = await read_body(request)
        if len(content) < SMALL_BODY_BYTES:
            return cls.parse(content)
        client = RequestRecord.of(request.scope).client
        if len(content) < _LARGE_BODY_BYTES:
            async with _MEDIUM_BODY_TURNS.held_by(client):
                return await asyncio.to_thread(cls.parse, content)
        async with _LARGE_BODY_TURNS.held_by(client):
            return await asyncio.wrap_future(_LARGE_BODY_THREAD.submit(cls._parse_and_rest, content))

    @classmethod
    def _parse_and_rest(cls, content: bytes) -> Self:
        started = time.thread_time()
        try:
            return cls.parse(content)
        finally:
            time.sleep((time.thread_time() - started) / 4)

    @classmethod
    def parse(cls, content: bytes) -> Self:
        data = parse_object(content)
        try:
            body = cls.model_validate(data)
        except ValidationError as error:
            raise _invalid(error) from None
        body._given = frozenset(key for key, value in data.items() if value is not None)
        body._size = len(content)
        return body

    def spelled(self, name: str) -> str:
        """The name under which the client gave a field."""
        field = type(self).model_fields.get(name)
        aliases = getattr(field and field.validation_alias, "choices", ())
        return next((str(alias) for alias in aliases if alias in self._given), name)

    @classmethod
    def openapi(cls) -> dict[str, Any]:
        """For a route's `openapi_extra`. `make_app` moves the definitions to where the references point."""
        schema = cls.model_json_schema(ref_template="#/components/schemas/{model}")
        return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _invalid(error: ValidationError) -> ApiError:
    problems = error.errors(include_input=False)
    # Of a union's members, the one whose error lies deepest is the one that the client meant.
    problem = max(
        (each for each in problems if each["loc"][:1] == problems[0]["loc"][:1]), key=lambda each: len(each["loc"])
    )
    # For an object, pydantic's own message names a Python class.
    text = "must be an object" if problem["type"] == "model_type" else problem["msg"].removeprefix("Value error, ")
    # The location also names the members of unions, which are not fields.
    parts = [part for part in problem["loc"] if not re.fullmatch(r"str|int|bool|.*\[.*\]|[A-Z]\w+", str(part))]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in parts).removeprefix(".")
    return ApiError(400, f"{param} is required." if problem["type"] == "missing" else f"{param}: {text}.", param)
