"""The MCP door over Streamable HTTP, at `/mcp` and `/mcp/SERVER`, for both eras."""

import asyncio
from functools import partial

from msgspec import Raw

from sayso.broker import Broker
from sayso_adapters.http.access import agent_of
from sayso_adapters.http.messages import JSON, Rejected, Request, Response
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.door import envelope, streams
from sayso_adapters.mcp.door.connections import Connections
from sayso_adapters.mcp.door.methods import Door
from sayso_adapters.mcp.exchange import Client, profile_of
from sayso_adapters.mcp.wire import RpcError

_KEEP_ALIVE_SECONDS = 15.0
_ACCEPTED = Response(202, headers={})


class StreamableDoor:
    def __init__(self, broker: Broker, door: Door) -> None:
        self.used = False  # An agent is pointed at this port.
        self._broker, self._door = broker, door
        self._connections = Connections(broker.keys.signing)
        self._open: set[Request] = set()

    async def handle(self, request: Request, server: str) -> Response | None:
        settings = self._broker.config.settings
        try:
            agent, self.used = agent_of(request, self._broker), True
            if server and server not in settings.servers:
                raise Rejected(404, "there is no such server")
            if request.method != "POST":
                return await self._outside_a_request(request, self._client(request, agent, server))
            data = await request.read_json(settings.bounds.message_size)
            self._open.add(request)
            if (batch := envelope.split(data, request.headers.get("mcp-protocol-version", protocol.UNSTATED))) is None:
                response = await self._message(request, agent, server, data)
            else:
                responses = await asyncio.gather(*(self._message(request, agent, server, part) for part in batch))
                bodies = b",".join(response.body for response in responses if response.body)
                response = Response(200, b"[%b]" % bodies) if bodies else _ACCEPTED
        except Rejected as rejected:
            return _rejection(rejected, wire.NULL)
        except RpcError as error:
            return Response(error.status or 400, error.answer.to(wire.NULL))
        finally:
            self._open.discard(request)
        # A cancelled request has no answer, so it gets a stream that ends without one.
        if request.streaming or (response.status == 200 and not response.body):
            streams.send(request, response.body)
            return None
        return response

    async def keep_alive(self) -> None:
        """A request that is still open after a whole round starts to stream."""
        while True:
            waiting = set(self._open)
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            for request in waiting & self._open:
                streams.keep_alive(request)

    async def _message(self, request: Request, agent: str, server: str, data: bytes) -> Response:
        id, headers = wire.NULL, request.headers
        try:
            message = envelope.read(data, self._broker.config.settings.bounds.json_depth)
            id = message.id if message.method else id
            meta = envelope.check_shape(message)
            greets, stated = message.method == "initialize", headers.get("mcp-protocol-version")
            if not message.id or message.method is None:
                self._door.notified(message, self._client(request, agent, server))
                return _ACCEPTED
            if modern := protocol.VERSION in meta or not (greets or stated is None or stated in protocol.LEGACY):
                client = Client(agent, server or None, None, envelope.modern_profile(message, meta, headers), headers)
            elif greets:
                client = Client(agent, server or None, None, envelope.legacy_profile(message), headers)
                self._open.discard(request)  # Its answer must be able to carry a header.
            else:
                client = self._client(request, agent, server)
            exchange = self._door.exchange(client, message.params or {}, meta, partial(streams.notify, request))
        except Rejected as rejected:
            return _rejection(rejected, id)
        except RpcError as error:
            return Response(error.status or 200, error.answer.to(id))
        if modern:  # It cancels by hanging up. A legacy client must say so, and may only have lost its connection.
            request.on_gone(exchange.leave)
        if (answer := await self._door.answer(message, exchange)) is None:
            return Response(200)
        if greets and answer.error is None:
            return Response(
                200, answer.to(id), {**JSON, "mcp-session-id": self._connections.begin(agent, client.profile)}
            )
        return Response(protocol.MODERN_STATUS.get(answer.error or 0, 200) if modern else 200, answer.to(id))

    def _client(self, request: Request, agent: str, server: str) -> Client:
        """A legacy client, as its session id tells."""
        headers = request.headers
        if not (token := headers.get("mcp-session-id")):
            version = headers.get("mcp-protocol-version")
            profile = profile_of(version if version in protocol.LEGACY else protocol.UNSTATED)
            return Client(agent, server or None, None, profile, headers)
        if (found := self._connections.find(agent, token)) is None:
            raise Rejected(404, "this MCP session is not known; initialize a new one")
        return Client(agent, server or None, *found, headers)

    async def _outside_a_request(self, request: Request, client: Client) -> Response | None:
        if request.method not in ("GET", "DELETE") or client.connection is None:
            raise Rejected(405, "send MCP messages with POST; GET and DELETE need an Mcp-Session-Id", {"allow": "POST"})
        if request.method == "DELETE":
            self._connections.end(client.connection)
            self._door.goodbye(client.agent, client.connection)
            return Response(200, headers={})
        exchange = self._door.exchange(client, {}, {}, partial(streams.notify, request))
        request.on_gone(exchange.leave)
        streams.send(request, None)
        self._open.add(request)
        await self._door.stand(exchange)
        return None


def _rejection(rejected: Rejected, id: Raw) -> Response:
    return Response(rejected.status, RpcError(protocol.INVALID_REQUEST, str(rejected)).answer.to(id), rejected.headers)
