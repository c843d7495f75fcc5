"""A call as a server is sent it, and the server's response as a result."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from sayso.ports import Fault, Refusal, Result
from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.exchange import Exchange, Framing
from sayso_adapters.mcp.wire import Members, Message
from sayso_policies.values import Call

_OURS = {protocol.SESSION, protocol.SUBJECT, protocol.LOG_LEVEL}
_ENVELOPE = {protocol.VERSION, protocol.CAPABILITIES, protocol.CLIENT_INFO}
# Sampling and tasks would carry prompts and results past the pipeline.
_PASSED_CAPABILITIES = ("elicitation", "roots")
_FRAMINGS = {(is_error, typed): Framing(is_error, typed) for is_error in (False, True) for typed in (False, True)}


def call_params(call: Call, exchange: Exchange) -> dict[str, Any]:
    params: dict[str, Any] = {**exchange.params, "name": call.tool.partition(".")[2]}
    params.pop("_meta", None)
    params.pop("task", None)
    if "arguments" in params or call.args:
        params["arguments"] = Raw(call.input)
    return params


def call_meta(exchange: Exchange, modern: bool) -> dict[str, Any]:
    if not exchange.meta:
        return {}
    meta: dict[str, Any] = {
        key: value for key, value in exchange.meta.items() if key not in _OURS and (modern or key not in _ENVELOPE)
    }
    if protocol.CAPABILITIES in meta:
        offered = wire.members(meta[protocol.CAPABILITIES]) or {}
        meta[protocol.CAPABILITIES] = {name: offered[name] for name in _PASSED_CAPABILITIES if name in offered}
    return meta


def param_headers(schema: Mapping[str, Any] | None, args: Mapping[str, Any]) -> dict[str, str]:
    """The `Mcp-Param-*` headers, built from the arguments that were checked and never from the client's own."""
    from mcp.shared import inbound

    if inbound.find_invalid_x_mcp_header(schema):
        return {}
    return inbound.mcp_param_headers(inbound.x_mcp_header_map(schema), args)


def result_of(response: Message, exchange: Exchange, notice: str | None) -> Result:
    if (result := response.result) is None:
        code = wire.value((response.error or {}).get("code"), int)
        fault: Fault = "model" if code == protocol.INVALID_PARAMS else "upstream"
        return Result("error", wire.encode(response.error), fault, _FRAMINGS[True, False])
    typed = "resultType" in result
    if typed and not exchange.modern:
        if wire.value(result["resultType"], str) != "complete":
            why = "The server asked for input in a way that this client's MCP revision does not have."
            return Refusal("OUTCOME_UNKNOWN", why, "upstream").result()
        result, typed = _without_envelope(result), False
    if notice and (content := wire.elements(result.get("content"))) is not None:
        result["content"] = wire.raw([*content, {"type": "text", "text": notice}])
    failed = result.get("isError") == _TRUE
    return Result(
        "error" if failed else "ok", wire.encode(result), "upstream" if failed else None, _FRAMINGS[False, typed]
    )


def _without_envelope(result: Members) -> Members:
    plain = {key: value for key, value in result.items() if key != "resultType"}
    if (meta := wire.members(plain.get("_meta"))) and meta.pop(protocol.SERVER_INFO, None):
        plain["_meta"] = wire.raw(meta)
        if not meta:
            del plain["_meta"]
    return plain


_TRUE = Raw(b"true")
