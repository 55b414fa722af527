"""Declares the rerank dialect to the server."""

from hotseat_server.apis.common.dialect import Dialect, ErrorShape, Trial
from hotseat_server.apis.rerank.routes import rerank_routes
from hotseat_server.hosting.capabilities import Capability
from hotseat_spec.errors import rerank_error
from hotseat_spec.paths import RERANK_PATHS, SCORE_PATHS

RERANK = Dialect(
    name="rerank",
    title="Rerank API",
    version=2,
    base_path="",
    make_routers=lambda pipeline, needs_key: [rerank_routes(pipeline)],
    errors=ErrorShape(rerank_error, RERANK_PATHS + SCORE_PATHS),
    read_error=lambda body: str(body["message"]),
    trials=(
        Trial(Capability.RERANK, RERANK_PATHS[0], lambda text: [{"query": text, "documents": [text]}]),
        Trial(Capability.RERANK, SCORE_PATHS[0], lambda text: [{"queries": text, "documents": text}]),
    ),
    model_paths=RERANK_PATHS + SCORE_PATHS,
)
