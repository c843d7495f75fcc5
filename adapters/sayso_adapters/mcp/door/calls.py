"""Requests that are calls: to a tool, for a prompt, or for a resource."""

from collections.abc import Awaitable, Callable

from sayso.broker import Broker
from sayso.clock import call_id
from sayso.pipeline import Pipeline
from sayso.ports import Refusal, Result, Tracer
from sayso_adapters.mcp import eras, protocol, spans, wire
from sayso_adapters.mcp.door import contracts, envelope
from sayso_adapters.mcp.door.directory import Directory
from sayso_adapters.mcp.exchange import Exchange, Framing
from sayso_adapters.mcp.protocol import INVALID_PARAMS
from sayso_adapters.mcp.wire import Answer, RpcError
from sayso_policies.values import Call


class Calls:
    """`vet` decides the sampling requests in a result that asks for input."""

    def __init__(
        self,
        broker: Broker,
        pipeline: Pipeline,
        directory: Directory,
        tracer: Tracer | None,
        vet: Callable[[Exchange, str, bytes], Awaitable[Refusal | None]],
    ) -> None:
        self._broker, self._pipeline, self._directory = broker, pipeline, directory
        self._tracer, self._vet = tracer, vet

    async def tool(self, exchange: Exchange) -> Answer | None:
        name, server = _target(exchange, "name"), exchange.client.server
        arguments = exchange.params.get("arguments", wire.NULL)
        input = b"{}" if arguments == wire.NULL else bytes(arguments)
        # No tool's name has a colon before its dot, so this keeps `resource:SERVER` from being called as one.
        spelling = f"{server}.{name}" if server else f".{name}" if ":" in name.partition(".")[0] else name
        if spelling in self._broker.catalog.contracts.versions:
            exchange.idempotency_key = envelope.idempotency_key(exchange)
            exchange.viewers = (exchange.home[2], exchange.client.connection)
        result = await self._run(exchange, spelling, input)
        if result.receipt:
            answer = contracts.tool_result(result, result.receipt)
            return Answer(wire.encode(eras.result_for(exchange.profile, "tools/call", answer)))
        if (refusal := result.refusal) and refusal.code != "UNKNOWN_TOOL":
            # No structuredContent: clients check that against the tool's output schema even in an error.
            failed = {"content": wire.raw([{"type": "text", "text": refusal.text}]), "isError": wire.raw(True)}
            return Answer(wire.encode(eras.result_for(exchange.profile, "tools/call", failed)))
        return _answer(result)

    async def prompt(self, exchange: Exchange) -> Answer | None:
        name = _target(exchange, "name")
        server, own = await self._directory.prompt(name, exchange)
        arguments = {key: value for key, value in exchange.params.items() if key == "arguments" and value != wire.NULL}
        result = await self._run(exchange, f"prompt:{server}", wire.encode({"name": own, **arguments}))
        if not server and result.refusal and result.refusal.code == "UNKNOWN_TOOL":
            raise RpcError(INVALID_PARAMS, f'there is no prompt "{name[:200]}"')
        return _answer(result)

    async def resource(self, exchange: Exchange) -> Answer | None:
        uri = _target(exchange, "uri")
        for server, own in await self._directory.resource(uri, exchange) or [("", uri)]:
            result = await self._run(exchange, f"resource:{server}", wire.encode({"uri": own}))
            if result.status != "error" and not (result.refusal and result.refusal.code == "UNAVAILABLE"):
                break
        if not server and result.refusal and result.refusal.code == "UNKNOWN_TOOL":
            code = INVALID_PARAMS if exchange.profile.modern else protocol.RESOURCE_NOT_FOUND
            raise RpcError(code, "no server has this resource", {"uri": uri})
        return _answer(result)

    async def _run(self, exchange: Exchange, tool: str, input: bytes) -> Result:
        call = call_of(exchange, tool, input, trace=self._trace(exchange))
        exchange.call_id = call.id
        result = await self._pipeline.run(call, exchange)
        if isinstance(result.wire, Framing) and result.wire.asked_by:
            refusal = await self._vet(exchange, result.wire.asked_by, result.content)
            result = refusal.result() if refusal else result
        if self._tracer:
            spans.conclude(self._tracer.current(), result)
        return result

    def _trace(self, exchange: Exchange) -> str | None:
        if self._tracer:
            return self._tracer.current().trace_id
        # With tracing off the log still names the caller's trace, and the server still continues it.
        for carrier in envelope.trace_carriers(exchange.headers, exchange.meta):
            if trace := spans.trace_id(carrier):
                exchange.meta |= {key: wire.raw(text) for key, text in carrier.items()}
                return trace
        return None


def call_of(exchange: Exchange, tool: str, input: bytes, parent: str | None = None, trace: str | None = None) -> Call:
    return Call(
        id=call_id(),
        agent=exchange.client.agent,
        subject=exchange.subject,
        session=exchange.session,
        door="mcp",
        tool=tool,
        input=input,
        parent=parent,
        trace=trace,
    )


def _target(exchange: Exchange, key: str) -> str:
    """What a call names. Its other parameters are noted for the log."""
    params = exchange.params
    if (name := wire.value(params.get(key), str)) is None:
        raise RpcError(INVALID_PARAMS, f'"{key}" must be a string')
    checked = (key, "_meta") if key == "uri" else (key, "arguments", "_meta")
    if extras := {other: value for other, value in params.items() if other not in checked}:
        # Some JSON readers ignore case, and would run what these say instead of what was checked.
        if twin := next((other for other in extras if other.casefold() in checked), None):
            raise RpcError(INVALID_PARAMS, f'"{twin}" could be taken for "{twin.casefold()}"')
        exchange.extras = wire.encode(extras)
    return name


def refused(refusal: Refusal) -> RpcError:
    """A refusal where MCP has no failed result to carry it."""
    if refusal.code == "UNKNOWN_TOOL":
        return RpcError(INVALID_PARAMS, refusal.text)
    return RpcError(protocol.REFUSED, refusal.text, {"code": refusal.code})


def _answer(result: Result) -> Answer | None:
    if result.refusal:
        return refused(result.refusal).answer
    return Answer(result.content, result.wire.error) if isinstance(result.wire, Framing) else None
