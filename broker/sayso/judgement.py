"""Bringing a live call to its decision: the facts are fetched here, and `decide` stays pure."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from sayso.admission import Unfit, admit, refusal_for, unfit
from sayso.catalog import Catalog
from sayso.config.load import Config
from sayso.contracts.once import Keyed, Once
from sayso.contracts.showings import Showings
from sayso.facts import gather
from sayso.ports import Caller, Refusal, Tools
from sayso.repeats import Repeats
from sayso.schemas import Checker
from sayso.sessions import Session, Sessions
from sayso_audit.store import StoreUnavailable
from sayso_policies.decide import decide
from sayso_policies.redaction import Redactor
from sayso_policies.values import Call, Decision, Facts, Need, Tool
from sayso_policies.veil import Veil

if TYPE_CHECKING:
    from sayso.contracts.contract import Contract

log = logging.getLogger("sayso")


class Current(Protocol):
    """The broker as the pipeline sees it. A reload replaces the first three."""

    config: Config
    catalog: Catalog
    redactor: Redactor
    sessions: Sessions
    showings: Showings
    repeats: Repeats
    once: Once


class Judgement(Struct, frozen=True):
    """A call under its resolved name, and what was decided on it. It may run if there is no `refusal`.

    `asked` are the arguments as they came, and `logged` the same without what is sensitive.
    """

    call: Call
    policy_hash: str
    facts: Facts | None
    decision: Decision
    refusal: Refusal | None
    asked: bytes
    logged: bytes
    veil: Veil | None = None
    contract: "Contract | None" = None
    keyed: Keyed | None = None
    output: Checker | None = None
    unmigrated: dict[str, Any] | None = None


class Judging:
    def __init__(self, current: Current, target: Tools) -> None:
        self._current, self._target = current, target

    async def judge(self, call: Call, caller: Caller, session: Session) -> Judgement:
        try:
            judged = await self._judge(call, caller, session)
        except StoreUnavailable as error:
            refusal = Refusal("AUDIT_UNAVAILABLE", f"The session's past is needed, and {error}.", "sayso")
            judged = unfit(call, self._resolve(call), "policy", "facts", refusal)
        except Exception:  # The boundary with parsers and conditions: a fault in one refuses the call.
            log.exception("a call could not be decided")
            refusal = Refusal("DENIED", "Sayso failed while deciding this call.", "sayso")
            judged = unfit(call, self._resolve(call), "policy", "fault", refusal)
        if isinstance(judged, Judgement):
            return judged
        config, contract = self._current.config, judged.contract
        call = judged.call if judged.tool else replace(judged.call, tool=self._current.redactor.text(judged.call.tool))
        facts = Facts(judged.tool) if judged.tool else None
        # What does not fit its version may be meant for any of them.
        logged, veil = _veiled(call.input, caller, config.contracts.versions.get(call.tool, ()))
        stray = judged.tool is None or call.tool in config.contracts.behind  # It may be meant for any contract.
        if stray and (names := config.contracts.secret_names):
            logged = (veil := veil or Veil()).json(logged, names=names)
        return Judgement(
            call, config.policy.hash, facts, judged.decision, judged.refusal, call.input, logged, veil, contract
        )

    async def _judge(self, call: Call, caller: Caller, session: Session) -> Judgement | Unfit:
        current, asked, major = self._current, call.input, None
        if (found := self._resolve(call)) is None and call.version is None:
            if down := await self._locate(call.tool):
                return unfit(call, None, "input", "server-unseen", Refusal("UNAVAILABLE", down, "upstream"))
            found = self._resolve(call)
        policy, catalog = current.config.policy, current.catalog  # One snapshot, to the end.
        if found and found.version:
            if (majors := current.showings.settled(call.agent, caller.viewers, catalog.contracts)) is None:
                majors = await current.showings.settle(call.agent, caller.viewers, catalog.contracts)
            major = majors.get(found.name)
        admitted = admit(policy, catalog, found, call, major, checking=caller.checking)
        if isinstance(admitted, Unfit):
            return admitted
        call, facts, contract = admitted.call, admitted.facts, admitted.contract
        keyed = None
        if contract and (caller.idempotency_key or contract.runs_as.spec.idempotency):
            keyed = current.once.keyed(call, contract.runs_as, caller.idempotency_key)
        if (tool := facts.tool).effect != "read":
            call = replace(call, key=current.repeats.key(call))
            if current.repeats.may_have_acted(call.key) and not (contract and self._safe_to_repeat(contract, keyed)):
                facts = replace(facts, may_have_acted=True)
        while isinstance(decision := decide(policy, call, facts), Need):
            if not session.recalled and any(name.startswith("session.") for name in decision.names):
                await current.sessions.recall(session)
            facts = replace(
                facts, gathered={**facts.gathered, **gather(decision.names, session.history, caller.headers)}
            )
        logged, veil = asked, None
        if caller.veil or (contract and contract.needs_veil):
            logged, veil = _veiled(asked, caller, (contract,) if contract else (), call.input)
        if decision.verdict != "allow":
            return Judgement(call, policy.hash, facts, decision, refusal_for(decision), asked, logged, veil, contract)
        # Counted at once, so that calls running side by side each see the ones before them.
        session.history.add(tool.name, tool.labels)
        output = pin.pinned.output if (pin := catalog.pins.get(tool.name)) else None
        return Judgement(
            call, policy.hash, facts, decision, None, asked, logged, veil, contract, keyed, output, admitted.unmigrated
        )

    def _safe_to_repeat(self, contract: "Contract", keyed: Keyed | None) -> bool:
        """An application's key counts only if it is that of the call in doubt: it may send a new one each time."""
        spec = contract.runs_as.spec
        return bool(
            spec.idempotent or spec.idempotency or (keyed and self._current.repeats.may_have_acted(keyed.keys[0]))
        )

    def _resolve(self, call: Call) -> Tool | None:
        tool = self._current.catalog.resolve(call.tool)
        return tool if call.version is None or (tool and tool.version) else None

    async def _locate(self, spelling: str) -> str | None:
        """Wait for the servers that may yet list this tool. If one has never answered, say why."""
        problem = None
        for server in self._current.catalog.owners(spelling):
            if self._current.catalog.resolve(spelling) is None:
                problem = await self._target.locate(server) or problem
        return problem if self._current.catalog.resolve(spelling) is None else None


def _veiled(
    asked: bytes, caller: Caller, contracts: "Sequence[Contract]", completed: bytes | None = None
) -> tuple[bytes, Veil | None]:
    """The arguments for the log, and the veil over the rest of the call if anything in it is sensitive."""
    if caller.veil is None and not any(contract.needs_veil for contract in contracts):
        return asked, None
    veil = caller.veil or Veil()
    if completed is not None and completed is not asked:
        veil.json(completed, contracts[0].runs_as.secret_input)
    return veil.json(asked, *(contract.secret_input for contract in contracts)), veil
