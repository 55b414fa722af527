"""What OpenAI's two APIs for chats have in common."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from hotseat_server.http.body import parse_object
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def read_error(body: Json) -> str:
    return str(body["error"]["message"])


def parse_arguments(text: str) -> Json | str:
    """Templates want the object, and clients send its text. Invalid JSON stays as the model wrote it."""
    try:
        return parse_object(text.encode() or b"{}")
    except ApiError:
        return text


def _refuse(value: object) -> None:
    if value:
        raise ValueError("is not supported, and to ignore it would give a wrong answer")


Unsupported = Annotated[Any, AfterValidator(_refuse), Field(description="Not supported.")]
