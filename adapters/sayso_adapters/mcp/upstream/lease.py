"""A link and the clients that it serves: who hears what the server says unasked, and who answers its questions."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol

from msgspec import Struct

from sayso.sessions import SessionKey
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.exchange import Exchange, Profile, Unreachable
from sayso_adapters.mcp.listeners import Listeners, Scope
from sayso_adapters.mcp.upstream.link import Link
from sayso_adapters.mcp.upstream.subscriptions import Subscriptions
from sayso_adapters.mcp.upstream.transport import NotSent, Trouble
from sayso_adapters.mcp.wire import Answer, Message, RpcError

_MAX_QUESTIONS = 64
_HOLD_SECONDS = 60.0  # For a question that no client can be asked yet.
_EARLY_SECONDS = 10.0
_DIGEST_SECONDS = 0.3  # A server does not say when it has taken an answer in.
_ECHO_SECONDS = 60.0  # How long a server may go on speaking of a request that is over.


class Key(Struct, frozen=True, gc=False):
    """Which link. One scope has several only where its clients differ in a way that a link cannot."""

    scope: Scope
    variant: object = None


# The link that is opened to read the tools. The first client that it suits takes it over.
SPARE = Key(("", b"", None), "spare")


class Host(Protocol):
    name: str
    listeners: Listeners

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]": ...

    def tools_changed(self, lease: "Lease") -> None: ...


class Lease:
    def __init__(self, host: Host, key: Key, profile: Profile, cwd: str | None) -> None:
        self.key, self.profile, self.cwd = key, profile, cwd
        self.link: Link | None = None
        self.opening: asyncio.Task[Link]
        self.subscriptions: Subscriptions | None = None
        self.callers: list[Exchange] = []
        self.view: tuple[str, ...] | None = None  # The names of the tools that it lists.
        self.listed = 0.0
        self.stale = self.unsure = False  # The server said that they changed; and reading them has not succeeded.
        self.refreshing: asyncio.Task[None] | None = None
        self.served = False  # The server may hold state that a client counts on.
        self.released = False
        self.began = self.used = time.monotonic()
        self._host = host
        self._questions: dict[bytes, asyncio.Task[None]] = {}
        self._early, self._answered = True, -_DIGEST_SECONDS
        self._owed_roots = False  # It asked for them while its client could not be reached.
        self._arrival: asyncio.Event | None = None
        self._echoes: dict[SessionKey, float] = {}
        # The agent and subject whose request ended last, and when; and when one of any other's did.
        self._last: tuple[object, float] = None, -_ECHO_SECONDS
        self._last_other = -_ECHO_SECONDS
        self._level: str | None = None

    @property
    def private(self) -> bool:
        return isinstance(self.key.scope, tuple)

    @property
    def whole(self) -> bool:
        """Whether it speaks for no one client, so that its tools are the server's whole list."""
        return self.key == SPARE or self.key.scope is None

    def arrived(self) -> None:
        """A client can be reached that could not before."""
        if self._arrival:
            self._arrival.set()

    async def prepare(self, link: Link, exchange: Exchange, *, for_call: bool) -> None:
        """Bring the server to where it would be had this client connected by itself, some time ago."""
        if self._owed_roots and for_call:
            self._owed_roots, self._early = False, True
            if not self._questions:  # It gave up, and would go on with roots that may have been withdrawn.
                link.notify("notifications/roots/list_changed")
                await asyncio.sleep(_DIGEST_SECONDS)
        if self._early and for_call:
            if self._questions:  # Such as for its roots, without which it would turn the call down.
                await asyncio.wait(self._questions.values(), timeout=_EARLY_SECONDS)
            if (rest := self._answered + _DIGEST_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(rest)
            self._early = False
        if for_call and (self.stale or self.unsure):
            if not self.refreshing:
                self._host.tools_changed(self)
            await asyncio.wait(filter(None, [self.refreshing, self.opening]), timeout=_EARLY_SECONDS)
            if self.unsure:
                raise NotSent("it said that its tools had changed, and does not list them")
        level = exchange.level if self.private or not exchange.level else protocol.LEVELS[0]
        if level and level != self._level and not link.modern and link.offers("logging"):
            self._level = level
            with suppress(Trouble):
                await link.request("logging/setLevel", {"level": level}, _EARLY_SECONDS)

    def heard(self, message: Message, during: Exchange | None) -> None:
        method, params, server = message.method or "", message.params, self._host.name
        if message.id:
            self._asked(message, during)
        elif method == "notifications/cancelled":
            if question := self._questions.get(bytes((params or {}).get("requestId", b""))):
                question.cancel()
        elif method == "notifications/subscriptions/acknowledged":
            if self.subscriptions:
                self.subscriptions.acknowledged.set()
        elif method == protocol.TOOLS_CHANGED:
            self._host.tools_changed(self)
        elif method in protocol.LIST_CHANGES or method == protocol.RESOURCE_UPDATED:
            params = _untagged(params)
            uri = wire.value((params or {}).get("uri"), str) or ""
            for listener in self._host.listeners.within(self.key.scope):
                if method in listener.wants and listener.hears(server):
                    listener.tell(method, params)
                elif (given := listener.spelling(server, uri)) is not None and method == protocol.RESOURCE_UPDATED:
                    listener.tell(method, params if given == uri else (params or {}) | {"uri": wire.raw(given)})
        elif method in ("notifications/message", "notifications/elicitation/complete"):
            level, data = wire.value((params or {}).get("level"), str), wire.request(None, method, params)
            for exchange in self._audience(during):
                takes = exchange.takes(level) if method == "notifications/message" else not exchange.profile.modern
                if takes and exchange.send(data):
                    break

    def left(self, exchange: Exchange) -> None:
        self.callers.remove(exchange)
        self.used = time.monotonic()
        if (principal := exchange.home[:2]) != self._last[0]:
            self._last_other = self._last[1]
        self._last = principal, self.used

    def given_up(self, exchange: Exchange) -> None:
        if not self.private:
            now = time.monotonic()
            self._echoes = {home: until for home, until in self._echoes.items() if until > now}
            self._echoes[exchange.home] = now + _ECHO_SECONDS

    def close(self) -> None:
        for question in self._questions.values():
            question.cancel()
        if self.subscriptions:
            self.subscriptions.close()

    def _audience(self, during: Exchange | None) -> list[Exchange]:
        """The ways to reach the one client that the server is speaking to, the best first."""
        working = [during] if during else self.link.exchanges if self.link else []
        if self.private:
            homes = {self.key.scope}
        else:
            # Over stdio a server does not say which call it speaks of. A guess could reach the wrong client.
            echoes = () if during else (home for home, until in self._echoes.items() if until > time.monotonic())
            homes = {*(exchange.home for exchange in working), *echoes}
            if len(homes) != 1 or not working:
                return []
            stranger = self._last_other if self._last[0] == working[0].home[:2] else self._last[1]
            if not during and time.monotonic() - stranger < _ECHO_SECONDS:
                return []
        waiting = [exchange for exchange in self.callers if exchange not in working] if self.private else []
        listeners = self._host.listeners.within(homes.pop())
        standing = [one.exchange for one in listeners if one.open and not one.tag and one.hears(self._host.name)]
        return [*sorted(working, key=lambda exchange: exchange.asking), *waiting, *standing]

    def _asked(self, message: Message, during: Exchange | None) -> None:
        id = bytes(message.id)
        if not self.link or id in self._questions:
            return
        if message.method not in self.profile.questions or len(self._questions) >= _MAX_QUESTIONS:
            self.link.respond(message.id, RpcError(protocol.METHOD_NOT_FOUND, "the client does not take this").answer)
            return
        self._questions[id] = self._host.spawn(self._answer(self.link, message, during))
        self._questions[id].add_done_callback(lambda _: self._questions.pop(id))

    async def _answer(self, link: Link, message: Message, during: Exchange | None) -> None:
        method, deadline = message.method or "", time.monotonic() + _HOLD_SECONDS
        while True:
            self._arrival = arrival = self._arrival if self._arrival and not self._arrival.is_set() else asyncio.Event()
            audience = self._audience(during)
            for exchange in audience:
                with suppress(Unreachable):
                    link.respond(message.id, await put(exchange, self._host.name, method, message.params or {}))
                    self._answered = time.monotonic()
                    self._owed_roots &= method != "roots/list"
                    return
            # Only a question outside any call can wait for a client to turn up.
            if not self.private or during or link.exchanges or time.monotonic() > deadline:
                break
            self._owed_roots |= method == "roots/list"
            with suppress(TimeoutError):
                await asyncio.wait_for(arrival.wait(), deadline - time.monotonic())
        why = "the client cannot be asked this" if audience or self.private else _WHOSE
        link.respond(message.id, RpcError(protocol.METHOD_NOT_FOUND, why).answer)


_WHOSE = 'Sayso cannot tell which client this is for; give the server share = "session"'


async def put(exchange: Exchange, server: str, method: str, params: wire.Members) -> Answer:
    """Put a server's question to a client, or raise `Unreachable`."""
    if exchange.ask is None or exchange.gone or method not in exchange.profile.questions:
        raise Unreachable
    exchange.asking += 1
    try:
        return await exchange.ask(exchange, server, method, params)
    finally:
        exchange.asking -= 1


def _untagged(params: wire.Members | None) -> wire.Members | None:
    """Without the id of our own subscription."""
    if params and (meta := wire.members(params.get("_meta"))) and meta.pop(protocol.SUBSCRIPTION, None):
        rest = {key: value for key, value in params.items() if key != "_meta"}
        return (rest | {"_meta": wire.raw(meta)} if meta else rest) or None
    return params
