"""How a batch connects to other machines, and what it says when that fails."""

import functools
import os
import ssl
from collections.abc import Iterator
from urllib.request import getproxies, proxy_bypass

import httpx

HEADERS = {"Connection": "close", "Accept-Encoding": "identity"}


class UnpooledTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Gives each request a connection of its own, so that a Service spreads the requests over its replicas.

    A shared pool would also scan all of its connections for every request, which is slow with thousands in flight.
    """

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return httpx.HTTPTransport(verify=_tls(), proxy=_proxy_for(request.url)).handle_request(request)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        transport = httpx.AsyncHTTPTransport(verify=_tls(), proxy=_proxy_for(request.url))
        return await transport.handle_async_request(request)


@functools.cache
def _tls() -> ssl.SSLContext:
    """Trusts the system's CAs, where httpx would trust only certifi's. It is cached because loading them is slow."""
    return ssl.create_default_context()


def _proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    """Follows Python's rules. Those of httpx fail on an IPv6 range in no_proxy, and on a SOCKS proxy in all_proxy."""
    address = getproxies().get(url.scheme)
    if address is None or proxy_bypass(url.netloc.decode()):
        return None
    try:
        proxy = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL:
        proxy = httpx.URL()
    if proxy.scheme not in ("http", "https"):
        raise httpx.ProxyError(f"{url.scheme}_proxy is not an http:// or https:// URL")
    return httpx.Proxy(proxy, ssl_context=_tls() if proxy.scheme == "https" else None)


def describe(error: Exception) -> str:
    """The cause in a few words. It never has a protocol error's own text, which may quote a key or a signature."""
    if isinstance(error, httpx.TimeoutException):
        return "timed out"
    if isinstance(error, httpx.ProxyError):
        return f"Tunnel connection failed: {error}"
    if isinstance(error, httpx.RemoteProtocolError):
        return "Remote end closed connection without a valid response"
    for cause in _causes(error):
        if isinstance(cause, ConnectionError) and cause.errno:
            return os.strerror(cause.errno)
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror.rstrip(".")
    return type(error).__name__


def was_connected(error: Exception) -> bool:
    """Whether something listens at the address, even if it hung up during the TLS handshake."""
    is_reset = any(isinstance(cause, BrokenPipeError | ConnectionResetError) for cause in _causes(error))
    return is_reset or not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        # A host with several addresses fails with a group, which has an error for each address.
        error = error.exceptions[0] if isinstance(error, ExceptionGroup) else error.__cause__ or error.__context__
