"""What clients ask to hear outside their requests: changes to lists and resources, and log messages."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw

from sayso.broker import Broker
from sayso.sessions import SessionKey
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.door.directory import Directory
from sayso_adapters.mcp.exchange import Client, Exchange
from sayso_adapters.mcp.listeners import Listener
from sayso_adapters.mcp.protocol import INVALID_PARAMS
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_adapters.mcp.upstream.transport import Trouble
from sayso_adapters.mcp.wire import Answer, RpcError

_DONE = Answer(b"{}")
_MAX_URIS = 1000


class Listening:
    """A legacy client's wishes last as long as its session is in memory; a modern one's, as long as its request."""

    def __init__(self, broker: Broker, servers: Servers, directory: Directory) -> None:
        self._broker, self._servers, self._directory, self._listeners = broker, servers, directory, servers.listeners
        self._legacy: dict[tuple[str | None, str | None], Listener] = {}
        self._waiting: dict[asyncio.Event, Listener] = {}
        broker.sessions.on_end.append(self._session_left_memory)
        broker.listeners.append(self._end_for_removed_agents)

    def level_of(self, client: Client) -> str | None:
        listener = self._legacy.get((client.connection, client.server))
        return listener.exchange.level if listener else None

    async def stand(self, exchange: Exchange) -> None:
        """Speak to a legacy client on this stream until it closes."""
        listener, send = self._listener(exchange), exchange.send
        listener.exchange.send = send
        try:
            await self._wait(listener, exchange)
        finally:
            listener.open = listener.exchange.send is not send  # A later stream has taken over.

    async def listen(self, exchange: Exchange, id: Raw) -> Answer | None:
        asked = wire.members(exchange.params.get("notifications")) or {}
        wants = {
            method: name for method, (_, name) in protocol.LIST_CHANGES.items() if wire.value(asked.get(name), bool)
        }
        self._listeners.add(listener := Listener(exchange, wants, id))
        try:
            granted: dict[str, object] = dict.fromkeys(wants.values(), True)
            for uri in wire.value(asked.get("resourceSubscriptions"), list[str]) or ():
                with suppress(Trouble, RpcError):
                    await self._subscribe(listener, uri, exchange)
            if listener.uris:
                granted["resourceSubscriptions"] = list(listener.uris.values())
            listener.open = True
            listener.tell("notifications/subscriptions/acknowledged", {"notifications": wire.raw(granted)})
            await self._wait(listener, exchange)
        finally:
            self._remove(listener)
        return (
            None
            if exchange.gone
            else Answer(wire.encode({"resultType": "complete", "_meta": {protocol.SUBSCRIPTION: id}}))
        )

    async def subscribe(self, exchange: Exchange) -> Answer:
        return await self._subscribe(self._listener(exchange), _uri(exchange), exchange)

    async def unsubscribe(self, exchange: Exchange) -> Answer:
        listener, uri = self._listener(exchange), _uri(exchange)
        dropped = [key for key, given in listener.uris.items() if given == uri]
        for key in dropped:
            del listener.uris[key]
        self._servers.update_subscriptions({server for server, _ in dropped}, exchange)
        return _DONE

    async def set_level(self, exchange: Exchange) -> Answer:
        if (level := wire.value(exchange.params.get("level"), str)) not in protocol.LEVELS:
            raise RpcError(INVALID_PARAMS, f'"level" must be one of {", ".join(protocol.LEVELS)}')
        self._listener(exchange).exchange.level = level
        return _DONE

    def end(self, which: Callable[[Client], bool]) -> None:
        """End these clients' streams, and forget their wishes."""
        for ended, listener in self._waiting.items():
            if which(listener.exchange.client):
                ended.set()
        for listener in [listener for listener in self._legacy.values() if which(listener.exchange.client)]:
            self._remove(listener)

    def _listener(self, exchange: Exchange) -> Listener:
        client = exchange.client
        if client.connection is None:
            raise RpcError(protocol.INVALID_REQUEST, "this needs an MCP session; send initialize first")
        if (key := (client.connection, client.server)) not in self._legacy:
            standing = Exchange(client, {}, {}, lambda _: False, exchange.subject, exchange.session, exchange.home)
            standing.ask = exchange.ask
            self._legacy[key] = Listener(standing, protocol.LIST_CHANGES)
            self._listeners.add(self._legacy[key])
        return self._legacy[key]

    async def _subscribe(self, listener: Listener, uri: str, exchange: Exchange) -> Answer:
        if len(listener.uris) >= _MAX_URIS:
            raise RpcError(INVALID_PARAMS, f"a client may subscribe to {_MAX_URIS:,} resources")
        answer = RpcError(protocol.RESOURCE_NOT_FOUND, "no server offers this resource", {"uri": uri}).answer
        for server, own in await self._directory.resource(uri, exchange):
            if self._directory.may(exchange, "resource", server):
                async with self._servers.leased(server, exchange) as (lease, _):
                    assert lease.subscriptions
                    listener.uris[server, own] = uri
                    if (refusal := (await lease.subscriptions.update()).get(own)) is None:
                        return _DONE
                    listener.uris.pop((server, own), None)
                    answer = Answer.of(refusal)
        return answer

    async def _wait(self, listener: Listener, exchange: Exchange) -> None:
        listener.open, listener.shown = True, self._listeners.tools_of(listener.exchange)
        self._listeners.on_open(exchange.home)
        self._waiting[ended := asyncio.Event()] = listener
        exchange.on_gone = ended.set
        try:
            if not exchange.gone:
                await ended.wait()
        finally:
            del self._waiting[ended]

    def _remove(self, listener: Listener) -> None:
        client = listener.exchange.client
        if not listener.tag:
            del self._legacy[client.connection, client.server]
        self._listeners.remove(listener)
        self._servers.update_subscriptions({server for server, _ in listener.uris}, listener.exchange)

    def _session_left_memory(self, home: SessionKey) -> None:
        for listener in self._listeners.within(home):
            self._remove(listener)

    def _end_for_removed_agents(self) -> None:
        self.end(lambda client: client.agent not in self._broker.config.agents)


def _uri(exchange: Exchange) -> str:
    if (uri := wire.value(exchange.params.get("uri"), str)) is None or len(uri) > 8192:
        raise RpcError(INVALID_PARAMS, '"uri" must be a string of at most 8,192 characters')
    return uri
