"""Who may call the API. Servers and routers judge a request by the same rules.

Keys are kept and compared as digests, so a comparison's time reveals nothing about a key.
"""

import hashlib
from codecs import BOM_UTF8
from collections.abc import Mapping
from pathlib import Path

from hotseat_spec.settings import ServerSettings

EXPOSED_HEADERS = ("X-Request-Id", "Retry-After")
"""The headers of an answer that a page of another origin may read."""
_KOBOLD_LITE_ORIGIN = "https://lite.koboldai.net"
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()


def offered_keys(headers: Mapping[str, str]) -> list[str]:
    """A key comes as `Authorization: Bearer KEY` or as `x-api-key: KEY`."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return [key for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")) if key]


def read_key_digests(folder: Path) -> frozenset[bytes] | None:
    """Each line of each file is a key. None means that a mounted Secret changed during the read, so read it again."""
    version = _current_version(folder)
    try:
        files = [path for path in version.iterdir() if path.is_file()]
        lines = [line for path in files for line in path.read_bytes().removeprefix(BOM_UTF8).splitlines()]
    except OSError:
        lines = []
    if _current_version(folder) != version:
        return None
    return frozenset(key_digest(line) for line in lines if line.strip())


def _current_version(folder: Path) -> Path:
    """The kubelet updates a Secret by pointing ..data at a new folder, and then deleting the old one."""
    try:
        return folder / (folder / "..data").readlink()
    except OSError:
        return folder


def may_reach_private_network(origin: str | None, settings: ServerSettings) -> bool:
    """Private network access is granted only to origins that are listed by name, and never by `*`."""
    return origin in (_KOBOLD_LITE_ORIGIN, *settings.allowed_origins)


def origin_problem(method: str, headers: Mapping[str, str], settings: ServerSettings) -> str | None:
    """Why a request from a web page of another origin is refused.

    CORS only hides the answer. A browser sends a form or a `text/plain` POST with no preflight, and it would run.
    """
    if method in _SAFE_METHODS or not _is_from_another_site(headers):
        return None
    origin = headers["origin"]
    if {"*", origin}.isdisjoint(settings.allowed_origins):
        return f"The origin {origin[:200]!r} is not among the server's allowed origins."
    if {"*", method}.isdisjoint(settings.allowed_methods):
        return f"{method} is not among the methods that the server allows other origins."
    return None


def _is_from_another_site(headers: Mapping[str, str]) -> bool:
    origin = headers.get("origin", "")
    scheme, _, host = origin.lower().partition("://")
    # Desktop apps and extensions have schemes of their own. Any site can give itself the origin "null" in a frame.
    if scheme not in ("http", "https", "null"):
        return False
    # Browsers say which site a request is from only over HTTPS and to localhost.
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    # A proxy may hide the host that the browser asked for, so Hotseat's page marks its requests. Another origin
    # cannot add a header without a preflight.
    own_hosts = (headers.get("host", ""), *headers.get("x-forwarded-host", "").split(","))
    return "x-hotseat-page" not in headers and not (host and host in (each.strip().lower() for each in own_hosts))
