"""The clients that wait to hear what servers say outside any request."""

from collections.abc import Callable, Iterable

from msgspec import Raw

from sayso.sessions import SessionKey
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.wire import Members

# Whose a link is: one session's, one agent's (by name), or with None everyone's.
Scope = SessionKey | str | None


class Listener:
    """A legacy client's session, or a modern client's `subscriptions/listen`, whose id is the `tag`."""

    def __init__(self, exchange: Exchange, wants: Iterable[str], tag: Raw | None = None) -> None:
        self.exchange, self.wants, self.tag = exchange, frozenset(wants), tag
        self.open = False  # A legacy client's wishes outlive its streams.
        self.uris: dict[tuple[str, str], str] = {}  # By server and URI: the URI as the client gave it.
        self.below: set[str] = set()  # The servers of which it may also hear of resources below those URIs.
        self.shown: object = None  # The tools that it last knew of.

    def hears(self, server: str) -> bool:
        return self.exchange.client.server in (None, server)

    def spelling(self, server: str, uri: str) -> str | None:
        """A URI as this client would spell it, if it subscribed to that resource or to one that holds it."""
        if (server, uri) in self.uris:
            return self.uris[server, uri]
        for (owner, parent), given in self.uris.items() if server in self.below else ():
            if owner == server and uri.startswith(parent.rstrip("/") + "/"):
                return given + uri.removeprefix(parent)
        return None

    def tell(self, method: str, params: Members | None = None) -> None:
        if self.tag:
            meta = wire.members((params or {}).get("_meta")) or {}
            params = (params or {}) | {"_meta": wire.raw(meta | {protocol.SUBSCRIPTION: self.tag})}
        if self.open:
            self.exchange.send(wire.request(None, method, params))


class Listeners:
    """`tools_of` gives a value that changes when the tools that a client is shown do."""

    def __init__(self) -> None:
        self.tools_of: Callable[[Exchange], object] = lambda _: None
        self.on_open: Callable[[Scope], None] = lambda _: None
        self._by_home: dict[SessionKey, list[Listener]] = {}

    def add(self, listener: Listener) -> None:
        self._by_home.setdefault(listener.exchange.home, []).append(listener)

    def remove(self, listener: Listener) -> None:
        home = listener.exchange.home
        self._by_home[home].remove(listener)
        if not self._by_home[home]:
            del self._by_home[home]

    def within(self, scope: Scope) -> list[Listener]:
        if isinstance(scope, tuple):
            return list(self._by_home.get(scope, ()))
        return [listener for home, some in self._by_home.items() if scope in (None, home[0]) for listener in some]

    def uris(self, server: str, scope: Scope) -> set[str]:
        return {uri for listener in self.within(scope) for owner, uri in listener.uris if owner == server}

    def announce_tools(self, scope: Scope = None, *, said_by: str | None = None) -> None:
        """Tell the clients whose tools have changed, or whose server says that they have."""
        for listener in self.within(scope):
            if listener.open and protocol.TOOLS_CHANGED in listener.wants:
                before, listener.shown = listener.shown, self.tools_of(listener.exchange)
                if before != listener.shown or (said_by and listener.hears(said_by)):
                    listener.tell(protocol.TOOLS_CHANGED)
