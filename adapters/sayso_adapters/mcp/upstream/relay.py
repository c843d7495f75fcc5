"""One client request on one link: as the server is sent it, and its response as the client's revision has it."""

import asyncio
from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from sayso.ports import Fault, Result
from sayso_adapters.mcp import eras, protocol, wire
from sayso_adapters.mcp.exchange import Exchange, Framing, Unreachable
from sayso_adapters.mcp.upstream.lease import put
from sayso_adapters.mcp.upstream.link import Cancelled, Link
from sayso_adapters.mcp.upstream.transport import Lost, NotSent
from sayso_adapters.mcp.wire import Members, Message, RpcError
from sayso_policies.values import Call

_OURS = {
    protocol.SESSION,
    protocol.SUBJECT,
    protocol.IDEMPOTENCY_KEY,
    protocol.LOG_LEVEL,
    protocol.VERSION,
    protocol.CAPABILITIES,
    protocol.CLIENT_INFO,
}
_METHODS = {"resource": "resources/read", "prompt": "prompts/get"}
_MAX_ROUNDS = 100
_TRUE = Raw(b"true")
_FINISHED = Framing()


def request_of(call: Call, exchange: Exchange) -> tuple[str, str, dict[str, Any]]:
    """The server, the method and the parameters. What was checked replaces what the client wrote."""
    params: dict[str, Any] = dict(exchange.params)
    params.pop("_meta", None)
    params.pop("task", None)
    server, dot, own = call.tool.partition(".")
    if dot:
        params["name"] = own
        if "arguments" in params:
            params["arguments"] = Raw(call.input)
        return server, "tools/call", params
    what, _, server = call.tool.partition(":")
    key = protocol.NAMED_BY[_METHODS[what]]
    return server, _METHODS[what], params | (wire.members(call.input) or {}) | {key: call.args[key]}


def meta_of(exchange: Exchange, link: Link) -> dict[str, Any]:
    meta: dict[str, Any] = (
        {key: value for key, value in exchange.meta.items() if key not in _OURS} if exchange.meta else {}
    )
    if link.modern and (exchange.level or (not exchange.profile.modern and link.offers("logging"))):
        meta[protocol.LOG_LEVEL] = exchange.level or protocol.LEVELS[0]
    return meta


def param_headers(schema: Mapping[str, Any] | None, args: Mapping[str, Any]) -> dict[str, str]:
    """The `Mcp-Param-*` headers, built from the arguments that were checked and never from the client's own."""
    from mcp.shared import inbound

    if inbound.find_invalid_x_mcp_header(schema):
        return {}
    return inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), args)


async def converse(
    server: str,
    link: Link,
    method: str,
    params: Mapping[str, Any],
    timeout: float,
    meta: Mapping[str, Any],
    exchange: Exchange,
    headers: Mapping[str, str],
) -> Message:
    """The final response. A modern server's requests for input are put to a legacy client as its era does it."""
    response = await link.request(method, params, timeout, meta, exchange, headers)
    if exchange.profile.modern or not link.modern:
        return response
    for round in range(_MAX_ROUNDS):
        if response.result is None or response.result.get("resultType") != eras.INPUT_REQUIRED:
            return response
        again: dict[str, Any] = {key: value for key, value in response.result.items() if key == "requestState"}
        if requests := wire.members(response.result.get("inputRequests")):
            try:
                again["inputResponses"] = await _answers(server, requests, exchange)
            except RpcError as error:
                return Message(id=response.id, error=wire.members(error.answer.body))
        else:
            await asyncio.sleep(min(round / 20, 1))
        if exchange.gone:
            raise Cancelled
        try:
            response = await link.request(method, {**params, **again}, timeout, meta, exchange, headers)
        except NotSent as trouble:
            raise Lost(str(trouble), trouble.detail) from None  # An earlier round may have acted.
    raise Lost(f"it asked for input {_MAX_ROUNDS} times")


async def _answers(server: str, requests: Members, exchange: Exchange) -> Members:
    answers = {}
    for key, request in requests.items():
        method = wire.value(wire.at(request, "method"), str) or ""
        asking = asyncio.ensure_future(put(exchange, server, method, wire.members(wire.at(request, "params")) or {}))
        exchange.on_gone = asking.cancel
        await asyncio.wait([asking])
        if asking.cancelled():
            raise Cancelled if exchange.gone else Lost("Sayso is stopping")
        if isinstance(asking.exception(), Unreachable):
            raise RpcError(protocol.INVALID_REQUEST, f"the server needs {method}, which this client does not take")
        if (answer := asking.result()).error is not None:
            text = wire.value(wire.at(answer.body, "message"), str)
            raise RpcError(protocol.INTERNAL_ERROR, f"the server's {method} failed: {text}")
        answers[key] = Raw(answer.body)
    return answers


def for_client(method: str, response: Message, link: Link, exchange: Exchange) -> Message:
    client = exchange.profile
    result = response.result
    if result is None and client.modern and "elicitation/create" in client.questions:
        result = eras.pages_to_visit(response.error or {})
    if result is None:
        return Message(error=eras.error_for(client, method, response.error or {}, link.version))
    return Message(result=eras.result_for(client, method, result, link.version))


def result_of(server: str, response: Message, structured: Raw | None, notice: str | None) -> Result:
    if (result := response.result) is None:
        answer = wire.Answer.of(response)
        fault: Fault = "model" if answer.error in (protocol.INVALID_PARAMS, protocol.RESOURCE_NOT_FOUND) else "upstream"
        return Result("error", answer.body, fault, Framing(answer.error))
    if notice and (content := wire.elements(result.get("content"))) is not None:
        result["content"] = wire.raw([*content, {"type": "text", "text": notice}])
    if "inputRequests" in result or result.get("resultType", eras.COMPLETE) != eras.COMPLETE:
        return Result("ok", wire.encode(result), None, Framing(asked_by=server))
    if result.get("isError") == _TRUE:
        return Result("error", wire.encode(result), "upstream", _FINISHED)
    return Result("ok", wire.encode(result), None, _FINISHED, None, bytes(structured or wire.NULL))
