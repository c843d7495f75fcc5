"""Opening a link: finding the era that the server speaks, and reading its lists."""

from msgspec import Raw

from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.upstream.link import Link
from sayso_adapters.mcp.upstream.transport import NotSent, Trouble
from sayso_adapters.mcp.wire import Members, Message

START_SECONDS = 60.0
_MAX_PAGES = 10_000


async def greet(link: Link, probe_seconds: float | None) -> None:
    """With `probe_seconds`, the modern era is tried first and for that long.

    Otherwise `initialize` goes first, since older servers may ignore a probe, or exit on it.
    """
    if probe_seconds and await _discover(link, probe_seconds):
        return
    hello = {"protocolVersion": protocol.LEGACY[-1], "capabilities": {}, "clientInfo": protocol.IDENTITY}
    try:
        result = _result(await link.request("initialize", hello, START_SECONDS), "initialize")
    except NotSent:
        if link.ending or probe_seconds or not await _discover(link, START_SECONDS):
            raise
        return
    version = wire.value(result.get("protocolVersion"), str)
    if version not in (*protocol.LEGACY, "2024-10-07"):
        raise NotSent(f"it speaks MCP {version or 'of no stated revision'}, which Sayso does not")
    link.version, link.capabilities = version, wire.members(result.get("capabilities")) or {}
    link.notify("notifications/initialized")


async def listing(link: Link, method: str, key: str, most: int) -> list[Raw]:
    """Every page of a list, but no more pages once there are over `most` items."""
    items: list[Raw] = []
    cursors: set[bytes] = set()
    params: Members = {}
    while len(cursors) < _MAX_PAGES:
        reply = await link.request(method, params, START_SECONDS)
        if reply.error and wire.value(reply.error.get("code"), int) == protocol.METHOD_NOT_FOUND:
            return items
        result = _result(reply, method)
        if (page := wire.elements(result.get(key))) is None:
            raise NotSent(f'its answer to {method} has no list "{key}"')
        items += page
        cursor = result.get("nextCursor", wire.NULL)
        if bytes(cursor) in (b"null", b'""') or bytes(cursor) in cursors or len(items) > most:
            return items
        cursors.add(bytes(cursor))
        params = {"cursor": cursor}
    raise NotSent(f"its answer to {method} has no last page")


async def _discover(link: Link, seconds: float) -> bool:
    link.modern, link.version = True, protocol.MODERN[-1]
    try:
        result = (await link.request("server/discover", {}, seconds)).result or {}
    except Trouble:
        if link.ending:
            raise
        result = {}
    if link.version in (wire.value(result.get("supportedVersions"), list[str]) or ()):
        link.capabilities = wire.members(result.get("capabilities")) or {}
    else:
        link.modern, link.version = False, None
    return link.modern


def _result(reply: Message, method: str) -> Members:
    if reply.result is None:
        raise NotSent(f"it refused {method}", wire.value((reply.error or {}).get("message"), str) or "")
    return reply.result
