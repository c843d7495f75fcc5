"""The MCP door: it turns each request into an answer, and each `tools/call` into a `Call`. It decides nothing."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec import Raw, Struct

from sayso.broker import Broker
from sayso.catalog import Catalog
from sayso.clock import call_id
from sayso.pipeline import Pipeline
from sayso.ports import Result, Tracer
from sayso_adapters.mcp import protocol, spans, wire
from sayso_adapters.mcp.door import envelope
from sayso_adapters.mcp.door.envelope import Client
from sayso_adapters.mcp.exchange import Exchange, Framing
from sayso_adapters.mcp.protocol import INVALID_PARAMS
from sayso_adapters.mcp.upstream.servers import Servers
from sayso_adapters.mcp.wire import Message, RpcError
from sayso_policies.values import Call

_CAPABILITIES = {"tools": {"listChanged": True}}
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}  # Lists depend on the key, and on a policy that may change.
_READ_PARAMS = frozenset(("name", "arguments", "_meta"))
_FIRST_LIST_SECONDS = 10.0


class Answer(Struct, frozen=True):
    """A result, or with `error` the code of a JSON-RPC error, as JSON text."""

    body: bytes
    error: int | None = None

    def to(self, id: Raw) -> bytes:
        return wire.result(id, self.body) if self.error is None else wire.error(id, self.body)


_Method = Callable[[Client, Exchange], Awaitable[Answer | None]]


class Door:
    def __init__(self, broker: Broker, pipeline: Pipeline, servers: Servers, tracer: Tracer | None) -> None:
        self._broker, self._pipeline, self._servers, self._tracer = broker, pipeline, servers, tracer
        both: dict[str, _Method] = {"tools/call": self._call_tool, "tools/list": self._list_tools}
        self._methods: Mapping[bool, Mapping[str, _Method]] = {
            False: both | {"initialize": self._initialize, "ping": self._ping},
            True: both | {"server/discover": self._discover},
        }
        self._listed: Catalog | None = None
        self._lists: dict[tuple[str, str | None], Raw] = {}

    async def answer(self, message: Message, client: Client, exchange: Exchange) -> Answer | None:
        """None when the client has cancelled the request. Raises `RpcError`."""
        name = message.method or ""
        if (method := self._methods[exchange.modern].get(name)) is None:
            raise RpcError(protocol.METHOD_NOT_FOUND, f'the method "{name[:100]}" is not served')
        if self._tracer is None:
            return await method(client, exchange)
        tool = (wire.value(exchange.params.get("name"), str) or "")[:200] if name == "tools/call" else None
        title, attributes = spans.describe(name, tool, client.headers.get("mcp-protocol-version", protocol.UNSTATED))
        attributes |= {"jsonrpc.request.id": bytes(message.id)[:200].decode(errors="replace").strip('"')}
        attributes |= {"network.transport": "tcp", "network.protocol.name": "http"}
        attributes |= {"mcp.session.id": client.connection} if client.connection else {}
        with self._tracer.span(title, attributes, "server", envelope.trace_carriers(client, exchange.meta)) as span:
            try:
                return await method(client, exchange)
            except RpcError as error:
                spans.fail(span, error.code)
                raise

    def tools(self, agent: str, server: str | None) -> Raw:
        """The definitions that an agent is shown, as a JSON array."""
        catalog = self._broker.catalog
        if catalog is not self._listed:
            self._listed, self._lists = catalog, {}
        if (agent, server) not in self._lists:
            names = [name for name in catalog.offered(agent) if server in (None, catalog.tools[name].server)]
            texts = {name: self._broker.redactor.for_agent(catalog.pins[name].pinned.text) for name in names}
            self._lists[agent, server] = wire.raw(
                [
                    Raw(text) if server else (wire.members(text) or {}) | {"name": wire.raw(catalog.exposed[name])}
                    for name, text in texts.items()
                ]
            )
        return self._lists[agent, server]

    async def _call_tool(self, client: Client, exchange: Exchange) -> Answer | None:
        params = exchange.params
        if (name := wire.value(params.get("name"), str)) is None:
            raise RpcError(INVALID_PARAMS, '"name" must be the name of a tool')
        if not _READ_PARAMS.issuperset(params):
            extras = {key: value for key, value in params.items() if key not in _READ_PARAMS}
            # Some JSON readers ignore case, and would run what these say instead of what was checked.
            if twin := next((key for key in extras if key.casefold() in _READ_PARAMS), None):
                raise RpcError(INVALID_PARAMS, f'"{twin}" could be taken for "{twin.casefold()}"')
            exchange.extras = wire.encode(extras)
        arguments = params.get("arguments", wire.NULL)
        call = Call(
            id=call_id(),
            agent=client.agent,
            subject=envelope.subject_of(client, exchange.meta),
            session=envelope.session_of(client, exchange.meta),
            door="mcp",
            tool=f"{client.server}.{name}" if client.server else name,
            input=b"{}" if arguments == wire.NULL else bytes(arguments),
            trace=self._trace(client, exchange),
        )
        result = await self._pipeline.run(call, exchange)
        if self._tracer:
            spans.conclude(self._tracer.current(), result)
        return _answer(result, exchange.modern)

    def _trace(self, client: Client, exchange: Exchange) -> str | None:
        if self._tracer:
            return self._tracer.current().trace_id
        # With tracing off the log still names the caller's trace, and the server still continues it.
        for carrier in envelope.trace_carriers(client, exchange.meta):
            if trace := spans.trace_id(carrier):
                exchange.meta |= {key: wire.raw(text) for key, text in carrier.items()}
                return trace
        return None

    async def _list_tools(self, client: Client, exchange: Exchange) -> Answer:
        unseen = [name for name in self._broker.catalog.unseen if client.server in (None, name)]
        await self._servers.first_look(unseen, _FIRST_LIST_SECONDS)
        tools = {"tools": self.tools(client.agent, client.server)}
        return _complete(tools | _UNCACHED) if exchange.modern else Answer(wire.encode(tools))

    async def _initialize(self, client: Client, exchange: Exchange) -> Answer:
        if (asked := wire.value(exchange.params.get("protocolVersion"), str)) is None:
            raise RpcError(INVALID_PARAMS, '"protocolVersion" is missing')
        version = asked if asked in protocol.LEGACY else protocol.LEGACY[-1]
        return Answer(
            wire.encode({"protocolVersion": version, "capabilities": _CAPABILITIES, "serverInfo": protocol.IDENTITY})
        )

    async def _discover(self, client: Client, exchange: Exchange) -> Answer:
        return _complete({"supportedVersions": protocol.MODERN, "capabilities": _CAPABILITIES} | _UNCACHED)

    async def _ping(self, client: Client, exchange: Exchange) -> Answer:
        return Answer(b"{}")


def _complete(result: Mapping[str, Any]) -> Answer:
    return Answer(wire.encode({**result, "resultType": "complete", "_meta": {protocol.SERVER_INFO: protocol.IDENTITY}}))


def _answer(result: Result, modern: bool) -> Answer | None:
    if refusal := result.refusal:
        if refusal.code == "UNKNOWN_TOOL":
            raise RpcError(INVALID_PARAMS, refusal.text)
        # No structuredContent: clients check that against the tool's output schema even in an error.
        failed = {"content": [{"type": "text", "text": refusal.text}], "isError": True}
        return _complete(failed) if modern else Answer(wire.encode(failed))
    if not isinstance(framing := result.wire, Framing):
        return None
    if framing.is_error:
        return Answer(result.content, wire.value((wire.members(result.content) or {}).get("code"), int) or 0)
    if modern and not framing.typed:
        return Answer(b'{"resultType":"complete"%b%b' % (b"," * (result.content != b"{}"), result.content[1:]))
    return Answer(result.content)
