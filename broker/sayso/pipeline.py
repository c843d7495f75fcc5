"""The pipeline: every call at every door is authorized, dispatched and settled here."""

import logging
from collections.abc import Sequence
from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sayso.contracts.attempts import Handlers
from sayso.journal import Ending, Journal
from sayso.judgement import Current, Judgement, Judging
from sayso.ports import CANCELLED, CANCELLED_UNSENT, Caller, Record, Refusal, Result, Target, Tools, Tracer
from sayso.sessions import Session
from sayso_audit.store import Claim, Conflict, Swap
from sayso_policies.values import Call

if TYPE_CHECKING:
    from sayso.contracts.running import Run, Services

log = logging.getLogger("sayso")


class Ticket(Struct, frozen=True):
    """An allowed call whose intent is durable. It must be settled. `run` is its target if it is to a contract."""

    call: Call
    judged: Judgement
    session: Session
    began: float
    run: "Run | None" = None


class Pipeline:
    def __init__(
        self, current: Current, journal: Journal, servers: Tools, handlers: Handlers, tracer: Tracer | None = None
    ) -> None:
        self._current, self._journal, self._sessions = current, journal, current.sessions
        self._servers, self._handlers, self._tracer = servers, handlers, tracer
        self._judging = Judging(current, servers)

    async def run(self, call: Call, caller: Caller, target: Target | None = None) -> Result:
        """`target` runs the call in place of the servers."""
        ticket = await self.authorize(call, caller)
        if isinstance(ticket, Refusal):
            return ticket.result()
        try:
            target = ticket.run or target or self._servers
            result = CANCELLED_UNSENT if caller.gone else await target.invoke(ticket.call, caller)
        except Exception:  # The boundary with targets: nothing is known of how far the call got.
            log.exception("a call to %s failed inside Sayso", ticket.call.tool)
            result = Refusal("OUTCOME_UNKNOWN", "Sayso failed while running this call.", "sayso").result()
        return await self.settle(ticket, result)

    async def authorize(self, call: Call, caller: Caller) -> Ticket | Refusal:
        """Identify, resolve, validate and decide; then commit the intent, with the outcome if the call is refused."""
        began, session = perf_counter(), self._sessions.enter_for(call)
        ticket = taken = None
        try:
            judged = await self._judging.judge(call, caller, session)
            if self._tracer:
                self._annotate(judged, session)
            refusal = await self._journal.open(judged, session, caller.extras, began, judged.keyed)
            if isinstance(refusal, Conflict):  # An earlier call holds its idempotency key, and has its answer.
                assert isinstance(refusal.claim, Swap)
                taken = refusal.claim.key
                refusal = await self._journal.open(judged, session, caller.extras, began, None)
            assert not isinstance(refusal, Conflict)
            if refusal and judged.facts and not judged.refusal:  # It was counted, and could not be recorded.
                session.history.add(judged.call.tool, judged.facts.tool.labels, -1)
            if refusal:
                return refusal
            run = self._contracts.run(judged, taken) if judged.contract else None
            return (ticket := Ticket(judged.call, judged, session, began, run))
        finally:
            if ticket is None:
                self._sessions.leave(session)

    async def settle(self, ticket: Ticket, result: Result) -> Result:
        """Check the result, mask it and commit it. No answer leaves before its outcome is durable."""
        call, run, keyed, redactor = ticket.call, ticket.run, ticket.judged.keyed, self._current.redactor
        result = _checked(ticket.judged, result)
        if result.refusal:
            result = _refused(call, result.refusal.masked(redactor.text), result)
        record = result.record or Record(result.content)  # What really came back, whatever the agent is told.
        logged = self._journal.masked(record, ticket.judged.veil)
        if logged is not record or record.content is not result.content:
            content = redactor.for_agent(result.content)
            result = result if content is result.content else replace(result, content=content)
        if self._tracer and self._tracer.payloads:
            self._tracer.current().annotate({"gen_ai.tool.call.result": logged.content.decode(errors="replace")})

        def ending(logged: Record | None = None) -> Ending:
            # A client that timed out will retry, and cannot know that the call may have acted.
            unsure = result is CANCELLED or (result.refusal and result.status != "refused")
            claims: Sequence[Claim] = ()
            if call.key and unsure:
                claims = self._current.repeats.doubt(call.key, *(keyed.keys if keyed else ()))
            if run and keyed:
                claims = [*claims, *run.claims(result, recorded=logged is not None)]
            logged = logged or self._journal.masked(Record(result.content), ticket.judged.veil)
            return self._journal.outcome(call.id, result, perf_counter() - ticket.began, logged), claims

        def withheld(cause: str) -> Ending:
            nonlocal result
            if not result.refusal:
                why = f"The call was sent, but its result is withheld, because {cause}."
                result = _refused(call, Refusal("OUTCOME_UNKNOWN", why, "sayso"), result)
            return ending()

        await self._journal.close(*ending(logged), withheld)
        self._sessions.leave(ticket.session)
        return result

    def stop_waiting(self) -> None:
        """Answer the calls whose handlers are still running, as if their time were up."""
        if "_contracts" in vars(self):
            self._contracts.trier.stop_waiting()

    @cached_property
    def _contracts(self) -> "Services":
        from sayso.contracts.evidence import Inspector
        from sayso.contracts.running import Services
        from sayso.contracts.trying import Trier

        trier = Trier(self._handlers, lambda: self._current.config.settings.bounds)
        return Services(trier, self._current.once, Inspector(self._check, self._handlers.output_of), self._journal.late)

    async def _check(self, call: Call, caller: Caller) -> Result:
        if self._tracer is None:
            return await self.run(call, caller)
        with self._tracer.span(f"execute_tool {call.tool}", {"gen_ai.operation.name": "execute_tool"}):
            return await self.run(call, caller)

    def _annotate(self, judged: Judgement, session: Session) -> None:
        assert self._tracer
        call, span = judged.call, self._tracer.current()
        span.annotate(
            {
                "sayso.call.id": call.id,
                "sayso.tool": call.tool,
                "sayso.decision": judged.decision.verdict,
                "sayso.rules": [reason.name for reason in judged.decision.reasons if reason.source == "rule"],
                "sayso.policy.hash": judged.policy_hash,
                "gen_ai.agent.name": call.agent,
                "gen_ai.conversation.id": session.id,
                **({"sayso.tool.version": call.version} if call.version else {}),
            }
        )
        if self._tracer.payloads:
            arguments = self._current.redactor.for_log(judged.logged).decode(errors="replace")
            span.annotate({"gen_ai.tool.call.arguments": arguments})


def _checked(judged: Judgement, result: Result) -> Result:
    """The result of a server's tool with its fault, and with how it does not fit the tool's output schema."""
    if result.status == "error" and judged.facts and judged.facts.mismatch:
        return replace(result, fault="model")
    if not (judged.output and result.structured and (mismatch := judged.output.mismatch(result.structured))):
        return result
    record = Record(result.content, msgspec.json.encode({"mismatch": mismatch}))
    if judged.facts and judged.facts.tool.strict:
        why = "The tool's result does not fit its own output schema, and is withheld."
        return replace(Refusal("CONTRACT_VIOLATION", why, "contract").result(), record=record)
    return replace(result, fault="contract", record=record)


def _refused(call: Call, refusal: Refusal, instead_of: Result) -> Result:
    refusal = refusal if call.key else refusal.for_read()  # Only a read has no key.
    return replace(refusal.result(), receipt=instead_of.receipt, record=instead_of.record)
