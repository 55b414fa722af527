"""What servers and routers must agree on about a request's path, headers and body."""

import hashlib

# A prompt of a million token ids fits.
MAX_BODY_BYTES = 8 << 20
BODY_SECONDS = 60
"""The longest that each next KiB of an upload may take."""

ROUTER_HEADER = "x-hotseat-router"
"""A router sends this when it polls a server's status port."""
CLIENT_HEADER = "x-hotseat-client"
"""The address of the client whose request a router passes on."""
ERROR_HEADER = "x-hotseat-error"
"""The code of the error that a server answers with. Not every API's body has a place for it."""
DIED_TWICE = "engine_died_twice"
"""The error code after a second death. The status is 500 for the request that is blamed, and otherwise 503."""
PINGS_HEADER = "x-hotseat-pings"
"""A router pings this request's client. So the server sends no ping before its first event, and a refusal still has
its status and can be tried on another server."""

# This is well within the idle timeouts of proxies, and long enough for most errors to come with their own status.
PING_SECONDS = 10
PING_EVENT = b'event: ping\ndata: {"type":"ping"}\n\n'

PAGE_PREFIX = "/page/"
"""The web page's files, and the facts that it polls, are under this path. They need no key."""
KEYLESS_PATHS = (
    *("/health", "/ready", "/metrics"),
    *("/", "/version", "/.well-known/serviceinfo", "/docs", "/redoc", "/openapi.json"),
)


def replica_tag(hostname: str) -> str:
    """The id of a stored response or item has this right after its last underscore, so a router can find its pod."""
    return hashlib.sha256(hostname.encode()).hexdigest()[:8]


def kobold_paths(*paths: str) -> tuple[str, ...]:
    return tuple(f"/api/{version}/{path}" for version in ("v1", "latest") for path in paths)


KOBOLD_KEYLESS_PATHS = (
    *kobold_paths("model", "info/version", "config/max_length", "config/max_context_length"),
    *(f"/api/extra/{path}" for path in ("version", "true_max_context_length", "preloadstory")),
)
"""KoboldAI Lite calls these before it knows that it needs a key."""

KOBOLD_GENERATE_PATHS = (*kobold_paths("generate"), "/api/extra/generate/stream")
RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")
SCORE_PATHS = ("/v1/score", "/score")
OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), "chat"),
    **dict.fromkeys(("/v1/completions", *KOBOLD_GENERATE_PATHS), "text_completion"),
    "/v1/embeddings": "embeddings",
    **dict.fromkeys(RERANK_PATHS + SCORE_PATHS, "rerank"),
}
"""The routes that run a model, each with its gen_ai.operation.name in a trace."""
