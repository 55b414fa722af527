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

PAGE_PREFIX = "/page/"
"""The web page's files, and the facts that it polls, are under this path. They need no key."""
KEYLESS_PATHS = (
    *("/health", "/ready", "/metrics"),
    *("/", "/version", "/.well-known/serviceinfo", "/docs", "/redoc", "/openapi.json"),
)


def replica_tag(hostname: str) -> str:
    """The id of a stored response or item has this after its last underscore, so that any router can find its pod."""
    return hashlib.sha256(hostname.encode()).hexdigest()[:8]


def kobold_paths(*paths: str) -> tuple[str, ...]:
    return tuple(f"/api/{version}/{path}" for version in ("v1", "latest") for path in paths)


KOBOLD_KEYLESS_PATHS = (
    *kobold_paths("model", "info/version", "config/max_length", "config/max_context_length"),
    *(f"/api/extra/{path}" for path in ("version", "true_max_context_length", "preloadstory")),
)
"""KoboldAI Lite calls these before it knows that it needs a key."""
