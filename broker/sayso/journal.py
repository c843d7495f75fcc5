"""What the broker writes to the log, with credentials masked. docs/log.md describes each event."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from time import perf_counter
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from sayso import __version__
from sayso.clock import timestamp
from sayso.judgement import Judgement
from sayso.ports import Refusal, Result
from sayso.repeats import Repeats
from sayso.sessions import Session
from sayso_audit.reader import Reader
from sayso_audit.store import Claim, Event, Keep, Store, StoreUnavailable
from sayso_policies.redaction import Redactor
from sayso_policies.values import Reason

Ending = tuple[Event, Sequence[Claim]]

_encode = msgspec.json.Encoder().encode
_CRASHED = Refusal("OUTCOME_UNKNOWN", "Sayso stopped before this call was answered.", "sayso").result()


class _Intent(Struct, omit_defaults=True, gc=False):
    agent: str
    door: str
    tool: str
    policy_hash: str
    decision: str
    reasons: Raw
    risk: float
    subject: Raw | None = None
    version: str | None = None
    schema_hash: str | None = None
    effect: str | None = None
    labels: tuple[str, ...] | None = None
    key: str | None = None
    parent: str | None = None
    trace_id: str | None = None


class _Notes(Struct, omit_defaults=True):
    reasons: tuple[Reason, ...]
    facts: Mapping[str, Any] | None = None
    extras: Raw | None = None


class _Outcome(Struct, omit_defaults=True, gc=False):
    status: str
    duration_ms: float | None = None
    fault: str | None = None
    code: str | None = None


class Journal:
    def __init__(self, store: Store, redactor: Callable[[], Redactor]) -> None:
        self.store = store
        self._redactor = redactor
        self._owed: list[Ending] = []
        self._open = 0  # Calls with an intent and no outcome, other than those in `_owed`.

    async def open(self, judged: Judgement, session: Session, extras: bytes | None, began: float) -> Refusal | None:
        """Commit a call's intent. The call may be dispatched only if this returns None."""
        events, refusal = [self._intent(judged, session, extras)], judged.refusal
        if refusal:
            refusal = replace(refusal, why=self._redactor().text(refusal.why))
            events.append(self.outcome(judged.call.id, refusal.result(), perf_counter() - began))
        self._open += 1
        try:
            await self.store.commit(events)
        except StoreUnavailable as error:
            refusal = Refusal("AUDIT_UNAVAILABLE", f"Sayso records every call first, and {error}.", "sayso")
            if len(events) == 1:
                self._owe(error, self.outcome(judged.call.id, refusal.result(), None), if_written=True)
        self._open -= refusal is not None
        return refusal

    async def close(self, outcome: Event, claims: Sequence[Claim], instead: Callable[[str], Ending]) -> None:
        """Commit a dispatched call's outcome. If that fails, the small one that `instead` gives is owed to the log."""
        try:
            await self.store.commit((outcome,), claims, owed=True)
        except StoreUnavailable as error:
            self._owe(error, *instead(str(error)), if_written=False)
            await self.catch_up()
        self._open -= 1

    def outcome(
        self, call: str, result: Result, seconds: float | None, logged: bytes | None = None, mismatch: str | None = None
    ) -> Event:
        """`logged` is the result's content if that is masked already."""
        duration = None if seconds is None else round(seconds * 1000, 3)
        body = _Outcome(result.status, duration, result.fault, result.refusal.code if result.refusal else None)
        content = self._redactor().for_log(result.content) if logged is None else logged
        notes = self._redactor().for_log(_encode({"mismatch": mismatch})) if mismatch else None
        return Event("outcome", timestamp(), _encode(body), call, None, content, notes)

    def note(
        self, kind: str, body: Mapping[str, Any], claims: Sequence[Claim] = (), before: Sequence[Event] = ()
    ) -> Awaitable[object]:
        """Log something that the broker or an operator did."""
        if documents := [claim.hash for claim in claims if isinstance(claim, Keep)]:
            body = {**body, "documents": documents}
        event = Event(kind, timestamp(), self._redactor().for_log(_encode(body)))
        return self.store.commit([*before, event], claims, owed=kind in ("start", "stop"))

    async def start(self, repeats: Repeats) -> int:
        """Mark the calls that the last broker left open, and return how many there were."""
        left = await self.store.read(Reader.open_calls)
        claims = [claim for _, intent in left if "key" in intent for claim in repeats.doubt(intent["key"])]
        outcomes = [self.outcome(call, _CRASHED, None) for call, _ in left]
        await self.note("start", {"sayso": __version__}, claims, outcomes)
        return len(left)

    async def idle(self, patience: float) -> None:
        """Wait for the calls under way to end, but no longer than `patience` seconds."""
        deadline = perf_counter() + patience
        while self._open and perf_counter() < deadline:
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        """A `stop` event tells the next start that no call is open, so it is written only when that is sure."""
        await self.catch_up()
        if not self._owed and not self._open:
            await self.note("stop", {})

    def _owe(self, error: StoreUnavailable, outcome: Event, claims: Sequence[Claim] = (), *, if_written: bool) -> None:
        """Write an outcome when the log is back, provided that the failed commit ends up `if_written`."""

        def settle(written: bool) -> None:
            if written == if_written:
                self._owed.append((outcome, claims))

        def settle_late(late: "asyncio.Future[bool]") -> None:
            self._open -= 1
            settle(late.result())

        if error.late:
            self._open += 1
            error.late.add_done_callback(settle_late)
        else:
            settle(False)

    async def catch_up(self) -> None:
        if owed := self._owed:
            self._owed = []
            try:
                await self.store.commit([e for e, _ in owed], [c for _, claims in owed for c in claims], owed=True)
            except StoreUnavailable as error:
                for outcome, claims in owed:
                    self._owe(error, outcome, claims, if_written=False)

    def _intent(self, judged: Judgement, session: Session, extras: bytes | None) -> Event:
        call, decision, facts, redactor = judged.call, judged.decision, judged.facts, self._redactor()
        reasons, notes = _reasons(decision.reasons, redactor)
        body = _Intent(
            call.agent,
            call.door,
            call.tool,
            judged.policy_hash,
            decision.verdict,
            reasons,
            decision.risk,
            session.subject,
            call.version,
            facts.tool.schema_hash if facts else None,
            facts.tool.effect if facts else None,
            facts.tool.labels or None if facts else None,
            call.key,
            call.parent,
            call.trace,
        )
        if extras or (facts and facts.gathered):
            more = _Notes(decision.reasons, facts.gathered or None if facts else None, Raw(extras) if extras else None)
            notes = redactor.for_log(_encode(more).replace(b"\n", b" "))
        return Event("intent", timestamp(), _encode(body), call.id, session.id, redactor.for_log(call.input), notes)


@lru_cache(maxsize=1024)
def _reasons(reasons: tuple[Reason, ...], redactor: Redactor) -> tuple[Raw, bytes]:
    """The reasons as an intent's body has them, and as its notes do: their text may quote the arguments."""
    bare = [replace(reason, text="") for reason in reasons]
    return Raw(_encode(bare)), redactor.for_log(_encode(_Notes(reasons)))
