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
from sayso.contracts.once import Keyed
from sayso.judgement import Judgement
from sayso.ports import Record, Refusal, Result
from sayso.repeats import Repeats
from sayso.sessions import Session
from sayso_audit.reader import Reader
from sayso_audit.store import Claim, Conflict, Event, Keep, Store, StoreUnavailable
from sayso_policies.redaction import Redactor
from sayso_policies.values import Reason
from sayso_policies.veil import Veil

Ending = tuple[Event, Sequence[Claim]]

_encode = msgspec.json.Encoder().encode
_SURELY_FITS = 64 << 10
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
    handler_hash: str | None = None
    runs_as: str | None = None
    effect: str | None = None
    labels: tuple[str, ...] | None = None
    key: str | None = None
    once: tuple[str, ...] | None = None
    parent: str | None = None
    trace_id: str | None = None


class _Notes(Struct, omit_defaults=True):
    reasons: tuple[Reason, ...]
    facts: Mapping[str, Any] | None = None
    extras: Raw | None = None
    given: Raw | None = None


class _Outcome(Struct, omit_defaults=True, gc=False):
    status: str
    duration_ms: float | None = None
    fault: str | None = None
    code: str | None = None
    repeats: str | None = None


class Journal:
    def __init__(self, store: Store, redactor: Callable[[], Redactor]) -> None:
        self.store = store
        self._redactor = redactor
        self._owed: list[Ending] = []
        self._open = 0  # Calls with an intent and no outcome, other than those in `_owed`.
        self._late: dict[str, asyncio.Task[None]] = {}  # By call.

    async def open(
        self, judged: Judgement, session: Session, extras: bytes | None, began: float, keyed: Keyed | None
    ) -> Refusal | Conflict | None:
        """Commit a call's intent, and take its keys. The call may be dispatched only if this returns None."""
        call, refusal = judged.call, judged.refusal
        events = [self._intent(judged, session, extras, keyed)]
        if refusal:
            refusal = refusal.masked(self._redactor().text)
            result = refusal.result()
            logged = self.masked(Record(result.content), judged.veil)
            events.append(self.outcome(call.id, result, perf_counter() - began, logged))
        self._open += 1
        try:
            committed = await self.store.commit(events, keyed.taking(call.id) if keyed else ())
        except StoreUnavailable as error:
            refusal = Refusal("AUDIT_UNAVAILABLE", f"Sayso records every call first, and {error}.", "sayso")
            if len(events) == 1:
                freeing = keyed.freeing(call.id) if keyed else ()
                self._owe(error, self.outcome(call.id, refusal.result(), None), freeing, if_written=True)
        else:
            if isinstance(committed, Conflict):
                self._open -= 1
                return committed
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

    def late(self, judged: Judgement, ending: Awaitable[tuple[Result, Sequence[Claim]] | None]) -> None:
        """Log what a handler comes to after its call has been answered without it."""

        async def write() -> None:
            if ended := await ending:
                result, claims = ended
                logged = self.masked(result.record or Record(result.content), judged.veil)
                event = self.outcome(judged.call.id, result, None, logged)
                self._owed.append((replace(event, kind="late"), claims))
                await self.catch_up()

        self._late[judged.call.id] = task = asyncio.create_task(write())
        task.add_done_callback(lambda _: self._late.pop(judged.call.id))

    def awaits(self, call: str) -> bool:
        """Whether a call that has been answered is still running."""
        return call in self._late

    def masked(self, record: Record, veil: Veil | None) -> Record:
        """The same record if there was nothing to hide."""
        for_log = self._redactor().for_log
        content = for_log(veil.json(record.content) if veil else record.content)
        if record.notes is None:
            return record if content is record.content else Record(content)
        return Record(content, for_log(veil.json(record.notes) if veil else record.notes).replace(b"\n", b" "))

    def outcome(self, call: str, result: Result, seconds: float | None, logged: Record | None = None) -> Event:
        """`logged` is what is kept of the result, masked already."""
        duration, receipt = None if seconds is None else round(seconds * 1000, 3), result.receipt
        code = result.refusal.code if result.refusal else receipt.code if receipt else None
        repeats = receipt.operation if receipt and receipt.operation != call else None
        body = _encode(_Outcome(result.status, duration, result.fault, code, repeats))
        logged = logged or self.masked(Record(result.content), None)
        return Event("outcome", timestamp(), body, call, None, logged.content, logged.notes)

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
        claims = [
            claim
            for _, intent in left
            if "key" in intent
            for claim in repeats.doubt(intent["key"], *intent.get("once", ()))
        ]
        outcomes = [self.outcome(call, _CRASHED, None) for call, _ in left]
        await self.note("start", {"sayso": __version__}, claims, outcomes)
        return len(left)

    async def idle(self, patience: float) -> None:
        """Wait for the calls under way to end, but no longer than `patience` seconds."""
        deadline = perf_counter() + patience
        while (self._open or self._late) and perf_counter() < deadline:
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
        owed, self._owed = self._owed, []
        await asyncio.gather(*(self._pay(*ending) for ending in owed))

    async def _pay(self, outcome: Event, claims: Sequence[Claim]) -> None:
        try:
            await self.store.commit((outcome,), claims, owed=True)
        except StoreUnavailable as error:
            if len(outcome.content or b"") + len(outcome.notes or b"") > _SURELY_FITS:  # Only a late one is so large.
                outcome, claims = replace(outcome, content=_encode({"withheld": str(error)}), notes=None), ()
            self._owe(error, outcome, claims, if_written=False)

    def _intent(self, judged: Judgement, session: Session, extras: bytes | None, keyed: Keyed | None) -> Event:
        call, decision, facts, redactor = judged.call, judged.decision, judged.facts, self._redactor()
        contract, veil = judged.contract, judged.veil
        ran = contract.runs_as if contract else None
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
            contract.hash if contract else facts.tool.schema_hash if facts and not facts.tool.version else None,
            ran.handler.hash if ran and ran.handler else None,
            ran.spec.version if ran and ran is not contract else None,
            facts.tool.effect if facts else None,
            facts.tool.labels or None if facts else None,
            call.key,
            keyed.keys if keyed else None,
            call.parent,
            call.trace,
        )
        given = None if call.input is judged.asked else call.input
        if extras or given or veil or (facts and facts.gathered):
            given = veil.json(given, ran.secret_input) if veil and given and ran else given
            gathered = facts.gathered or None if facts else None
            more = _encode(
                _Notes(decision.reasons, gathered, Raw(extras) if extras else None, Raw(given) if given else None)
            )
            notes = redactor.for_log((veil.json(more) if veil else more).replace(b"\n", b" "))
        return Event("intent", timestamp(), _encode(body), call.id, session.id, redactor.for_log(judged.logged), notes)


@lru_cache(maxsize=1024)
def _reasons(reasons: tuple[Reason, ...], redactor: Redactor) -> tuple[Raw, bytes]:
    """The reasons as an intent's body has them, and as its notes do: their text may quote the arguments."""
    bare = [replace(reason, text="") for reason in reasons]
    return Raw(_encode(bare)), redactor.for_log(_encode(_Notes(reasons)))
