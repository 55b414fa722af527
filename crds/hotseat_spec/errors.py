"""The error that ends a request, in a server or in a router, whichever API it came through."""

from collections.abc import Iterable
from typing import Any

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_KOBOLD_TYPES = {401: "unauthorized", 429: "service_unavailable", 503: "service_unavailable"}


class ApiError(Exception):
    """The message is shown to the client."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, *, should_retry: bool = True
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self._should_retry = should_retry

    @property
    def headers(self) -> dict[str, str]:
        if not self._should_retry:
            # Without this header, OpenAI's SDKs send a request again after any 5xx.
            return {"x-should-retry": "false"}
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "5"} if self.status in (429, 503) else {}


def openai_error(error: ApiError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def rerank_error(error: ApiError) -> dict[str, Any]:
    """Cohere's clients read the message at the top, and vLLM's read OpenAI's error object."""
    return {"message": str(error)} | openai_error(error)


def kobold_error(error: ApiError) -> dict[str, Any]:
    kind = _KOBOLD_TYPES.get(error.status, "bad_input" if error.status < 500 else "server_error")
    return {"detail": {"msg": str(error), "type": kind}}


def anthropic_type(error: ApiError) -> str:
    return _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")


def unknown_model(name: str, valid: Iterable[str], param: str = "model") -> ApiError:
    message = f"The model {name[:200]!r} is not served here. Valid names: {', '.join(valid) or 'none'}."
    return ApiError(404, message, param, "model_not_found")


def unauthorized(*, offers_key: bool) -> ApiError:
    problem = "The API key is not valid." if offers_key else "Send an API key, as `Authorization: Bearer KEY`."
    return ApiError(401, problem, code="invalid_api_key")
