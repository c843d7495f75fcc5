"""A contract and its results, as MCP has them."""

from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct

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


class _Text(Struct, tag_field="type", tag="text", gc=False):
    text: str


class _Meta(Struct, omit_defaults=True, gc=False, rename=lambda name: f"sayso/{name}"):
    operation: str
    version: str
    repeat: bool = False
    deprecated: bool = False
    fallback: bool = False
    evidence: Raw | None = None


def tool_result(result: Result, receipt: Receipt) -> dict[str, Any]:
    """The model reads the text, and the application `_meta`."""
    evidence = Raw(receipt.evidence) if receipt.evidence else None
    meta = _Meta(
        receipt.operation,
        receipt.version,
        receipt.repeat,
        bool(receipt.deprecation),
        result.status == "fallback",
        evidence,
    )
    notes = (_notes(receipt),) if receipt.repeat or evidence or receipt.deprecation else ()
    if not (result.refusal or receipt.code):
        return {
            "content": (_Text(result.content.decode()), *notes),
            "structuredContent": Raw(result.content),
            "_meta": meta,
        }
    text = (
        result.refusal.text
        if result.refusal
        else f"{receipt.code}: {wire.value(wire.at(result.content, 'message'), str)}"
    )
    return {"content": (_Text(text), *notes), "isError": True, "_meta": meta}


def _notes(receipt: Receipt) -> _Text:
    lines = (
        receipt.repeat and f"Nothing ran now: this is the answer of the earlier operation {receipt.operation}.",
        receipt.evidence and f"Evidence for the operation {receipt.operation}: {receipt.evidence.decode()}",
        receipt.deprecation,
    )
    return _Text("\n".join(line for line in lines if isinstance(line, str)))
