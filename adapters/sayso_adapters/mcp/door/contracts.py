"""A contract and its results, as MCP has them."""

from typing import TYPE_CHECKING, Any

from msgspec import Raw

from sayso.contracts import wording
from sayso.ports import Receipt, Result
from sayso_adapters.mcp import wire

if TYPE_CHECKING:
    from sayso.contracts.contract import Contract


def definition(contract: "Contract") -> bytes:
    spec, effect = contract.spec, contract.runs_as.spec.effect
    return wire.encode(
        {
            "name": spec.name,
            "description": wording.description(contract),
            "inputSchema": contract.offered.enforced,
            "outputSchema": contract.published_output,
            "annotations": {
                "readOnlyHint": effect == "read",
                "destructiveHint": effect in ("destructive", "unknown"),
                "idempotentHint": contract.runs_as.spec.repeatable or bool(contract.runs_as.spec.idempotency),
            },
            "_meta": {"sayso/version": spec.version} | ({} if spec.deprecated is None else {"sayso/deprecated": True}),
        }
    )


def tool_result(result: Result, receipt: Receipt) -> dict[str, Any]:
    """The model reads the text, and the application `_meta`."""
    meta: dict[str, Any] = {"sayso/operation": receipt.operation, "sayso/version": receipt.version}
    notes = []
    if receipt.repeat:
        meta["sayso/repeat"] = True
        notes.append(f"Nothing ran now: this is the answer of the earlier operation {receipt.operation}.")
    if receipt.evidence:
        meta["sayso/evidence"] = Raw(receipt.evidence)
        notes.append(f"Evidence for the operation {receipt.operation}: {receipt.evidence.decode()}")
    if receipt.deprecation:
        meta["sayso/deprecated"] = True
        notes.append(receipt.deprecation)
    if result.status == "fallback":
        meta["sayso/fallback"] = True
    if result.refusal or receipt.code:
        text = (
            result.refusal.text
            if result.refusal
            else f"{receipt.code}: {wire.value(wire.at(result.content, 'message'), str)}"
        )
        rest: dict[str, Any] = {"isError": True}
    else:
        text, rest = result.content.decode(), {"structuredContent": Raw(result.content)}
    content = [{"type": "text", "text": text}, *([{"type": "text", "text": "\n".join(notes)}] if notes else ())]
    return {"content": content, **rest, "_meta": meta}
