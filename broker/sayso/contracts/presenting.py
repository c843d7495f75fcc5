"""An answer as the caller's version has it, and all that the log is to keep of how it came about."""

from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from sayso.contracts import verdicts
from sayso.contracts.contract import Contract
from sayso.contracts.once import Answer
from sayso.contracts.verdicts import Broken, encode
from sayso.judgement import Judgement
from sayso.ports import Receipt, Record, Refusal, Result


class Account:
    """`came_back` is what the handler gave, where the answer is not all of that."""

    __slots__ = ("_veil", "came_back", "notes")

    def __init__(self, judged: Judgement) -> None:
        self._veil = judged.veil
        self.came_back: bytes | None = None
        self.notes: dict[str, Any] = {}

    def veiled(self, output: bytes, contract: Contract) -> bytes:
        return self._veil.json(output, contract.secret_output) if self._veil else output

    def violation(self, contract: Contract, broken: Broken) -> Answer:
        if broken.detail:
            self.notes["mismatch"] = broken.detail
        return verdicts.refused(
            contract, Refusal("CONTRACT_VIOLATION", f"{contract} broke its contract: {broken.why}.", "contract")
        )


def result_of(answer: Answer, account: Account, judged: Judgement, operation: str, *, repeat: bool) -> Result:
    called = judged.contract
    assert called
    failure = None
    if answer.refusal or called.migration:
        answer, failure = _for_version(called, answer, account, judged)
    content = verdicts.marked_as_fallback(answer.content) if answer.status == "fallback" else answer.content
    logged, notes = account.veiled(content, called) if answer.status == "ok" else content, account.notes
    if failure:
        logged, notes["told"] = account.came_back or failure.result().content, Raw(content)
    elif account.came_back:
        notes["returned"] = Raw(account.came_back)
    if answer.evidence:
        notes["evidence"] = Raw(answer.evidence)
    receipt = Receipt(operation, called.spec.version, answer.code, answer.evidence, repeat, called.deprecation)
    record = Record(logged, encode(notes) if notes else None) if notes or logged is not content else None
    return Result(answer.status, content, answer.fault, None, answer.refusal, None, receipt, record)


def _for_version(
    called: Contract, answer: Answer, account: Account, judged: Judgement
) -> tuple[Answer, Refusal | None]:
    """The answer, and the tool's failure that it is or stands in for."""
    ran = called.runs_as
    failure = answer.refusal if answer.refusal and answer.refusal.code != "INVALID_INPUT" else None
    if failure and called.fallback is None and ran.fallback is not None:
        answer = replace(answer, status="fallback", content=ran.fallback, refusal=None)
    if called.migration and not answer.refusal:
        if not (failure or account.came_back):
            account.came_back = answer.content if answer.code else account.veiled(answer.content, ran)
        try:
            answer = verdicts.carried_back(answer, called, judged.unmigrated or {})
        except Broken as broken:
            answer = account.violation(called, broken)
            failure = answer.refusal
    if failure and called.fallback is not None and ran.spec.effect == "read":
        answer = replace(answer, status="fallback", content=called.fallback, refusal=None)
    return answer, failure
