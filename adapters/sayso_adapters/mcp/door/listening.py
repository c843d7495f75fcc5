"""What clients ask to hear outside their requests: changes to lists and resources, and log messages."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import Raw, Struct

from sayso.broker import Broker
from sayso.pipeline import Pipeline
from sayso.ports import Caller, Refusal, Result, Target
from sayso.sessions import SessionKey
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.door.calls import call_of, refused
from sayso_adapters.mcp.door.directory import Directory
from sayso_adapters.mcp.exchange import Client, Exchange
from sayso_adapters.mcp.listeners import Listener
from sayso_adapters.mcp.protocol import INVALID_PARAMS
from sayso_adapters.mcp.upstream.servers import Servers, unavailable
from sayso_adapters.mcp.upstream.transport import Trouble
from sayso_adapters.mcp.wire import Answer, RpcError
from sayso_policies.values import Call

_DONE = Answer(b"{}")
_MAX_URIS = 1000


class Listening:
    """A legacy client's wishes last as long as its session is in memory; a modern one's, as long as its request."""

    def __init__(self, broker: Broker, pipeline: Pipeline, servers: Servers, directory: Directory) -> None:
        self._broker, self._pipeline, self._servers, self._directory = broker, pipeline, servers, directory
        self._listeners = servers.listeners
        self._lines: dict[tuple[str | None, str | None], _Line] = {}
        self._waiting: dict[asyncio.Event, Client] = {}
        broker.sessions.on_end.append(self._session_left_memory)
        self._policy = broker.config.policy.hash
        broker.listeners += [self._end_for_removed_agents, self._follow_policy]

    def level_of(self, client: Client) -> str | None:
        line = self._lines.get((client.connection, client.server))
        return line.level if line else None

    async def stand(self, exchange: Exchange) -> None:
        """Speak to a legacy client on this stream until it closes."""
        listener = self._listener(exchange)
        line = self._lines[exchange.client.connection, exchange.client.server]
        line.stream = exchange
        line.share()
        try:
            await self._wait(listener, exchange)
        finally:
            if line.stream is exchange:  # Or else a later one has taken over.
                line.stream = None
                line.share()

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
        self._listener(exchange)
        line = self._lines[exchange.client.connection, exchange.client.server]
        line.level = level
        line.share()
        return _DONE

    def end(self, which: Callable[[Client], bool]) -> None:
        """End these clients' streams, and forget their wishes."""
        for ended, client in self._waiting.items():
            if which(client):
                ended.set()
        for listener in [one for line in self._lines.values() for one in line.listeners.values()]:
            if which(listener.exchange.client):
                self._remove(listener)

    def _listener(self, exchange: Exchange) -> Listener:
        client = exchange.client
        if client.connection is None:
            raise RpcError(protocol.INVALID_REQUEST, "this needs an MCP session; send initialize first")
        line = self._lines.setdefault((client.connection, client.server), _Line())
        if exchange.home not in line.listeners:
            standing = Exchange(client, {}, {}, line.send, exchange.subject, exchange.session, exchange.home)
            standing.ask = exchange.ask
            line.listeners[exchange.home] = Listener(standing, protocol.LIST_CHANGES)
            self._listeners.add(line.listeners[exchange.home])
            line.share()
        return line.listeners[exchange.home]

    async def _subscribe(self, listener: Listener, uri: str, exchange: Exchange) -> Answer:
        """Its updates tell of the resource, so a subscription is decided and logged as a read of it."""
        if len(listener.uris) >= _MAX_URIS:
            raise RpcError(INVALID_PARAMS, f"a client may subscribe to {_MAX_URIS:,} resources")
        answer = RpcError(protocol.RESOURCE_NOT_FOUND, "no server offers this resource", {"uri": uri}).answer
        for server, own in await self._directory.resource(uri, exchange):
            result = await self._run(
                server, own, exchange, _Subscribing(self._servers, server, listener, uri, exchange)
            )
            if result.status == "ok":
                if self._directory.may_read_all(exchange, server):
                    listener.below.add(server)
                return _DONE
            answer = (
                refused(result.refusal).answer if result.refusal else Answer(result.content, protocol.INTERNAL_ERROR)
            )
        return answer

    async def _run(self, server: str, uri: str, exchange: Exchange, target: Target) -> Result:
        caller = Caller(exchange.headers)
        caller.extras = b'{"subscribe":true}'
        return await self._pipeline.run(
            call_of(exchange, f"resource:{server}", wire.encode({"uri": uri})), caller, target
        )

    def _follow_policy(self) -> None:
        """A subscription lasts only as long as the policy would grant it."""
        before, self._policy = self._policy, self._broker.config.policy.hash
        for listener in self._listeners.within(None) if before != self._policy else ():
            servers = {server for server, _ in listener.uris}
            listener.below = {server for server in servers if self._directory.may_read_all(listener.exchange, server)}
            for server in (servers - listener.below) & self._servers.running.keys():
                self._servers.running[server].spawn(self._decide_again(listener, server))

    async def _decide_again(self, listener: Listener, server: str) -> None:
        for key in [key for key in listener.uris if key[0] == server]:
            if (await self._run(*key, listener.exchange, _Keeping())).refusal:
                listener.uris.pop(key, None)
        self._servers.update_subscriptions([server], listener.exchange)

    async def _wait(self, listener: Listener, exchange: Exchange) -> None:
        listener.shown = self._listeners.tools_of(listener.exchange)
        self._listeners.on_open(exchange.home)
        self._waiting[ended := asyncio.Event()] = exchange.client
        exchange.on_gone = ended.set
        try:
            if not exchange.gone:
                await ended.wait()
        finally:
            del self._waiting[ended]

    def _remove(self, listener: Listener) -> None:
        exchange = listener.exchange
        if not listener.tag:
            line = self._lines[key := (exchange.client.connection, exchange.client.server)]
            del line.listeners[exchange.home]
            if not line.listeners:
                del self._lines[key]
        self._listeners.remove(listener)
        self._servers.update_subscriptions({server for server, _ in listener.uris}, exchange)

    def _session_left_memory(self, home: SessionKey) -> None:
        for listener in self._listeners.within(home):
            self._remove(listener)

    def _end_for_removed_agents(self) -> None:
        self.end(lambda client: client.agent not in self._broker.config.agents)


