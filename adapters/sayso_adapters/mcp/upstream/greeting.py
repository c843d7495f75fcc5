"""Opening a link: finding the era that the server speaks, and reading its lists."""

from msgspec import Raw

from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.exchange import without_tasks
from sayso_adapters.mcp.upstream.link import Link
from sayso_adapters.mcp.upstream.transport import NotSent, Trouble, Unauthorized
from sayso_adapters.mcp.wire import Members, Message

START_SECONDS = 60.0
_MAX_PAGES = 10_000


async def greet(link: Link, probe_seconds: float | None) -> bytes:
    """Agree on a revision, and return how the server introduces itself: `capabilities`, `serverInfo`, `instructions`.

    With `probe_seconds` the modern era is tried first, for that long. Otherwise `initialize` goes first, since older
    servers may ignore a probe, or exit on it.
    """
    result = await _discover(link, probe_seconds) if probe_seconds else None
    try:
        result = result or await _initialize(link)
    except NotSent:
        if link.ending or probe_seconds or not (result := await _discover(link, START_SECONDS)):
            raise
    link.capabilities = without_tasks(wire.members(result.get("capabilities")) or {})
    if not link.modern:
        link.notify("notifications/initialized")
        link.transport.listen(link.headers())
    info = result.get("serverInfo") or wire.at(result.get("_meta"), protocol.SERVER_INFO)
    greeting = {"capabilities": link.capabilities, "serverInfo": info, "instructions": result.get("instructions")}
    return wire.encode({key: value for key, value in greeting.items() if value is not None})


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


async def _initialize(link: Link) -> Members:
    profile = link.profile
    hello = {
        "protocolVersion": protocol.LEGACY[-1] if profile.modern else profile.version,
        "capabilities": Raw(profile.capabilities),
        "clientInfo": Raw(profile.info),
    }
    result = _result(await link.request("initialize", hello, START_SECONDS), "initialize")
    version = wire.value(result.get("protocolVersion"), str)
    if version not in (*protocol.LEGACY, "2024-10-07"):
        raise NotSent(f"it speaks MCP {version or 'of no stated revision'}, which Sayso does not")
    link.version = version
    return result


async def _discover(link: Link, seconds: float) -> Members | None:
    link.modern, link.version, result = True, protocol.MODERN[-1], None
    try:
        reply = await link.request("server/discover", {}, seconds)
        # A server that turns the revision down and yet lists it is in the middle of an upgrade.
        if link.version in (wire.value(wire.at((reply.error or {}).get("data"), "supported"), list[str]) or ()):
            reply = await link.request("server/discover", {}, seconds)
        result = reply.result
    except Trouble as trouble:
        if link.ending or isinstance(trouble, Unauthorized):
            raise
    if result and link.version in (wire.value(result.get("supportedVersions"), list[str]) or ()):
        return result
    link.modern, link.version = False, None
    return None


def _result(reply: Message, method: str) -> Members:
    if reply.result is None:
        raise NotSent(f"it refused {method}", wire.value((reply.error or {}).get("message"), str) or "")
    return reply.result
