"""Who may come in: the `Host` and `Origin` that a request names, and the key that it carries."""

from functools import lru_cache
from urllib.parse import urlsplit

from sayso.broker import Broker
from sayso.config.settings import is_loopback
from sayso_adapters.http.messages import Rejected, Request

_is_local = lru_cache(maxsize=256)(is_loopback)
_CHALLENGE = {"www-authenticate": 'Bearer realm="sayso"'}
_FORWARDED = ("forwarded", "x-forwarded-for", "x-real-ip")


def screen(request: Request, broker: Broker) -> None:
    """Refuse what a web page could send: another site's origin, or another site's name pointed at this address."""
    settings, host = broker.config.settings, request.headers.get("host", "")
    name, loopback = _host_name(host)
    if not loopback:
        own = {request.channel.local, *(_host_name(other)[0] for other in (settings.listen, *settings.hosts))}
        if name is None or name in ("0.0.0.0", "::") or name not in own:
            raise Rejected(403, 'this Host is not allowed; to serve under that name, add it to "hosts"')
    if (origin := request.headers.get("origin")) is not None:
        scheme, _, authority = origin.lower().partition("://")
        # Any name of loopback is this server, if the port is.
        same = authority == host.lower() or (loopback and _host_name(authority)[1] and _port(authority) == _port(host))
        if scheme not in ("http", "https") or not same:
            raise Rejected(403, "this Origin is not allowed")


def agent_of(request: Request, broker: Broker) -> str:
    key, anonymous = _key(request), broker.config.settings.anonymous
    if key is None:
        # A reverse proxy on this machine makes everyone look local, but it says that it forwards.
        if anonymous and _is_local(request.channel.remote) and not any(name in request.headers for name in _FORWARDED):
            return anonymous
        raise Rejected(401, "a key is needed, as a bearer token or in X-Sayso-Key", _CHALLENGE)
    if (agent := broker.keys.agent(key)) is None:
        raise Rejected(401, "this is not an agent's key", _CHALLENGE)
    return agent


def require_operator(request: Request, broker: Broker) -> None:
    key = _key(request) or ""
    if broker.keys.agent(key):
        raise Rejected(403, "an agent's key cannot act as the operator's")
    if not broker.keys.is_operator(key):
        raise Rejected(401, "the operator's key is needed", _CHALLENGE)


def _key(request: Request) -> str | None:
    if (key := request.headers.get("x-sayso-key")) is not None:
        return key
    if (authorization := request.headers.get("authorization")) is None:
        return None
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


@lru_cache(maxsize=256)
def _host_name(authority: str) -> tuple[str | None, bool]:
    """The name in a `Host` value, and whether it is loopback."""
    try:
        parts = urlsplit(f"//{authority}")
        name = parts.hostname if parts.netloc == authority and "@" not in authority and parts.port != -1 else None
    except ValueError:
        name = None
    return name, name is not None and is_loopback(name)


def _port(authority: str) -> int | None:
    return urlsplit(f"//{authority}").port
