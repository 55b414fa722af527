"""Finds in a body what decides where it goes: its model and its conversation. Judging the body is left to the pod."""

import asyncio
import itertools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pydantic_core

_FIELDS = ("model", "prompt_cache_key", "genkey", "previous_response_id", "stream")
_SESSION_HEADERS = ("x-claude-code-session-id", "x-session-id", "session-id", "session_id", "x-session-affinity")
# Parsing holds the event loop, and can take thirty times a body's memory. So only this much of a body is parsed.
_HEAD_BYTES = 128 << 10
_SCAN_BYTES = 64 << 10
_MAX_FIELD_BYTES = 4096
# The largest body takes 128 steps, and one more for each nested field that has one of the names.
_MAX_SCAN_STEPS = 20_000
_FIELD = re.compile(rb'"(%b)"\s{0,64}:\s{0,64}("(?:[^"\\]|\\.){0,1024}"|true)' % "|".join(_FIELDS).encode())
_REFERENCE = re.compile(rb'"item_reference"')
_REFERENCE_ITEM = re.compile(rb'\{[^{}]*"item_reference"[^{}]*\}')
_MAX_ITEM_BYTES, _MAX_REFERENCES_TRIED = 512, 16
# Claude Code starts its system prompt with this line, which differs in each request.
_BILLING_HEADER = "x-anthropic-billing-header"
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r]{1,200}\r\n){0,4}\r\n([^\r]{1,1024})\r\n')
# A later turn's prompt is taken to have grown by at most _MAX_MARKS * _MARK_BYTES.
_MARK_BYTES, _MAX_MARKS = 16, 512
_MAX_PROMPT_LENGTH = 64 << 10


class Stored(NamedTuple):
    """A response or an item that a pod has stored."""

    id: str
    param: str | None
    """The field of the request that names it, or None if the path does."""


async def read_fields(content: memoryview, headers: Mapping[str, str]) -> dict[str, Any]:
    """The fields in the body's head, and those that decide its way wherever they are."""
    if headers.get("content-type", "").startswith("multipart/") and (match := _FORM_MODEL.search(content)):
        return {"model": match[1].decode(errors="replace")}
    if headers.get("content-encoding") in ("gzip", "deflate"):
        try:
            return _parse(zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content[:_HEAD_BYTES], _HEAD_BYTES))
        except zlib.error:
            return {}
    fields = _parse(bytes(content[:_HEAD_BYTES]))
    # A body that does not parse here may still do so in the server, which mends lone surrogates.
    if len(content) > _HEAD_BYTES or (content and not fields):
        for found in itertools.islice(_scan(content), _MAX_SCAN_STEPS):
            fields |= found
            await asyncio.sleep(0)
    return fields


def _parse(text: bytes) -> dict[str, Any]:
    try:
        text = text.removeprefix(b"\xef\xbb\xbf")
        data = pydantic_core.from_json(text, allow_partial="trailing-strings", cache_strings="keys")
    except ValueError:
        return {}
    return data if isinstance(data, dict) else {}


def _scan(content: memoryview) -> Iterator[dict[str, Any]]:
    """Goes through the JSON in short steps, and yields after each the top-level field that it has reached, if any."""
    start, depth, is_in_string = 0, 0, False
    while start < len(content):
        match = _FIELD.search(content, start + 1, start + _SCAN_BYTES + _MAX_FIELD_BYTES)
        end = match.start() if match else start + _SCAN_BYTES
        piece = bytes(content[start:end]).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = piece.split(b'"')
        outside = b"".join(parts[is_in_string::2])
        depth += outside.count(b"{") + outside.count(b"[") - outside.count(b"}") - outside.count(b"]")
        is_in_string ^= len(parts) % 2 == 0
        # A backslash at the end escapes the byte that follows.
        start = end + piece.endswith(b"\\")
        yield _parse(b"{%b}" % match[0]) if match and depth == 1 and not is_in_string else {}


def text_field(fields: Mapping[str, Any], name: str) -> str | None:
    """It is cut, since it may be kept for longer than the body."""
    return value[:_MAX_FIELD_BYTES] if isinstance(value := fields.get(name), str) and value else None


