"""The lines of the output. Users store them and --resume reads them, so docs/batch.md fixes their form."""

import msgspec

from hotseat_server.batch.answers import Answer
from hotseat_server.batch.requests import BatchRequest

START = b'{"id":"batch_req_'

# JSON allows these characters in a string, but Python's splitlines and some editors end a line there.
_LINE_SEPARATORS = tuple((chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029))


class Response(msgspec.Struct):
    status_code: int
    request_id: str | None = None
    body: msgspec.Raw = msgspec.Raw(b"null")


class ResultError(msgspec.Struct):
    code: str
    message: str
    line: int


class Result(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Response | None
    error: ResultError | None

    def encode(self) -> bytes:
        line = msgspec.json.encode(self)
        for character, escape in _LINE_SEPARATORS:
            line = line.replace(character, escape)
        return line + b"\n"


class StoredResult(msgspec.Struct):
    """The fields that --resume needs from a line of the output, which OpenAI or vLLM may have written."""

    id: str
    custom_id: str | None
    response: Response | None
    error: object = None

    @property
    def has_failed(self) -> bool:
        return self.error is not None or self.response is None or self.response.status_code != 200


def refused(request: BatchRequest) -> Result:
    return Result(request.id, request.custom_id, None, _failure(request, str(request.code), request.problem))


def answered(request: BatchRequest, answer: Answer) -> Result:
    failure = None
    if answer.status != 200:
        code = answer.error.get("code")
        usual = "invalid_request" if answer.status < 500 else "server_error"
        failure = _failure(request, code if isinstance(code, str) else usual, answer.message)
    response = Response(answer.status, answer.headers.get("x-request-id", ""), msgspec.Raw(answer.body))
    return Result(request.id, request.custom_id, response, failure)


def _failure(request: BatchRequest, code: str, problem: str) -> ResultError:
    return ResultError(code, f"{request.place.capitalize()}: {problem}", request.line)
