"""A server's tool as a handler."""

import json
from fnmatch import fnmatchcase

from msgspec import Raw
from msgspec.structs import replace

from sayso.contracts.attempts import Attempt, Reply
from sayso.ports import Result
from sayso_adapters.handlers.bodies import MOST_MESSAGE, as_object
from sayso_adapters.mcp import wire
from sayso_adapters.mcp.exchange import Framing
from sayso_adapters.mcp.upstream.servers import Servers


async def call(servers: Servers, attempt: Attempt) -> Reply:
    handler, caller = attempt.contract.handler, attempt.caller.detached()
    assert handler and handler.spec.tool
    attempt.stop = caller.leave
    fields = dict(attempt.fields)
    result = await servers.invoke(
        replace(attempt.call, tool=handler.spec.tool, input=wire.encode(fields), args=fields), caller
    )
    if result.refusal or not isinstance(result.wire, Framing):
        why = result.refusal.why.rstrip(".") if result.refusal else "it was cancelled"
        return Reply("unsent" if result.status == "refused" else "lost", why=why[:1].lower() + why[1:], again=0)
    if result.wire.asked_by:
        return Reply("broke", result.content, "its tool asked for input, which a contract cannot give")
    if result.status == "ok":
        return Reply("returned", output_of(result, as_text="text" in attempt.contract.output.shape.names))
    text = wire.value(wire.at(result.content, "message"), str) or _text(result)
    for pattern, code in sorted(handler.spec.errors.items(), key=lambda entry: -len(entry[0])):
        if fnmatchcase(text[:2000].lower(), f"*{pattern.lower()}*"):
            return Reply("failed", result.content, text if len(text) <= MOST_MESSAGE else "", code)
    return Reply("broke", result.content, "it failed with an error that it does not declare")


def output_of(result: Result, *, as_text: bool) -> bytes:
    """Its structured content, else the JSON in its text, else that text."""
    if result.structured and Raw(result.structured) != wire.NULL:
        return as_object(result.structured, is_json=True)
    text = _text(result).encode()
    return as_object(text, is_json=not as_text and text.lstrip()[:1] in (b"{", b"["))


def _text(result: Result) -> str:
    blocks = wire.elements(wire.at(result.content, "content")) or ()
    texts = (wire.at(block, "text") or wire.at(block, "resource", "text") for block in blocks)
    return (
        "\n".join(
            json.loads(bytes(text).decode(errors="replace")) for text in texts if text and bytes(text)[:1] == b'"'
        )
        .encode(errors="replace")
        .decode()
    )
