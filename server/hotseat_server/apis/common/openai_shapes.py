"""What OpenAI's two APIs for chats have in common."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from hotseat_server.http.body import parse_object
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json


def read_error(body: Json) -> str:
    return str(body["error"]["message"])


def parse_arguments(text: str) -> Json | str:
    """Templates want the object, and clients send its text. Invalid JSON stays as the model wrote it."""
    try:
        return parse_object(text.encode() or b"{}")
    except ApiError:
        return text


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else part for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, dict) else part
            raise ValueError(f"only parts of type text are supported, and one of type {kind!s:.40} has no text")
    return "\n".join(map(str, texts))


Text = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, Any]])]
"""A string, or a list of parts that all have text."""


def _refuse(value: object) -> None:
    if value:
        raise ValueError("is not supported, and to ignore it would give a wrong answer")


Unsupported = Annotated[Any, AfterValidator(_refuse), Field(description="Not supported.")]
