"""Sessions in memory. What a session has done is in the log, so memory is only a cache."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import sha256
from typing import Any

import msgspec

from sayso.config.settings import Bounds
from sayso_audit.reader import Reader
from sayso_audit.store import Store
from sayso_policies.redaction import MASK, Redactor
from sayso_policies.values import Call

# The agent, the subject as JSON, and the id that the client chose: none for an implicit session.
SessionKey = tuple[str, bytes, str | None]


def session_key(agent: str, subject: Mapping[str, Any], session: str | None) -> SessionKey:
    return agent, msgspec.json.encode(subject, order="deterministic") if subject else b"", session


@dataclass
class History:
    """What a session's dispatched calls add up to."""

    labels: Counter[str] = field(default_factory=Counter)
    called: Counter[str] = field(default_factory=Counter)
    calls: int = 0

    def add(self, tool: str, labels: Iterable[str], times: int = 1) -> None:
        """With `times=-1`, take a call back."""
        for label in labels:
            self.labels[label] += times
        self.called[tool] += times
        self.calls += times


class Session:
    """`id` and `subject` are as the log has them. `history` lacks what came before `since` until it is recalled."""

    def __init__(self, key: SessionKey, since: int, redactor: Redactor) -> None:
        self.key, self.since = key, since
        _, subject, chosen = key
        digest = sha256(repr(key).encode()).hexdigest()[:16]
        masked = chosen and redactor.text(chosen) != chosen
        self.id = f"{MASK}:{digest}" if masked else chosen or f"implicit:{digest}"
        self.subject = msgspec.Raw(redactor.for_log(subject)) if subject else None
        self.history = History()
        self.recalled = False
        self.recalling = asyncio.Lock()
        self.began = time.time()
        self.users = 0
        self.idle_since = time.monotonic()


class Sessions:
    def __init__(self, store: Store, bounds: Callable[[], Bounds], redactor: Callable[[], Redactor]) -> None:
        self.on_end: list[Callable[[SessionKey], None]] = []
        self._store, self._bounds, self._redactor = store, bounds, redactor
        self._live: OrderedDict[SessionKey, Session] = OrderedDict()

    def __len__(self) -> int:
        return len(self._live)

    def enter(self, key: SessionKey) -> Session:
        """The session, which stays in memory until every `enter` has had its `leave`."""
        if (session := self._live.get(key)) is None:
            if len(self._live) >= self._bounds().sessions:
                self._drop(next(([s] for s in self._live.values() if not s.users), []))
            session = self._live[key] = Session(key, self._store.head, self._redactor())
        session.users += 1
        return session

    def in_use(self, key: SessionKey) -> bool:
        """Whether a request is under way in the session, or its client is listening."""
        return key in self._live and self._live[key].users > 0

    def enter_for(self, call: Call) -> Session:
        return self.enter(session_key(call.agent, call.subject, call.session))

    def leave(self, session: Session) -> None:
        session.users -= 1
        session.idle_since = time.monotonic()
        self._live.move_to_end(session.key)

    async def recall(self, session: Session) -> None:
        """Add what the log knows of the session from before it came into memory."""
        async with session.recalling:
            if not session.recalled:
                past = await self._store.read(lambda reader: _past(reader, session, self._bounds().session_idle))
                session.history.labels.update(past.labels)
                session.history.called.update(past.called)
                session.history.calls += past.calls
                session.recalled = True

    def sweep(self) -> None:
        horizon = time.monotonic() - self._bounds().session_idle
        self._drop([session for session in self._live.values() if not session.users and session.idle_since < horizon])

    def _drop(self, sessions: Iterable[Session]) -> None:
        for session in sessions:
            del self._live[session.key]
            for callback in self.on_end:
                callback(session.key)


def _past(reader: Reader, session: Session, idle: float) -> History:
    past, later = History(), session.began
    subject = msgspec.json.decode(session.subject) if session.subject else None
    for when, intent in reader.session_intents(session.id, session.since):
        if intent["agent"] != session.key[0] or intent.get("subject") != subject:
            continue
        if session.key[2] is None:  # An implicit session ends at a long enough pause.
            earlier = datetime.fromisoformat(when).timestamp()
            if later - earlier > idle:
                break
            later = earlier
        if intent["decision"] == "allow":
            past.add(intent["tool"], intent.get("labels", ()))
    return past
