"""Reads a request's body, up to a limit."""

from starlette.requests import Request

from hotseat_server.errors import ApiError

# A prompt of a million token ids fits.
MAX_BODY_BYTES = 8 << 20


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request's body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    return bytes(body)
