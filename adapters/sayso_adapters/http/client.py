"""What all outgoing HTTP shares: the pool, the proxy, and telling whether a failed request was ever sent."""

import os
import urllib.request
from functools import lru_cache

import aiohttp
from yarl import URL

from sayso.config.settings import is_loopback

FAILURES = (aiohttp.ClientError, OSError, ValueError)


def connection_pool() -> aiohttp.ClientSession:
    # Servers commonly drop a connection after five idle seconds, and a request that meets that has an unknown fate.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
    )


@lru_cache(maxsize=256)
def proxy_for(scheme: str, host: str) -> str | None:
    direct = is_loopback(host) or urllib.request.proxy_bypass(host)
    return None if direct else urllib.request.getproxies().get(scheme)


def unreachable(error: Exception, url: URL) -> str | None:
    """Why a request was never sent, if it surely was not."""
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return f"it cannot be reached at {url.host}:{url.port} ({_cause(error)})"
    return None


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the name is not known"
    number = getattr(error, "errno", None)
    return os.strerror(number).lower() if number else "no connection could be made"
