"""A call to a contract, from its handler to its answer. This is the pipeline's target for such calls."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from sayso.config.settings import Bounds
from sayso.contracts import verdicts, wording
from sayso.contracts.attempts import Attempt, Handlers, Reply
from sayso.contracts.contract import Contract
from sayso.contracts.evidence import Inspector
from sayso.contracts.formulas import Unworkable
from sayso.contracts.once import Answer, Once
from sayso.contracts.verdicts import Broken, decode, encode, refused
from sayso.judgement import Judgement
from sayso.ports import CANCELLED, CANCELLED_UNSENT, Caller, Receipt, Record, Refusal, Result
from sayso_audit.store import Claim, StoreUnavailable

log = logging.getLogger("sayso")

_FIRST_PAUSE = 0.1
_KEY_ADVICE = "Nothing ran now. Do not change the key to get round this; tell the user."
_LATER_ADVICE = (
    "It may have acted. Repeating the call is safe: it will not run again, and gets the outcome once that is known."
)

# Waits for what a call comes to after it was answered, and logs that.
Late = Callable[[Judgement, Awaitable[tuple[Result, Sequence[Claim]] | None]], None]


@dataclass
class Services:
    handlers: Handlers
    once: Once
    inspector: Inspector
    late: Late
    bounds: Callable[[], Bounds]
    overdue: Counter[str] = field(default_factory=Counter)  # By contract: handlers that nobody waits for any more.

    def run(self, judged: Judgement, taken: str | None) -> "Run":
        return Run(self, judged, taken)


class Run:
    """`taken` is the key that an earlier call holds, if one does."""

    def __init__(self, services: Services, judged: Judgement, taken: str | None) -> None:
        assert judged.contract
        self._services, self._judged, self._taken = services, judged, taken
        self._called, self._contract = judged.contract, judged.contract.runs_as
        self._operation = judged.call.id
        self._answer: Answer | None = None  # Of the handler, if this call ran it.
        self._came_back: bytes | None = None
        self._notes: dict[str, Any] = {}

    async def invoke(self, call: object, caller: Caller) -> Result:
        if self._taken and (earlier := await self._earlier(self._taken)):
            return self._present(earlier)
        reply = await self._attempts(caller)
        if isinstance(reply, Result):
            return reply
        self._answer = await self._conclude(reply, caller)
        return self._present(self._answer)

    def claims(self, result: Result, *, recorded: bool) -> Sequence[Claim]:
        """What becomes of the call's idempotency keys. An answer is kept only if its outcome is `recorded` in full."""
        keyed, answer = self._judged.keyed, self._answer
        if keyed is None or (self._taken and (answer is None or answer.refusal)):
            return ()
        if result is CANCELLED_UNSENT or (answer and _changed_nothing(answer, self._contract)):
            return () if self._taken else keyed.freeing(self._operation)
        known = recorded and answer and answer.status != "unknown"
        return self._services.once.leaving(self._operation, answer if known else None)

    async def _earlier(self, key: str) -> Answer | None:
        """The answer of the call that took the key. None if it has none, and to run it again is safe."""
        contract, keyed = self._contract, self._judged.keyed
        assert keyed
        patience = contract.spec.timeout + (contract.postcondition.within if contract.postcondition else 0) + 1
        try:
            earlier = await self._services.once.earlier(key, keyed, patience)
        except StoreUnavailable as error:
            return refused(contract, Refusal("AUDIT_UNAVAILABLE", f"This call is a repeat, and {error}.", "sayso"))
        if earlier is None:
            return refused(contract, Refusal("UNAVAILABLE", "The same call was under way, and came to nothing."))
        if not earlier.same_arguments:
            what = (
                f"this {' and '.join(contract.spec.idempotency)}"
                if key.endswith(keyed.keys[-1]) and contract.spec.idempotency
                else "this idempotency key"
            )
            why = f"The operation {earlier.call} has already used {what}, with other arguments."
            return refused(contract, Refusal("INVALID_INPUT", why, "model", _KEY_ADVICE))
        self._operation = earlier.call
        if earlier.answer is None and contract.spec.repeatable and not earlier.running:
            return None
        if earlier.answer is None:
            why = f"This repeats the operation {earlier.call}, whose outcome is not known."
            return refused(contract, Refusal("OUTCOME_UNKNOWN", why, advice=_LATER_ADVICE))
        try:
            return verdicts.repeated(earlier.answer, contract)
        except Broken:
            ended = f"{earlier.answer.code or 'a success'} under version {earlier.answer.version}"
            why = f"This repeats the operation {earlier.call}, which ended as {ended}. That does not fit this version."
            return refused(contract, Refusal("INVALID_INPUT", why, advice=_KEY_ADVICE))

    async def _attempts(self, caller: Caller) -> Reply | Result:
        """The handler's reply, or a result if the caller has left."""
        services, call, contract = self._services, self._judged.call, self._contract
        spec, handler = contract.spec, contract.handler
        if handler is None or handler.lacking:
            return Reply("unsent", why=f"the variable {handler.lacking} is not set" if handler else "it has no handler")
        if services.overdue and services.overdue[spec.name] >= services.bounds().handlers:
            return Reply("unsent", why="too many of its calls are still running past their time")
        try:
            fields = handler.args.build({"args": call.args}) if handler.args else call.args
        except Unworkable as error:
            self._notes["mismatch"] = str(error)
            return Reply("unsent", why="its handler's arguments could not be worked out")
        fields = {**fields, **handler.spec.fixed} if handler.spec.fixed else fields
        deadline, reached = perf_counter() + spec.timeout, None
        for number in range(1, 2 + (spec.retries if spec.repeatable else 0)):
            reply = await self._attempt(Attempt(contract, fields, call, caller, self._operation), deadline)
            if caller.gone and not self._judged.keyed and (reply is None or reply.kind == "unsent"):
                return CANCELLED_UNSENT if reply and not reached else CANCELLED
            if reply is None:
                return Reply(
                    "broke" if spec.effect == "read" else "lost", why=f"it did not answer within {spec.timeout:g} s"
                )
            if number > 1:
                self._notes["attempts"] = number
            reached = reached if reply.kind == "unsent" else reply
            pause = max(reply.again or 0, _FIRST_PAUSE * 2 ** (number - 1))
            if (
                reply.again is None
                or not spec.repeatable
                or number > spec.retries
                or perf_counter() + pause >= deadline
                or caller.gone
            ):
                break
            await asyncio.sleep(pause)
        assert reply
        return reached or reply  # "Nothing ran" must be true of every attempt.

    async def _attempt(self, attempt: Attempt, deadline: float) -> Reply | None:
        def give_up() -> None:
            late: asyncio.Future[Reply] = loop.create_future()
            if attempt.give_up(late.set_result):
                self._services.overdue[self._contract.spec.name] += 1
                self._services.late(self._judged, self._late(late, attempt.caller))

        loop = asyncio.get_running_loop()
        timer = loop.call_later(deadline - perf_counter(), give_up)
        if not self._judged.keyed:  # With a key, the caller's next try will want this one's answer.
            attempt.caller.on_gone = give_up
        try:
            self._services.handlers.start(attempt)
            return await attempt.outcome
        finally:
            timer.cancel()
            attempt.caller.on_gone = None

    async def _late(self, arrival: Awaitable[Reply], caller: Caller) -> tuple[Result, Sequence[Claim]] | None:
        reply = await arrival
        self._services.overdue -= Counter([self._contract.spec.name])
        if reply.kind == "lost" and self._contract.spec.effect == "read":
            return None
        run = Run(self._services, self._judged, None)
        run._operation = self._operation
        run._answer = answer = await run._conclude(reply, caller)
        result = run._present(answer)
        # Its keys may be another call's by now, so they are not freed.
        known = self._judged.keyed and answer.status != "unknown" and self._contract.spec.effect != "read"
        return result, self._services.once.leaving(self._operation, answer) if known else ()

    async def _conclude(self, reply: Reply, caller: Caller) -> Answer:
        contract, call, veil = self._contract, self._judged.call, self._judged.veil
        try:
            answer, whole = verdicts.answer_to(reply, contract, call.args)
        except Broken as broken:
            answer, whole = self._violation(contract, broken), reply.body == b"null"
        if veil and answer.status == "ok":
            veil.json(answer.content, contract.secret_output)  # So that the values are known before any is logged.
        if not whole:
            self._came_back = self._veiled(reply.body, contract, reply.kind == "returned")
        if answer.status == "unknown" and self._judged.keyed and answer.refusal and not contract.spec.repeatable:
            return refused(contract, replace(answer.refusal, advice=_LATER_ADVICE))
        if answer.status != "ok" or contract.postcondition is None:
            return answer
        variables = {"args": call.args, "output": decode(answer.content)}
        caller.veil = veil
        evidence = await self._services.inspector.inspect(contract.postcondition, variables, call, caller)
        if evidence["held"]:
            return replace(answer, evidence=encode(evidence))
        self._came_back = self._came_back or self._veiled(answer.content, contract, True)
        said = f'{contract} reported success, but "{evidence["tool"]}"'
        if evidence["held"] is False:
            refusal = Refusal("CONTRACT_VIOLATION", f"{said} does not show that it took effect.", "contract")
        else:
            refusal = Refusal("OUTCOME_UNKNOWN", f"{said} could not confirm it: {evidence['problem']}.", "upstream")
        return refused(contract, refusal, encode(evidence))

    def _present(self, answer: Answer) -> Result:
        """The answer as the caller's version has it, and all that the log is to keep of it."""
        called, ran = self._called, answer
        failed = answer.refusal if answer.refusal and answer.refusal.code != "INVALID_INPUT" else None
        if failed and called.fallback is None and self._contract.fallback is not None:
            answer = replace(answer, status="fallback", content=self._contract.fallback, refusal=None)
        if called.migration and not answer.refusal:
            self._came_back = self._came_back or (
                None if failed else self._veiled(ran.content, self._contract, ran.status == "ok")
            )
            try:
                answer = verdicts.carried_back(answer, called, decode(self._judged.asked))
            except Broken as broken:
                answer = self._violation(called, broken)
                failed = answer.refusal
        if failed and called.fallback is not None and self._contract.spec.effect == "read":
            answer = replace(answer, status="fallback", content=called.fallback, refusal=None)
        logged = self._veiled(answer.content, called, answer.status == "ok")
        content = verdicts.marked_as_fallback(answer.content) if answer.status == "fallback" else answer.content
        if failed:
            self._notes["told"] = Raw(content)
            logged = self._came_back or failed.result().content
        elif self._came_back:
            self._notes["returned"] = Raw(self._came_back)
        if failed and failed.code == "CONTRACT_VIOLATION" and self._answer:
            self._report(failed)
        if answer.evidence:
            self._notes["evidence"] = Raw(answer.evidence)
        repeat = self._operation != self._judged.call.id and self._answer is None
        receipt = Receipt(
            self._operation, called.spec.version, answer.code, answer.evidence, repeat, wording.deprecation(called)
        )
        record = Record(logged, encode(self._notes) if self._notes else None)
        return Result(answer.status, content, answer.fault, refusal=answer.refusal, receipt=receipt, record=record)

    def _violation(self, contract: Contract, broken: Broken) -> Answer:
        if broken.detail:
            self._notes["mismatch"] = broken.detail
        return refused(
            contract, Refusal("CONTRACT_VIOLATION", f"{contract} broke its contract: {broken.why}.", "contract")
        )

    def _veiled(self, data: bytes, contract: Contract, is_output: bool) -> bytes:
        veil = self._judged.veil
        return veil.json(data, contract.secret_output) if veil and is_output else data

    def _report(self, violation: Refusal) -> None:
        """Its author hears that it happened. What came back may be anything, so that is for the log alone."""
        log.warning("%s See `sayso audit show %s`.", violation.why, self._judged.call.id)


def _changed_nothing(answer: Answer, contract: Contract) -> bool:
    failed_read = answer.refusal is not None and contract.spec.effect == "read"
    return answer.status == "refused" or answer.code in contract.spec.retryable or failed_read
