"""The pipeline: every call at every door is authorized, dispatched and settled here."""

import logging
from time import perf_counter

from msgspec import Struct
from msgspec.structs import replace

from sayso.journal import Ending, Journal
from sayso.judgement import Current, Judgement, Judging
from sayso.ports import Caller, Refusal, Result, Target, Tools, Tracer
from sayso.repeats import Repeats
from sayso.sessions import Session, Sessions
from sayso_policies.values import Call

log = logging.getLogger("sayso")

CANCELLED_UNSENT = Result("cancelled", b'{"sent":false}')
CANCELLED = Result("cancelled", b'{"sent":true}')


class Ticket(Struct, frozen=True):
    """An allowed call whose intent is durable. It must be settled."""

    call: Call
    judged: Judgement
    session: Session
    began: float


class Pipeline:
    def __init__(
        self,
        current: Current,
        journal: Journal,
        sessions: Sessions,
        repeats: Repeats,
        target: Tools,
        tracer: Tracer | None = None,
    ) -> None:
        self._current, self._journal, self._sessions, self._repeats = current, journal, sessions, repeats
        self._target, self._tracer = target, tracer
        self._judging = Judging(current, sessions, repeats, target)

    async def run(self, call: Call, caller: Caller, target: Target | None = None) -> Result:
        """`target` runs the call in place of the servers."""
        ticket = await self.authorize(call, caller)
        if isinstance(ticket, Refusal):
            return ticket.result()
        try:
            result = CANCELLED_UNSENT if caller.gone else await (target or self._target).invoke(ticket.call, caller)
        except Exception:  # The boundary with targets: nothing is known of how far the call got.
            log.exception("a call to %s failed inside Sayso", ticket.call.tool)
            result = Refusal("OUTCOME_UNKNOWN", "Sayso failed while running this call.", "sayso").result()
        return await self.settle(ticket, result)

    async def authorize(self, call: Call, caller: Caller) -> Ticket | Refusal:
        """Identify, resolve, validate and decide; then commit the intent, with the outcome if the call is refused."""
        began, session = perf_counter(), self._sessions.enter_for(call)
        ticket = None
        try:
            judged = await self._judging.judge(call, caller, session)
            if self._tracer:
                self._annotate(judged, session)
            refusal = await self._journal.open(judged, session, caller.extras, began)
            if refusal and judged.facts and not judged.refusal:  # It was counted, and could not be recorded.
                session.history.add(judged.call.tool, judged.facts.tool.labels, -1)
            return refusal or (ticket := Ticket(judged.call, judged, session, began))
        finally:
            if ticket is None:
                self._sessions.leave(session)

    async def settle(self, ticket: Ticket, result: Result) -> Result:
        """Mask the result, check it and commit it. No answer leaves before its outcome is durable."""
        call, redactor = ticket.call, self._current.redactor
        if result.refusal:
            result = _advised(call, replace(result.refusal, why=redactor.text(result.refusal.why)))
        logged = redactor.for_log(result.content)  # What really came back, whatever the agent is told.
        if logged is not result.content:
            result = replace(result, content=redactor.for_agent(result.content))
        result, mismatch = _checked(ticket.judged, result)
        if self._tracer and self._tracer.payloads:
            self._tracer.current().annotate({"gen_ai.tool.call.result": logged.decode(errors="replace")})

        def ending(logged: bytes | None = None) -> Ending:
            # A client that timed out will retry, and cannot know that the call may have acted.
            unsure = result is CANCELLED or (result.refusal and result.status != "refused")
            claims = self._repeats.doubt(call.key) if call.key and unsure else ()
            return self._journal.outcome(call.id, result, perf_counter() - ticket.began, logged, mismatch), claims

        def withheld(cause: str) -> Ending:
            nonlocal result
            if not result.refusal:
                why = f"The call was sent, but its result is withheld, because {cause}."
                result = _advised(call, Refusal("OUTCOME_UNKNOWN", why, "sayso"))
            return ending()

        await self._journal.close(*ending(logged), withheld)
        self._sessions.leave(ticket.session)
        return result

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
            }
        )
        if self._tracer.payloads:
            arguments = self._current.redactor.for_log(call.input).decode(errors="replace")
            span.annotate({"gen_ai.tool.call.arguments": arguments})


def _checked(judged: Judgement, result: Result) -> tuple[Result, str | None]:
    """The result with its fault, and how it does not fit the tool's output schema."""
    if result.status == "error" and judged.facts and judged.facts.mismatch:
        return replace(result, fault="model"), None
    if not (judged.output and result.structured and (mismatch := judged.output.mismatch(result.structured))):
        return result, None
    if judged.facts and judged.facts.tool.strict:
        why = "The tool's result does not fit its own output schema, and is withheld."
        return _advised(judged.call, Refusal("CONTRACT_VIOLATION", why, "contract")), mismatch
    return replace(result, fault="contract"), mismatch


def _advised(call: Call, refusal: Refusal) -> Result:
    if refusal.code in ("CONTRACT_VIOLATION", "OUTCOME_UNKNOWN") and call.key is None:  # Only a read has no key.
        refusal = replace(refusal, advice="The tool only reads, so you may try again.")
    return refusal.result()