class _Line:
    """A legacy connection: its stream and its log level, and a listener for each session that has used it."""

    def __init__(self) -> None:
        self.stream: Exchange | None = None
        self.level: str | None = None
        self.listeners: dict[SessionKey, Listener] = {}

    def send(self, message: bytes) -> bool:
        return self.stream is not None and self.stream.send(message)

    def share(self) -> None:
        for listener in self.listeners.values():
            listener.open, listener.exchange.level = self.stream is not None, self.level


class _Subscribing(Struct):
    """The target of a subscription's call."""

    servers: Servers
    server: str
    listener: Listener
    given: str
    exchange: Exchange

    async def invoke(self, call: Call, caller: Caller) -> Result:
        key = (self.server, call.args["uri"])
        new = key not in self.listener.uris
        try:
            async with self.servers.leased(self.server, self.exchange) as (lease, _):
                assert lease.subscriptions
                self.listener.uris[key] = self.given
                if (error := (await lease.subscriptions.update()).get(key[1])) is None:
                    return Result("ok", b"{}")
            result = Result("error", Answer.of(error).body, "upstream")
        except Trouble as trouble:
            result = Refusal("UNAVAILABLE", unavailable(self.server, trouble), "upstream").result()
        if new:
            self.listener.uris.pop(key, None)
        return result


class _Keeping:
    """The target of a subscription that is decided again. Its server has it already."""

    async def invoke(self, call: Call, caller: Caller) -> Result:
        return Result("ok", b"{}")


def _uri(exchange: Exchange) -> str:
    if (uri := wire.value(exchange.params.get("uri"), str)) is None or len(uri) > 8192:
        raise RpcError(INVALID_PARAMS, '"uri" must be a string of at most 8,192 characters')
    return uri