def find_stored(fields: Mapping[str, Any], content: memoryview) -> Stored | None:
    """What a request to the Responses API continues."""
    if previous := text_field(fields, "previous_response_id"):
        return Stored(previous, "previous_response_id")
    items = given if isinstance(given := fields.get("input"), list) else []
    if len(content) > _HEAD_BYTES:
        # The head may end inside its last item.
        items = [*items[:-1], *_references(content)]
    for item in items:
        if isinstance(item, dict) and (name := text_field(item, "id")):
            is_bare = not item.get("type") and item.keys().isdisjoint(("role", "content"))
            if is_bare or item.get("type") == "item_reference":
                return Stored(name, "input")
    return None


def _references(content: memoryview) -> Iterator[dict[str, Any]]:
    """The first references in a body that is too large to parse. A string's quotes are escaped, and cannot match."""
    for word in itertools.islice(_REFERENCE.finditer(content), _MAX_REFERENCES_TRIED):
        if item := _REFERENCE_ITEM.search(
            content, max(word.start() - _MAX_ITEM_BYTES, 0), word.end() + _MAX_ITEM_BYTES
        ):
            yield _parse(item[0])


def conversation_marks(fields: Mapping[str, Any], headers: Mapping[str, str]) -> list[int]:
    """What `Balancer.choose` knows a conversation by. Every router finds the same."""
    if session := text_field(fields, "prompt_cache_key") or next(filter(None, map(headers.get, _SESSION_HEADERS)), ""):
        return [_mark(_encoded(session))]
    turns = fields.get("messages", fields.get("input"))
    if isinstance(turns, list) and turns and isinstance(turns[0], dict):
        return [_mark(_encoded(_opening(fields, turns)))]
    # The input of an embedding is no conversation, and has none of these fields.
    if isinstance(turns, str) and not fields.keys().isdisjoint(
        ("instructions", "max_output_tokens", "stream", "store")
    ):
        return [_mark(_encoded(_opening(fields, [{"role": "user", "content": turns}])))]
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and prompt:
        prompt = prompt[0] if isinstance(prompt[0], str) else str(prompt).rstrip("]")
    if isinstance(prompt, str):
        return _prompt_marks(_encoded(((text_field(fields, "memory") or "") + prompt)[:_MAX_PROMPT_LENGTH]))
    return []


def _opening(fields: Mapping[str, Any], turns: list[Any]) -> str:
    """All that comes before the first answer to a user. Each later turn repeats it, and other chats differ in it."""
    texts, has_user = [_text(fields.get("system") or fields.get("instructions"))], False
    for turn in turns:
        role = turn.get("role") if isinstance(turn, dict) else None
        if has_user and role not in ("user", "system", "developer"):
            break
        has_user |= role == "user"
        texts.append(_text(turn.get("content")) if role else "")
    return "\n".join(texts)


def _text(content: object) -> str:
    """Clients give one message now as a string and now in parts, and move their marks for caching from part to part."""
    if isinstance(content, list):
        parts = (str(part.get("text") or part.get("image_url") or "") for part in content if isinstance(part, dict))
        return "".join(map(_text, parts))
    if not isinstance(content, str):
        return ""
    return content.partition("\n")[2] if content.startswith(_BILLING_HEADER) else content


def _prompt_marks(prompt: bytes) -> list[int]:
    """A plain prompt does not show where its first turn ended, so these are its prefixes, with the longest first.

    Only the longest is remembered. So a prompt finds the earlier one that it continues, and not those that merely begin
    as it does.
    """
    last = len(prompt) - len(prompt) % _MARK_BYTES
    first = max(last - _MARK_BYTES * _MAX_MARKS, 0)
    marks, checksum = [], zlib.crc32(prompt[:first])
    for start in range(first, last, _MARK_BYTES):
        checksum = zlib.crc32(prompt[start : start + _MARK_BYTES], checksum)
        marks.append((start + _MARK_BYTES) << 32 | checksum)
    return marks[::-1]


def _mark(text: bytes) -> int:
    return len(text) << 32 | zlib.crc32(text)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
