"""The error that ends a request, whichever API it came through."""

import logging
from collections.abc import Iterable

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.process.client import EngineGone

logger = logging.getLogger(__name__)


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


def unknown_model(name: str, valid: Iterable[str], param: str = "model") -> ApiError:
    message = f"The model {name[:200]!r} is not served here. Valid names: {', '.join(valid) or 'none'}."
    return ApiError(404, message, param, "model_not_found")


def as_api_error(error: Exception) -> ApiError:
    """What a client may know of any exception. The details of an unexpected one go only to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.param, error.code)
    if isinstance(error, ModelError):
        return ApiError(500, str(error), code="model_error")
    if isinstance(error, EngineGone):
        return ApiError(503, str(error), code="engine_gone")
    logger.error("A request failed", exc_info=error)
    return ApiError(500, "The server failed. Its log has the cause.")
