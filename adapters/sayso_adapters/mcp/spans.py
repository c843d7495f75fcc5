"""MCP's semantic conventions for spans, which the door and the servers' side share."""

import re
from collections.abc import Mapping

from sayso.ports import Result, Span
from sayso_adapters.mcp.exchange import Framing
from sayso_adapters.mcp.protocol import TRACE_FIELDS

_TARGETS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name", "resources/read": "mcp.resource.uri"}
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?:-.*)?")


def describe(method: str, target: str | None, version: str | None) -> tuple[str, dict[str, str | int]]:
    """A span's name and first attributes. `target` is the tool, prompt or URI, where the method has one."""
    attributes: dict[str, str | int] = {"mcp.method.name": method, "mcp.protocol.version": version or ""}
    if target is None or method not in _TARGETS:
        return method, attributes
    attributes[_TARGETS[method]] = target[:200]
    if method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"
    return method if method == "resources/read" else f"{method} {target[:200]}", attributes


def conclude(span: Span, result: Result) -> None:
    if isinstance(result.wire, Framing) and result.wire.error is not None:
        fail(span, result.wire.error)
    elif result.status != "ok":
        span.fail("cancelled" if result.status == "cancelled" else "tool_error")


def fail(span: Span, code: int | None) -> None:
    span.annotate({"rpc.status_code": str(code)})
    span.fail(str(code))


def carriers_in(headers: Mapping[str, str]) -> tuple[dict[str, str], ...]:
    if "traceparent" not in headers:
        return ()
    return ({key: text for key in TRACE_FIELDS if (text := headers.get(key)) and text.isascii()},)


def trace_id(carrier: Mapping[str, str]) -> str | None:
    found = _TRACEPARENT.fullmatch(carrier.get("traceparent", ""))
    return found[1] if found else None
