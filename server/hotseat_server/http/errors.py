"""Turns any exception into the error that ends a request."""

import logging

from hotseat_engine.api.errors import ModelError, RequestError
from hotseat_engine.process.client import EngineGone
from hotseat_spec.errors import ApiError as ApiError
from hotseat_spec.errors import unknown_model as unknown_model

logger = logging.getLogger(__name__)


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
