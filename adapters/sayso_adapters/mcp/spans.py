"""MCP's semantic conventions for spans, which the door and the servers' side share."""

import re
from collections.abc import Mapping

from sayso.ports import Result, Span
from sayso_adapters.mcp import wire
from sayso_adapters.mcp.exchange import Framing

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?:-.*)?")


def describe(method: str, tool: str | None, version: str | None) -> tuple[str, dict[str, str | int]]:
    """A span's name and first attributes."""
    attributes: dict[str, str | int] = {"mcp.method.name": method, "mcp.protocol.version": version or ""}
    if tool is None:
        return method, attributes
    return f"{method} {tool}", attributes | {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}


def conclude(span: Span, result: Result) -> None:
    if isinstance(result.wire, Framing) and result.wire.is_error:
        fail(span, wire.value((wire.members(result.content) or {}).get("code"), int))
    elif result.status != "ok":
        span.fail("cancelled" if result.status == "cancelled" else "tool_error")


def fail(span: Span, code: int | None) -> None:
    span.annotate({"rpc.status_code": str(code)})
    span.fail(str(code))


def trace_id(carrier: Mapping[str, str]) -> str | None:
    found = _TRACEPARENT.fullmatch(carrier.get("traceparent", ""))
    return found[1] if found else None
