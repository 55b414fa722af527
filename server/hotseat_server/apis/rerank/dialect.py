"""Declares the rerank dialect to the server."""

from hotseat_server.apis.common.dialect import Dialect, ErrorShape, Trial
from hotseat_server.apis.rerank.routes import RERANK_PATHS, SCORE_PATHS, rerank_routes
from hotseat_server.hosting.capabilities import Capability
from hotseat_server.http.errors import ApiError
from hotseat_server.http.reply import Json


def _error_body(error: ApiError) -> Json:
    """Cohere's clients read the message at the top, and vLLM's read OpenAI's error object."""
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    message = {"message": str(error)}
    return {**message, "error": {**message, "type": kind, "param": error.param, "code": error.code}}


RERANK = Dialect(
    name="rerank",
    title="Rerank API",
    version=2,
    base_path="",
    make_routers=lambda pipeline, needs_key: [rerank_routes(pipeline)],
    errors=ErrorShape(_error_body, RERANK_PATHS + SCORE_PATHS),
    read_error=lambda body: str(body["message"]),
    trials=(
        Trial(Capability.RERANK, RERANK_PATHS[0], lambda text: [{"query": text, "documents": [text]}]),
        Trial(Capability.RERANK, SCORE_PATHS[0], lambda text: [{"queries": text, "documents": text}]),
    ),
    model_paths=RERANK_PATHS + SCORE_PATHS,
)
