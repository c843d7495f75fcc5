"""Holding a handler's reply to its contract, and an answer to the version that the caller was promised."""

from decimal import Decimal
from typing import Any

import msgspec
from msgspec.structs import replace

from sayso.contracts.attempts import Reply, Unworkable
from sayso.contracts.contract import Contract
from sayso.contracts.once import Answer
from sayso.contracts.wording import FALLBACK, FALLBACK_FIELD
from sayso.ports import Fault, Refusal, listed
from sayso_policies.arguments import LongNumber, fraction

_NO_OBJECT = ({"text"}, {"result"})  # How a handler gives what is not an object.


def _number(literal: str) -> float | Decimal:
    return Decimal(literal) if type(value := fraction(literal)) is LongNumber else float(value)


decode = msgspec.json.Decoder(float_hook=_number).decode
encode = msgspec.json.Encoder(decimal_format="number").encode


class Broken(Exception):
    """The contract was not kept. `why` is for the agent, and `detail`, which may quote values, for the log."""

    def __init__(self, why: str, detail: str = "") -> None:
        self.why, self.detail = why, detail


def answer_to(reply: Reply, contract: Contract, args: dict[str, Any]) -> tuple[Answer, bool]:
    """The answer, and whether it is all of what came back. Raises `Broken`."""
    spec = contract.spec
    if reply.kind == "returned":
        assert contract.handler
        value = _decoded(reply.body)
        try:
            mapper = contract.handler.output if isinstance(value, dict) else None
            output = mapper.build({"args": args, "result": value}) if mapper else value
        except Unworkable as error:
            raise Broken("its result could not be made into its output", str(error)) from None
        # To narrow a page of text to no fields at all would make a success of it.
        foreign = isinstance(output, dict) and output.keys() in _NO_OBJECT and (names := contract.output.shape.names)
        output = _fitted(
            output, contract, narrow=not (contract.handler.function or (foreign and names.isdisjoint(output)))
        )
        return Answer(spec.version, "ok", encode(output)), output is value
    if reply.kind == "failed":
        return _error(contract, reply.code, reply.why), not (spec.handler and spec.handler.errors)
    if reply.kind == "broke":
        raise Broken(reply.why)
    if reply.kind == "unfit":
        return refused(contract, Refusal.of_input(f"The arguments do not fit {contract}", reply.misfits)), True
    fault: Fault = "contract" if spec.handler and spec.handler.python else "upstream"
    if reply.kind == "unsent":
        return refused(
            contract, Refusal("UNAVAILABLE", f"{contract} is not available: {reply.why}.", fault)
        ), reply.body == b"null"
    why = f"The call went to {contract}, but {reply.why}."
    return refused(contract, Refusal("OUTCOME_UNKNOWN", why, fault)), reply.body == b"null"


def carried_back(answer: Answer, contract: Contract, args: dict[str, Any]) -> Answer:
    """An answer of the version that ran, as the version that migrates to it has it. Raises `Broken`."""
    migration = contract.migration
    if migration is None or answer.refusal:
        return answer
    if answer.code:
        error = _error(contract, migration.errors.get(answer.code, answer.code), decode(answer.content)["message"])
        return replace(error, evidence=answer.evidence)
    try:
        output = migration.output.build({"args": args, "result": decode(answer.content)})
    except Unworkable as error:
        raise Broken("its result could not be carried back to this version", str(error)) from None
    return replace(answer, version=contract.spec.version, content=encode(_fitted(output, contract, narrow=True)))


def repeated(answer: Answer, contract: Contract) -> Answer:
    """A stored answer for a repeat, which may have come to another version. Raises `Broken`."""
    if answer.refusal or answer.version == contract.spec.version:
        return answer
    if answer.code:
        return _error(contract, answer.code, decode(answer.content)["message"])
    return replace(answer, content=encode(_fitted(decode(answer.content), contract, narrow=True)))


def marked_as_fallback(output: bytes) -> bytes:
    return encode({FALLBACK_FIELD: FALLBACK, **decode(output)})


def refused(contract: Contract, refusal: Refusal, evidence: bytes | None = None) -> Answer:
    refusal = refusal.for_read() if contract.runs_as.spec.effect == "read" else refusal
    result = refusal.result()
    return Answer(contract.spec.version, result.status, result.content, result.fault, None, refusal, evidence)


def _decoded(body: bytes) -> Any:
    try:
        return decode(body)
    except (ValueError, RecursionError) as error:
        raise Broken("its result cannot be read", str(error)) from None


def _fitted(output: Any, contract: Contract, *, narrow: bool) -> Any:
    side = contract.output
    if side.fits(output) or side.fits(output := side.trimmed(output, narrow=narrow)):
        return output
    raise Broken("its result does not fit its output, and is withheld", listed(side.misfits(output, encode(output))))


def _error(contract: Contract, code: str | None, message: str) -> Answer:
    if code is None or code not in contract.spec.errors:
        raise Broken("it failed with an error that it does not declare", f"the error {code} is not declared")
    text = message or contract.spec.errors[code] or "The tool says no more."
    return Answer(contract.spec.version, "error", encode({"code": code, "message": text}), code=code)
