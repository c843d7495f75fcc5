"""A call to a contract, from its handler to its result. This is the pipeline's target for such calls."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from sayso.contracts import verdicts
from sayso.contracts.attempts import Reply
from sayso.contracts.evidence import Inspector
from sayso.contracts.once import Answer, Once
from sayso.contracts.presenting import Account, result_of
from sayso.contracts.trying import Trier
from sayso.contracts.verdicts import Broken, decode, encode, refused
from sayso.judgement import Judgement
from sayso.ports import CANCELLED, CANCELLED_UNSENT, Caller, Receipt, Refusal, Result
from sayso_audit.store import Claim, StoreUnavailable
from sayso_policies.values import Call

log = logging.getLogger("sayso")

_KEY_ADVICE = "Nothing ran now. Do not change the key to get round this; tell the user."
_LATER_ADVICE = (
    "It may have acted. A repeat does not run it again, and gets its outcome if that becomes known. "
    "If it does not, tell the user: a person must check."
)

Ended = tuple[Result, Sequence[Claim]]


@dataclass(frozen=True)
class Services:
    """`late` logs what a call comes to after it was answered."""

    trier: Trier
    once: Once
    inspector: Inspector
    late: Callable[[Judgement, Awaitable[Ended | None]], None]

    def run(self, judged: Judgement, taken: str | None) -> "Run":
        return Run(self, judged, taken, judged.call.id)


class Run:
    """`taken` is the idempotency key that an earlier call holds, if one does."""

    __slots__ = ("_answer", "_contract", "_judged", "_operation", "_services", "_taken")

    def __init__(self, services: Services, judged: Judgement, taken: str | None, operation: str) -> None:
        assert judged.contract
        self._services, self._judged, self._taken, self._operation = services, judged, taken, operation
        self._contract = judged.contract.runs_as
        self._answer: Answer | None = None  # Of the handler, if this call ran it.

    async def invoke(self, call: Call, caller: Caller) -> Result:
        if self._taken and (earlier := await self._earlier(self._taken)):
            return result_of(
                earlier, Account(self._judged), self._judged, self._operation, repeat=self._operation != call.id
            )
        # With a key, a caller that leaves will come back for this call's answer.
        late, patient = partial(self._follow, caller), self._judged.keyed is not None
        reply = await self._services.trier.reply(self._contract, call, caller, self._operation, late, patient=patient)
        if reply is None:
            return CANCELLED
        called = self._judged.contract
        if called and called.plain and not patient and reply.value is not None and called.output.allows(reply.value):
            return Result(
                "ok", reply.body, receipt=Receipt(call.id, called.spec.version, deprecation=called.deprecation)
            )
        return await self._conclude(reply, caller)

    def claims(self, result: Result, *, recorded: bool = True) -> Sequence[Claim]:
        """What becomes of the call's idempotency keys. An answer is kept only if its outcome is `recorded` in full."""
        keyed, answer, spec = self._judged.keyed, self._answer, self._contract.spec
        if keyed is None or (self._taken and (answer is None or answer.refusal)):
            return ()
        idle = answer and (
            answer.status == "refused" or answer.code in spec.retryable or (answer.refusal and spec.effect == "read")
        )
        if idle or result is CANCELLED_UNSENT:
            return () if self._taken else keyed.freeing(self._operation)
        known = recorded and answer and answer.status != "unknown"
        return self._services.once.leaving(self._operation, answer if known else None)

    async def _conclude(self, reply: Reply, caller: Caller) -> Result:
        contract, judged, account = self._contract, self._judged, Account(self._judged)
        try:
            answer, whole = verdicts.answer_to(reply, contract, judged.call.args)
        except Broken as broken:
            answer, whole = account.violation(contract, broken), reply.body == b"null"
        if judged.veil and answer.status == "ok" and (not whole or contract.postcondition):
            account.veiled(answer.content, contract)  # So that its values are known before any is logged.
        if not whole:
            account.came_back = account.veiled(reply.body, contract) if reply.kind == "returned" else reply.body
        if judged.veil and account.came_back:
            account.came_back = judged.veil.json(account.came_back, names=contract.secret_names)
        if reply.attempts > 1:
            account.notes["attempts"] = reply.attempts
        if answer.status == "ok" and contract.postcondition:
            answer = await self._confirmed(answer, account, caller)
        elif (
            answer.refusal and answer.status == "unknown" and contract.spec.idempotency and not contract.spec.repeatable
        ):
            answer = refused(contract, replace(answer.refusal, advice=_LATER_ADVICE))
        if answer.refusal and answer.refusal.code != "INVALID_INPUT":
            # What came back may be anything, so that is for the log alone.
            why = judged.veil.text(answer.refusal.why) if judged.veil else answer.refusal.why
            log.warning("%s The log has more, as the call %s.", why, judged.call.id)
        self._answer = answer
        return result_of(answer, account, judged, self._operation, repeat=False)

    async def _confirmed(self, answer: Answer, account: Account, caller: Caller) -> Answer:
        contract, call = self._contract, self._judged.call
        assert contract.postcondition
        variables = {"args": call.args, "output": decode(answer.content)}
        evidence = await self._services.inspector.inspect(
            contract.postcondition, variables, call, caller.for_check(self._judged.veil)
        )
        text = (
            self._judged.veil.json(encode(evidence)) if self._judged.veil else encode(evidence)
        )  # It goes in a header.
        if evidence["held"]:
            return replace(answer, evidence=text)
        account.came_back = account.came_back or account.veiled(answer.content, contract)
        said = f'{contract} reported success, but "{evidence["tool"]}"'
        if evidence["held"] is False:
            refusal = Refusal("CONTRACT_VIOLATION", f"{said} does not show that it took effect.", "contract")
        else:
            refusal = Refusal("OUTCOME_UNKNOWN", f"{said} could not confirm it: {evidence['problem']}.", "upstream")
        return refused(contract, refusal, text)

    def _follow(self, caller: Caller, arrival: Awaitable[Reply]) -> None:
        async def ending() -> Ended | None:
            reply, reads = await arrival, self._contract.spec.effect == "read"
            if reads and reply.kind == "lost":  # It was cancelled.
                return None
            run = Run(self._services, self._judged, self._taken, self._operation)
            result = await run._conclude(reply, caller)
            return result, () if reads else run.claims(result)  # A read has freed its keys already.

        self._services.late(self._judged, ending())

    async def _earlier(self, key: str) -> Answer | None:
        """The answer of the call that took the key. None if it has none, and to run it again is safe."""
        contract, keyed, spec = self._contract, self._judged.keyed, self._contract.spec
        assert keyed
        patience = spec.timeout + (contract.postcondition.within if contract.postcondition else 0) + 1
        try:
            earlier = await self._services.once.earlier(key, keyed, patience)
        except StoreUnavailable as error:
            return refused(contract, Refusal("AUDIT_UNAVAILABLE", f"This call is a repeat, and {error}.", "sayso"))
        if earlier is None:
            return refused(contract, Refusal("UNAVAILABLE", "The same call was under way, and came to nothing."))
        if not earlier.same_arguments:
            what = (
                " and ".join(spec.idempotency)
                if spec.idempotency and key.endswith(keyed.keys[-1])
                else "idempotency key"
            )
            why = f"The operation {earlier.call} has already used this {what}, with other arguments."
            return refused(contract, Refusal("INVALID_INPUT", why, "model", _KEY_ADVICE))
        self._operation, repeats = earlier.call, f"This repeats the operation {earlier.call}"
        if earlier.answer is None:
            unknown = Refusal("OUTCOME_UNKNOWN", f"{repeats}, whose outcome is not known.", advice=_LATER_ADVICE)
            return None if spec.repeatable and not earlier.running else refused(contract, unknown)
        await self._services.once.extend(keyed, earlier.call)
        try:
            return verdicts.repeated(earlier.answer, contract)
        except Broken:
            ended = f"{earlier.answer.code or 'a success'} under version {earlier.answer.version}"
            why = f"{repeats}, which ended as {ended}. That answer does not fit this version."
            return refused(contract, Refusal("INVALID_INPUT", why, advice=_KEY_ADVICE))
