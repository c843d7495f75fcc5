"""The MCP door, whatever the transport: it turns each message into an answer, and decides nothing."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from msgspec import Raw

from sayso.broker import Broker
from sayso.pipeline import Pipeline
from sayso.ports import Refusal, Tracer
from sayso_adapters.mcp import eras, protocol, spans, wire
from sayso_adapters.mcp.door import envelope
from sayso_adapters.mcp.door.calls import Calls, refused
from sayso_adapters.mcp.door.directory import LISTS, Directory
from sayso_adapters.mcp.door.introductions import introduction
from sayso_adapters.mcp.door.listening import Listening
from sayso_adapters.mcp.door.questions import Questions
from sayso_adapters.mcp.door.tool_lists import ToolLists
from sayso_adapters.mcp.exchange import Client, Exchange
from sayso_adapters.mcp.upstream.link import Cancelled
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_adapters.mcp.upstream.transport import Trouble
from sayso_adapters.mcp.wire import Answer, Members, Message, RpcError

_Method = Callable[[Exchange], Awaitable[Answer | None]]


class Door:
    def __init__(self, broker: Broker, pipeline: Pipeline, servers: Servers, tracer: Tracer | None) -> None:
        self._broker, self._servers, self._tracer = broker, servers, tracer
        self._directory, self._tools = Directory(broker, servers), ToolLists(broker, servers)
        self._questions, self._listening = Questions(pipeline), Listening(broker, pipeline, servers, self._directory)
        self._cancellable: dict[tuple[str, bytes], Exchange] = {}
        servers.listeners.tools_of = self._tools.parts
        calls = Calls(broker, pipeline, self._directory, tracer, self._questions.vet)
        both: dict[str, _Method] = {
            "tools/call": calls.tool,
            "prompts/get": calls.prompt,
            "resources/read": calls.resource,
            "tools/list": self._list_tools,
            "completion/complete": self._complete,
            **{method: partial(self._list, method) for method in LISTS},
        }
        legacy: dict[str, _Method] = {
            "initialize": self._initialize,
            "ping": self._ping,
            "logging/setLevel": self._listening.set_level,
            "resources/subscribe": self._listening.subscribe,
            "resources/unsubscribe": self._listening.unsubscribe,
        }
        self._methods: Mapping[bool, Mapping[str, _Method]] = {
            False: both | legacy,
            True: both | {"server/discover": self._discover},
        }

    def exchange(self, client: Client, params: Members, meta: Members, send: Callable[[bytes], bool]) -> Exchange:
        exchange = envelope.exchange_of(client, params, meta, send)
        if not client.profile.modern:
            exchange.ask, exchange.level = self._questions.ask_legacy, self._listening.level_of(client)
        return exchange

    async def answer(self, message: Message, exchange: Exchange) -> Answer | None:
        """None when the client has cancelled the request."""
        name, client = message.method or "", exchange.client
        method = self._methods[client.profile.modern].get(name)
        if name == "subscriptions/listen" and client.profile.modern:
            method = partial(self._listening.listen, id=message.id)
        if method is None:
            return RpcError(protocol.METHOD_NOT_FOUND, f'the method "{name[:100]}" is not served').answer
        key = (client.connection or "", bytes(message.id))
        if client.connection:
            self._cancellable[key] = exchange
        try:
            if client.profile.modern and name in protocol.NAMED_BY:
                return await self._questions.interview(name, exchange, partial(self._traced, method, message, exchange))
            return await (self._traced(method, message, exchange) if self._tracer else self._run(method, exchange))
        except RpcError as error:
            return error.answer
        finally:
            if self._cancellable.get(key) is exchange:
                del self._cancellable[key]

    def notified(self, message: Message, client: Client) -> None:
        """A client's notification, or its response to a server's question."""
        if message.method is None:
            self._questions.answered(client, message)
        elif message.method == "notifications/cancelled":
            id = bytes((message.params or {}).get("requestId", b""))
            if exchange := self._cancellable.get((client.connection or "", id)):
                exchange.leave()
        elif message.method == "notifications/roots/list_changed":
            self._servers.tell(self.exchange(client, {}, {}, lambda _: False).home, message.method, message.params)
        elif not message.method.startswith("notifications/"):
            raise RpcError(protocol.INVALID_REQUEST, 'a request needs an "id"', status=400)

    async def stand(self, exchange: Exchange) -> None:
        """Keep a legacy client's stream until it closes. A client that listens is alive, so its servers stay."""
        session = self._broker.sessions.enter(exchange.home)
        try:
            await self._listening.stand(exchange)
        finally:
            self._broker.sessions.leave(session)

    def goodbye(self, agent: str, connection: str) -> None:
        """A client has said that it is done, or its relay has gone."""
        for (owner, _), exchange in list(self._cancellable.items()):
            if owner == connection:
                exchange.leave()
        self._questions.client_left(connection)
        self._listening.end(lambda client: client.connection == connection)
        for home in self._servers.homes(agent, connection):
            self._servers.disconnect(home)

    def failures(self, exchange: Exchange) -> list[str]:
        return self._servers.failures(exchange)

    def end_listening(self) -> None:
        self._listening.end(lambda _: True)

    async def _traced(self, method: _Method, message: Message, exchange: Exchange) -> Answer | None:
        if self._tracer is None:
            return await self._run(method, exchange)
        name, client = message.method or "", exchange.client
        target = wire.value(exchange.params.get(protocol.NAMED_BY.get(name, "")), str)
        title, attributes = spans.describe(name, target, client.profile.version)
        attributes["jsonrpc.request.id"] = bytes(message.id)[:200].decode(errors="replace").strip('"')
        attributes |= (
            {"network.transport": "pipe"}
            if client.cwd
            else {"network.transport": "tcp", "network.protocol.name": "http"}
        )
        attributes |= {"mcp.session.id": client.connection} if client.connection else {}
        with self._tracer.span(
            title, attributes, "server", envelope.trace_carriers(client.headers, exchange.meta)
        ) as span:
            answer = await self._run(method, exchange)
            if answer and answer.error is not None:
                spans.fail(span, answer.error)
            return answer

    async def _run(self, method: _Method, exchange: Exchange) -> Answer | None:
        session = self._broker.sessions.enter(exchange.home)  # Its links go when it leaves memory.
        try:
            return await method(exchange)
        except RpcError as error:
            return error.answer
        except Cancelled:
            return None
        except Trouble as trouble:
            why = self._broker.redactor.text(f"The server is not available: {trouble}.")
            return refused(Refusal("UNAVAILABLE", why)).answer
        finally:
            self._broker.sessions.leave(session)

    async def _list_tools(self, exchange: Exchange) -> Answer:
        await self._tools.learn(exchange)
        tools = Raw(b"[%b]" % b",".join(self._tools.parts(exchange)))
        return Answer(wire.encode(eras.result_for(exchange.profile, "tools/list", {"tools": tools})))

    async def _list(self, method: str, exchange: Exchange) -> Answer:
        return Answer.of(await self._directory.page(method, exchange))

    async def _complete(self, exchange: Exchange) -> Answer:
        reference = wire.members(exchange.params.get("ref")) or {}
        call, key = (
            ("prompt", "name") if wire.value(reference.get("type"), str) == "ref/prompt" else ("resource", "uri")
        )
        if (name := wire.value(reference.get(key), str)) is None:
            raise RpcError(protocol.INVALID_PARAMS, '"ref" must name a prompt or a resource')
        directory = self._directory
        found = (
            [await directory.prompt(name, exchange)] if call == "prompt" else await directory.resource(name, exchange)
        )
        for server, own in found:
            if directory.may(exchange, call, server):
                params = {**exchange.params, "ref": reference | {key: wire.raw(own)}}
                params.pop("_meta", None)
                response = await self._servers.forward(server, "completion/complete", params, exchange)
                # The endpoint for all servers offers completion, whether or not this one does.
                if exchange.client.server or Answer.of(response).error != protocol.METHOD_NOT_FOUND:
                    return Answer.of(response)
        nothing = {"completion": wire.raw({"values": []})}
        return Answer(wire.encode(eras.result_for(exchange.profile, "completion/complete", nothing)))

    async def _initialize(self, exchange: Exchange) -> Answer:
        hello = await introduction(self._broker, self._servers, exchange)
        return Answer(wire.encode({"protocolVersion": exchange.profile.version, **hello}))

    async def _discover(self, exchange: Exchange) -> Answer:
        hello = await introduction(self._broker, self._servers, exchange)
        hello |= {
            "supportedVersions": wire.raw(protocol.MODERN),
            "_meta": wire.raw({protocol.SERVER_INFO: hello.pop("serverInfo")}),
        }
        return Answer(wire.encode(eras.result_for(exchange.profile, "server/discover", hello)))

    async def _ping(self, exchange: Exchange) -> Answer:
        return Answer(b"{}")
