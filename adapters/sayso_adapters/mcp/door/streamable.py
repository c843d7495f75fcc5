"""The MCP door over Streamable HTTP, at `/mcp` and `/mcp/SERVER`, for both eras."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from sayso.broker import Broker
from sayso.sessions import SessionKey
from sayso_adapters.http.access import agent_of
from sayso_adapters.http.messages import JSON, Rejected, Request, Response
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.door import envelope, streams
from sayso_adapters.mcp.door.connections import Connections
from sayso_adapters.mcp.door.envelope import Client
from sayso_adapters.mcp.door.methods import Door
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_adapters.mcp.wire import Members, Message, RpcError

_KEEP_ALIVE_SECONDS = 15.0


class StreamableDoor:
    def __init__(self, broker: Broker, door: Door, servers: Servers) -> None:
        self._broker, self._door, self._servers = broker, door, servers
        self._connections = Connections(broker.keys.signing)
        self._open: set[Request] = set()
        self._cancellable: dict[tuple[str, bytes], Exchange] = {}
        self._listening: dict[asyncio.Event, tuple[Client, Callable[[], None]]] = {}
        broker.listeners.append(self._catalog_changed)

    async def handle(self, request: Request, server: str) -> Response | None:
        id, modern, settings = wire.NULL, False, self._broker.config.settings
        try:
            agent = agent_of(request, self._broker)
            if server and server not in settings.servers:
                raise Rejected(404, "there is no such server")
            if request.method != "POST":
                return await self._outside_a_request(request, self._client(request, agent, server, False))
            message = envelope.read(await request.read_json(settings.bounds.message_size), settings.bounds.json_depth)
            id = message.id if message.method else id
            meta = envelope.check_shape(message)
            version = request.headers.get("mcp-protocol-version")
            modern = protocol.VERSION in meta or (
                version not in (None, *protocol.LEGACY) and message.method != "initialize"
            )
            client = self._client(request, agent, server, modern or message.method == "initialize")
            if not message.id or message.method is None:
                return self._notified(message, client)
            if modern:
                envelope.check_modern(message, meta, request.headers)
                if message.method == "subscriptions/listen":
                    await self._subscribe(request, message, meta, client)
                    return None
            return await self._request(request, message, meta, client, modern)
        except Rejected as rejected:
            body = wire.error(id, RpcError(protocol.INVALID_REQUEST, str(rejected)).body)
            return Response(rejected.status, body, rejected.headers)
        except RpcError as error:
            return _respond(request, wire.error(id, error.body), error.status or _status(error.code, modern))

    async def keep_alive(self) -> None:
        """A request that is still open after a whole round starts to stream."""
        while True:
            waiting = set(self._open)
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            for request in waiting & self._open:
                streams.keep_alive(request)

    def end_listening(self) -> None:
        for ended in self._listening:
            ended.set()

    def _client(self, request: Request, agent: str, server: str, sessionless: bool) -> Client:
        name, token = None, None if sessionless else request.headers.get("mcp-session-id")
        if token and (name := self._connections.name(agent, token)) is None:
            raise Rejected(404, "this MCP session is not known; initialize a new one")
        return Client(agent, server or None, name, request.headers)

    async def _request(
        self, request: Request, message: Message, meta: Members, client: Client, modern: bool
    ) -> Response | None:
        exchange = Exchange(message.params or {}, meta, modern, partial(streams.notify, request), request.headers)
        # A modern client cancels by hanging up. A legacy one must say so, and may only have lost its connection.
        key = (client.connection, bytes(message.id)) if client.connection else None
        if key:
            self._cancellable[key] = exchange
        elif modern:
            request.on_gone(exchange.leave)
        self._open.add(request)
        try:
            answer = await self._door.answer(message, client, exchange)
        finally:
            self._open.discard(request)
            if key and self._cancellable.get(key) is exchange:
                del self._cancellable[key]
        if message.method == "initialize" and answer:
            return Response(
                200, answer.to(message.id), {**JSON, "mcp-session-id": self._connections.begin(client.agent)}
            )
        return _respond(
            request, answer.to(message.id) if answer else None, _status(answer.error if answer else None, modern)
        )

    def _notified(self, message: Message, client: Client) -> Response:
        if message.method == "notifications/cancelled" and client.connection:
            id = bytes((message.params or {}).get("requestId", b""))
            if exchange := self._cancellable.get((client.connection, id)):
                exchange.leave()
        elif message.method and not message.method.startswith("notifications/"):
            raise RpcError(protocol.INVALID_REQUEST, 'a request needs an "id"', status=400)
        return Response(202, headers={})

    async def _outside_a_request(self, request: Request, client: Client) -> Response | None:
        if request.method not in ("GET", "DELETE") or client.connection is None:
            raise Rejected(405, "send MCP messages with POST; GET and DELETE need an Mcp-Session-Id", {"allow": "POST"})
        if request.method == "GET":
            key = envelope.session_key_of(client, {})
            streams.send(request, None)
            await self._listen(request, client, key, wire.request(None, "notifications/tools/list_changed", None))
            return None
        self._connections.end(client.connection)
        self._servers.disconnect(client.agent, client.connection)
        for ended, (listener, _) in self._listening.items():
            if listener.connection == client.connection:
                ended.set()
        return Response(200, headers={})

    async def _subscribe(self, request: Request, message: Message, meta: Members, client: Client) -> None:
        wanted = wire.members((message.params or {}).get("notifications")) or {}
        granted = {"toolsListChanged": True} if wire.value(wanted.get("toolsListChanged"), bool) else {}
        tag: dict[str, Any] = {"_meta": {protocol.SUBSCRIPTION: message.id}}
        key = envelope.session_key_of(client, meta)
        streams.send(
            request, wire.request(None, "notifications/subscriptions/acknowledged", tag | {"notifications": granted})
        )
        changed = wire.request(None, "notifications/tools/list_changed", tag) if granted else None
        await self._listen(request, client, key, changed)
        streams.send(request, wire.result(message.id, wire.encode(tag | {"resultType": "complete"})))

    async def _listen(self, request: Request, client: Client, key: SessionKey, changed: bytes | None) -> None:
        shown = self._door.tools(client.agent, client.server)

        def tell() -> None:
            nonlocal shown
            if changed and shown != (shown := self._door.tools(client.agent, client.server)):
                streams.notify(request, changed)

        # A client that listens is alive, so its session and its servers stay.
        session, ended = self._broker.sessions.enter(key), asyncio.Event()
        request.on_gone(ended.set)
        self._listening[ended] = client, tell
        self._open.add(request)
        try:
            await ended.wait()
        finally:
            del self._listening[ended]
            self._open.discard(request)
            self._broker.sessions.leave(session)

    def _catalog_changed(self) -> None:
        for ended, (client, tell) in self._listening.items():
            if client.agent in self._broker.config.agents:
                tell()
            else:
                ended.set()


def _status(code: int | None, modern: bool) -> int:
    return protocol.MODERN_STATUS.get(code, 200) if modern and code else 200


def _respond(request: Request, message: bytes | None, status: int) -> Response | None:
    """A cancelled request has no answer, so it gets a stream that ends without one."""
    if message is None or request.streaming:
        streams.send(request, message)
        return None
    return Response(status, message)
