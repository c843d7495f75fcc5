"""A server's results and errors in the terms of a client's revision. Within one revision, nothing changes."""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from sayso_adapters.mcp import protocol, wire
from sayso_adapters.mcp.exchange import Profile
from sayso_adapters.mcp.wire import Members

COMPLETE, INPUT_REQUIRED = Raw(b'"complete"'), Raw(b'"input_required"')

_PRIVATE, _ZERO = Raw(b'"private"'), Raw(b"0")
_MODERN_ONLY = ("resultType", "ttlMs", "cacheScope")
_CACHEABLE = {
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/read",
}
_FIRST_IN = {"audio": "2025-03-26", "resource_link": "2025-06-18"}  # Kinds of content that older clients reject.


def result_for(client: Profile, method: str, result: Members, version: str | None = None) -> Members:
    """`version` is the revision that the result was given in, if a server gave it."""
    if client.modern:
        result = {"resultType": COMPLETE, **result}
        if method in _CACHEABLE and result["resultType"] == COMPLETE:
            # What a client may see depends on its key, so no shared cache may keep it.
            result = {"ttlMs": _ZERO, **result, "cacheScope": _PRIVATE}
        return result
    if version is None or version == client.version:
        return result
    if version in protocol.MODERN:
        result = {key: value for key, value in result.items() if key not in _MODERN_ONLY}
        if (meta := wire.members(result.get("_meta"))) and meta.pop(protocol.SERVER_INFO, None):
            result["_meta"] = wire.raw(meta)
            if not meta:
                del result["_meta"]
        if bytes(result.get("structuredContent", b"{"))[:1] != b"{":
            del result["structuredContent"]
    if client.version < max(_FIRST_IN.values()) and (blocks := wire.elements(result.get("content"))):
        result = result | {"content": wire.raw([_block_for(client, block) for block in blocks])}
    if client.version < max(_FIRST_IN.values()) and (messages := wire.elements(result.get("messages"))):
        turns = [wire.members(message) or {} for message in messages]
        result = result | {
            "messages": wire.raw([{**t, "content": _block_for(client, t.get("content", wire.NULL))} for t in turns])
        }
    return result


def error_for(client: Profile, method: str, error: Members, version: str | None) -> Members:
    code = wire.value(error.get("code"), int)
    if client.modern and code == protocol.RESOURCE_NOT_FOUND:
        return error | {"code": wire.raw(protocol.INVALID_PARAMS)}
    missing = method == "resources/read" and code == protocol.INVALID_PARAMS and wire.at(error.get("data"), "uri")
    if missing and version in protocol.MODERN and not client.modern:
        return error | {"code": wire.raw(protocol.RESOURCE_NOT_FOUND)}
    return error


def pages_to_visit(error: Members) -> Members | None:
    """A legacy server's demand that the user open some pages first, as the modern result that asks for the same."""
    if wire.value(error.get("code"), int) != protocol.URL_ELICITATION_REQUIRED:
        return None
    pages = wire.elements(wire.at(error.get("data"), "elicitations")) or []
    requests = {f"sayso-page-{n}": {"method": "elicitation/create", "params": page} for n, page in enumerate(pages)}
    return {"resultType": INPUT_REQUIRED, "inputRequests": wire.raw(requests)} if requests else None


def question_for(client: Profile, params: Members) -> Mapping[str, Any]:
    if not client.modern and wire.value(params.get("mode"), str) == "url":
        return {"elicitationId": secrets.token_hex(8), **params}  # The modern era has dropped it.
    return params


def tool_for(client: Profile, definition: bytes) -> bytes:
    """A legacy client rejects a whole list for one output schema that is not of an object."""
    if client.modern or b'"outputSchema"' not in definition:
        return definition
    fields = wire.members(definition) or {}
    if "outputSchema" not in fields or wire.value(wire.at(fields["outputSchema"], "type"), str) == "object":
        return definition
    return wire.encode({key: value for key, value in fields.items() if key != "outputSchema"})


def _block_for(client: Profile, block: Raw) -> object:
    kind = wire.value(wire.at(block, "type"), str) or ""
    if client.version >= _FIRST_IN.get(kind, ""):
        return block
    text = (
        bytes(block).decode(errors="replace") if kind == "resource_link" else f"[{kind}, which this client cannot take]"
    )
    return {"type": "text", "text": text}
