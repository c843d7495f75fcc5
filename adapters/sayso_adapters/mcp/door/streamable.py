"""The MCP door over Streamable HTTP, at `/mcp` and `/mcp/SERVER`, for both eras."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiohttp import web
from msgspec import Raw

from sayso.broker import Broker
from sayso.sessions import SessionKey
from sayso_adapters.http.access import agent_of
from sayso_adapters.http.listener import Rejected, on_disconnect, read_json
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.door import envelope
from sayso_adapters.mcp.door.connections import Connections
from sayso_adapters.mcp.door.envelope import Client
from sayso_adapters.mcp.door.methods import Door
from sayso_adapters.mcp.door.streams import Stream
from sayso_adapters.mcp.exchange import Exchange
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_adapters.mcp.wire import Members, Message, RpcError

_KEEP_ALIVE_SECONDS = 15.0
_JSON = {"Content-Type": "application/json"}


class StreamableDoor:
    def __init__(self, broker: Broker, door: Door, servers: Servers) -> None:
        self._broker, self._door, self._servers = broker, door, servers
        self._connections = Connections(broker.keys.signing)
        self._streams: set[Stream] = set()
        self._cancellable: dict[tuple[str, bytes], Exchange] = {}
        self._listening: dict[asyncio.Event, tuple[Client, Callable[[], None]]] = {}
        broker.listeners.append(self._catalog_changed)

    async def __call__(self, request: web.BaseRequest, server: str) -> web.StreamResponse:
        id, modern = wire.NULL, False
        try:
            agent = agent_of(request, self._broker)
            if server and server not in self._broker.config.settings.servers:
                raise Rejected(404, "there is no such server")
            if request.method != "POST":
                return await self._outside_a_request(request, self._client(request, agent, server, False))
            bounds = self._broker.config.settings.bounds
            message = envelope.read(await read_json(request, bounds.message_size), bounds.json_depth)
            id = message.id if message.method else id
            meta = envelope.check_shape(message)
            version = request.headers.get("MCP-Protocol-Version")
            modern = version not in protocol.LEGACY if version else protocol.VERSION in meta
            modern = modern and (message.method != "initialize" or protocol.VERSION in meta)
            client = self._client(request, agent, server, modern or message.method == "initialize")
            if not message.id or message.method is None:
                return self._notified(message, client)
            if modern or protocol.VERSION in meta:
                envelope.check_modern(message, meta, request.headers)
            return await self._request(request, message, meta, client, modern)
        except Rejected as rejected:
            body = wire.error(id, RpcError(protocol.INVALID_REQUEST, str(rejected)).body)
            return web.Response(status=rejected.status, body=body, headers={**_JSON, **rejected.headers})
        except RpcError as error:
            return _json(wire.error(id, error.body), error.status or _status(error.code, modern))

    async def keep_alive(self) -> None:
        """A request that is still open after a whole round starts to stream."""
        while True:
            waiting = set(self._streams)
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            for stream in waiting & self._streams:
                stream.keep_alive()

    def end_listening(self) -> None:
        for ended in self._listening:
            ended.set()

    def _client(self, request: web.BaseRequest, agent: str, server: str, sessionless: bool) -> Client:
        name, token = None, None if sessionless else request.headers.get("Mcp-Session-Id")
        if token and (name := self._connections.name(agent, token)) is None:
            raise Rejected(404, "this MCP session is not known; initialize a new one")
        return Client(agent, server or None, name, request.headers)

    async def _request(
        self, request: web.BaseRequest, message: Message, meta: Members, client: Client, modern: bool
    ) -> web.StreamResponse:
        if modern and message.method == "subscriptions/listen":
            return await self._subscribe(request, message, meta, client)
        stream = Stream(request)
        exchange = Exchange(message.params or {}, meta, modern, stream.send, request.headers)
        # A modern client cancels by hanging up. A legacy one must say so, and may only have lost its connection.
        key = (client.connection, bytes(message.id)) if client.connection else None
        if key:
            self._cancellable[key] = exchange
        elif modern:
            on_disconnect(request, exchange.leave)
        self._streams.add(stream)
        try:
            answer = await self._door.answer(message, client, exchange)
        except RpcError as error:
            if stream.response is None:
                raise
            return await stream.finish(wire.error(message.id, error.body))
        finally:
            self._streams.discard(stream)
            if key and self._cancellable.get(key) is exchange:
                del self._cancellable[key]
        if answer is None or stream.response is not None:
            return await stream.finish(answer.to(message.id) if answer else None)
        response = _json(answer.to(message.id), _status(answer.error, modern))
        if message.method == "initialize":
            response.headers["Mcp-Session-Id"] = self._connections.begin(client.agent)
        return response

    def _notified(self, message: Message, client: Client) -> web.Response:
        if message.method == "notifications/cancelled" and client.connection:
            id = bytes((message.params or {}).get("requestId", b""))
            if exchange := self._cancellable.get((client.connection, id)):
                exchange.leave()
        elif message.method and not message.method.startswith("notifications/"):
            raise RpcError(protocol.INVALID_REQUEST, 'a request needs an "id"', status=400)
        return web.Response(status=202)

    async def _outside_a_request(self, request: web.BaseRequest, client: Client) -> web.StreamResponse:
        if request.method not in ("GET", "DELETE") or client.connection is None:
            raise Rejected(405, "send MCP messages with POST; GET and DELETE need an Mcp-Session-Id", {"Allow": "POST"})
        if request.method == "GET":
            stream, key = Stream(request), envelope.session_key_of(client, {})
            stream.keep_alive()
            changed = wire.request(None, "notifications/tools/list_changed", None)
            await self._listen(request, stream, client, key, changed)
            return await stream.finish(None)
        self._connections.end(client.connection)
        self._servers.disconnect(client.agent, client.connection)
        for ended, (listener, _) in self._listening.items():
            if listener.connection == client.connection:
                ended.set()
        return web.Response(status=204)

    async def _subscribe(
        self, request: web.BaseRequest, message: Message, meta: Members, client: Client
    ) -> web.StreamResponse:
        wanted = wire.members((message.params or {}).get("notifications")) or {}
        granted = {"toolsListChanged": True} if wire.value(wanted.get("toolsListChanged"), bool) else {}
        tag: dict[str, Any] = {"_meta": {protocol.SUBSCRIPTION: message.id}}
        stream, key = Stream(request), envelope.session_key_of(client, meta)
        stream.send(wire.request(None, "notifications/subscriptions/acknowledged", tag | {"notifications": granted}))
        changed = wire.request(None, "notifications/tools/list_changed", tag) if granted else None
        await self._listen(request, stream, client, key, changed)
        return await stream.finish(wire.result(message.id, wire.encode(tag | {"resultType": "complete"})))

    async def _listen(
        self, request: web.BaseRequest, stream: Stream, client: Client, key: SessionKey, changed: bytes | None
    ) -> None:
        shown: Raw = self._door.tools(client.agent, client.server)

        def tell() -> None:
            nonlocal shown
            if changed and shown != (shown := self._door.tools(client.agent, client.server)):
                stream.send(changed)

        # A client that listens is alive, so its session and its servers stay.
        session, ended = self._broker.sessions.enter(key), asyncio.Event()
        on_disconnect(request, ended.set)
        self._listening[ended] = client, tell
        self._streams.add(stream)
        try:
            await ended.wait()
        finally:
            del self._listening[ended]
            self._streams.discard(stream)
            self._broker.sessions.leave(session)

    def _catalog_changed(self) -> None:
        for ended, (client, tell) in self._listening.items():
            if client.agent in self._broker.config.agents:
                tell()
            else:
                ended.set()


def _status(code: int | None, modern: bool) -> int:
    return protocol.MODERN_STATUS.get(code, 200) if modern and code else 200


def _json(body: bytes, status: int) -> web.Response:
    return web.Response(status=status, body=body, headers=_JSON)
