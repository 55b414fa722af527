"""Reads one request of a batch file. The routes, and not this module, validate its body."""

import difflib
import json
import re
from typing import Any, NamedTuple

from hotseat_server.apis.responses.routes import RESPONSES_PATH
from hotseat_server.batch.pieces import MAX_CHARACTERS, Piece
from hotseat_server.http.body import MAX_BODY_BYTES
from hotseat_spec.paths import RERANK_PATHS, SCORE_PATHS

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
URLS = (CHAT, RESPONSES_PATH, COMPLETIONS, EMBEDDINGS, *RERANK_PATHS, *SCORE_PATHS)

_SURROGATE = re.compile("[\ud800-\udfff]")


class BatchRequest(NamedTuple):
    """A row of the ledger."""

    line: int
    item: int | None
    custom_id: str | None = None
    url: str = ""
    model: str = ""
    """The name in its body, which is empty for none."""
    body: bytes = b""
    code: str | None = None
    """The error code of a request that cannot be sent. `problem` then says why."""
    problem: str = ""
    id: str = ""
    """The id of the request's result, which the ledger assigns."""

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f", item {self.item}" if self.item else "")


class _Refused(Exception):
    """The request cannot be sent. The arguments are an error code and a sentence."""


def read_request(piece: Piece) -> BatchRequest:
    request = BatchRequest(piece.line, piece.item)
    try:
        fields = _parse(piece)
        custom_id = fields.get("custom_id")
        if isinstance(custom_id, str) and custom_id and not _SURROGATE.search(custom_id):
            request = request._replace(custom_id=custom_id)
        _check_encoding(piece.text)
        if request.custom_id is None:
            raise _wrong(fields, "custom_id", "a string of one or more whole characters")
        return request._replace(url=_url(fields), body=_body(fields), model=_model(fields["body"]))
    except _Refused as refused:
        code, problem = refused.args
        # The raw text stands in for the body, so that refused requests get different ids.
        return request._replace(body=_encode(piece.text[:MAX_BODY_BYTES]), code=code, problem=_encode(problem).decode())


def encode_body(body: dict[str, Any]) -> bytes:
    return _encode(json.dumps(body, ensure_ascii=False, separators=(",", ":")))


def _parse(piece: Piece) -> dict[str, Any]:
    if len(piece.text) > MAX_CHARACTERS:
        raise _too_large()
    try:
        fields = json.loads(piece.text)
    except json.JSONDecodeError as error:
        _check_encoding(piece.text)
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        raise _Refused("invalid_json", f"It is not valid JSON: {problem}.") from None
    except (ValueError, RecursionError):
        raise _Refused("invalid_json", "It is nested too deeply, or has a number that is too long.") from None
    if not isinstance(fields, dict):
        raise _Refused("invalid_request", "A request must be a JSON object with custom_id, method, url and body.")
    return fields


def _check_encoding(text: str) -> None:
    if not text.isascii() and (found := _SURROGATE.search(text)):
        problem = f"Character {found.start() + 1} is not valid in the file's encoding. Save the file as UTF-8."
        raise _Refused("invalid_encoding", problem)


def _url(fields: dict[str, Any]) -> str:
    method, url = fields.get("method"), fields.get("url")
    if method is not None and str(method).upper() != "POST":
        raise _wrong(fields, "method", "POST")
    if url not in URLS:
        others = ", ".join((RERANK_PATHS[0], SCORE_PATHS[0], RESPONSES_PATH, CHAT))
        raise _wrong(fields, "url", f"{others}, {COMPLETIONS} or {EMBEDDINGS}", "invalid_url")
    return str(url)


def _body(fields: dict[str, Any]) -> bytes:
    body = fields.get("body")
    if not isinstance(body, dict):
        raise _wrong(fields, "body", "a JSON object")
    if body.get("stream") not in (None, False):
        raise _Refused("stream_not_supported", "A batch cannot stream. Take stream out of the body.")
    content = encode_body(body)
    # A server would refuse so large a body by hanging up, which looks like an outage.
    if len(content) > MAX_BODY_BYTES:
        raise _too_large()
    return content


def _model(body: dict[str, Any]) -> str:
    """A value that is no string names no model, and the route refuses it."""
    name = body.get("model")
    return _encode(name).decode() if isinstance(name, str) else ""


def _encode(text: str) -> bytes:
    """Writes a lone surrogate as its JSON escape, which is how any other client would send it."""
    return text.encode(errors="backslashreplace")


def _wrong(fields: dict[str, Any], name: str, expected: str, code: str = "invalid_request") -> _Refused:
    if name in fields:
        return _Refused(code, f"{name} must be {expected}, not {json.dumps(fields[name], ensure_ascii=False):.100}.")
    given = {key[:40].lower(): key[:40] for key in fields if key not in ("custom_id", "method", "url", "body")}
    hints = (f" Is {given[close]!r} meant to be that?" for close in difflib.get_close_matches(name, given, n=1))
    return _Refused(code, f"{name} is required.{''.join(hints)}")


def _too_large() -> _Refused:
    return _Refused("request_too_large", f"Its body is larger than {MAX_BODY_BYTES >> 20} MiB.")
