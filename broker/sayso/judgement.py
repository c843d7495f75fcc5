"""Bringing a live call to its decision: the facts are fetched here, and `decide` stays pure."""

import logging
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from sayso.admission import Unfit, admit, refusal_for, unfit
from sayso.catalog import Catalog
from sayso.config.load import Config
from sayso.facts import gather
from sayso.ports import Caller, Refusal, Tools
from sayso.repeats import Repeats
from sayso.schemas import Checker
from sayso.sessions import Session, Sessions
from sayso_audit.store import StoreUnavailable
from sayso_policies.decide import decide
from sayso_policies.redaction import Redactor
from sayso_policies.values import Call, Decision, Facts, Need

log = logging.getLogger("sayso")


class Current(Protocol):
    """What a reload replaces."""

    config: Config
    catalog: Catalog
    redactor: Redactor


class Judgement(Struct, frozen=True):
    """A call under its resolved name, and what was decided on it. It may run if there is no `refusal`."""

    call: Call
    policy_hash: str
    facts: Facts | None
    decision: Decision
    refusal: Refusal | None
    output: Checker | None = None


class Judging:
    def __init__(self, current: Current, sessions: Sessions, repeats: Repeats, target: Tools) -> None:
        self._current, self._sessions, self._repeats, self._target = current, sessions, repeats, target

    async def judge(self, call: Call, caller: Caller, session: Session) -> Judgement:
        try:
            judged = await self._judge(call, caller, session)
        except StoreUnavailable as error:
            refusal = Refusal("AUDIT_UNAVAILABLE", f"The session's past is needed, and {error}.", "sayso")
            judged = unfit(call, self._current.catalog.resolve(call.tool), "policy", "facts", refusal)
        except Exception:  # The boundary with parsers and conditions: a fault in one refuses the call.
            log.exception("a call could not be decided")
            refusal = Refusal("DENIED", "Sayso failed while deciding this call.", "sayso")
            judged = unfit(call, self._current.catalog.resolve(call.tool), "policy", "fault", refusal)
        if isinstance(judged, Judgement):
            return judged
        call = judged.call if judged.tool else replace(judged.call, tool=self._current.redactor.text(judged.call.tool))
        facts = Facts(judged.tool) if judged.tool else None
        return Judgement(call, self._current.config.policy.hash, facts, judged.decision, judged.refusal)

    async def _judge(self, call: Call, caller: Caller, session: Session) -> Judgement | Unfit:
        if self._current.catalog.resolve(call.tool) is None and (down := await self._locate(call.tool)):
            return unfit(call, None, "input", "server-unseen", Refusal("UNAVAILABLE", down, "upstream"))
        policy, catalog = self._current.config.policy, self._current.catalog  # One snapshot, to the end.
        admitted = admit(policy, catalog.resolve(call.tool), catalog.pins, call)
        if isinstance(admitted, Unfit):
            return admitted
        call, facts = admitted
        if (tool := facts.tool).effect != "read":
            call = replace(call, key=self._repeats.key(call))
            if self._repeats.may_have_acted(call.key):
                facts = replace(facts, may_have_acted=True)
        while isinstance(decision := decide(policy, call, facts), Need):
            if not session.recalled and any(name.startswith("session.") for name in decision.names):
                await self._sessions.recall(session)
            facts = replace(
                facts, gathered={**facts.gathered, **gather(decision.names, session.history, caller.headers)}
            )
        if decision.verdict != "allow":
            return Judgement(call, policy.hash, facts, decision, refusal_for(decision))
        # Counted at once, so that calls running side by side each see the ones before them.
        session.history.add(tool.name, tool.labels)
        pin = catalog.pins.get(tool.name)
        return Judgement(call, policy.hash, facts, decision, None, pin.pinned.output if pin else None)

    async def _locate(self, spelling: str) -> str | None:
        """Wait for the servers that may yet list this tool. If one has never answered, say why."""
        problem = None
        for server in self._current.catalog.owners(spelling):
            if self._current.catalog.resolve(spelling) is None:
                problem = await self._target.locate(server) or problem
        return problem if self._current.catalog.resolve(spelling) is None else None
