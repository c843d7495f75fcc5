"""The one connection that writes `audit.db`. Everything here blocks, and runs on the store's thread."""

import json
import os
import sqlite3
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from msgspec import Struct

from sayso_audit import schema
from sayso_audit.chain import ORIGIN, event_hash, payload_digest
from sayso_audit.disk import Footing, Reserve
from sayso_audit.store import Add, Claim, Committed, Conflict, Event, Keep, Swap

_COMMITTED = Committed()
_ROWS_AT_ONCE = 64
# sqlite3 binds a string several times faster than it does None or bytes.
_ROW = {"events": "(?,?,?,nullif(?,''),nullif(?,''),nullif(?,''),?,?)", "payloads": "(?,?,nullif(?,''),?)"}
_NO_ROOM = "the log's disk is full"

Outcome = Committed | Conflict | str  # The text says why nothing was written.


class Entry(Struct, frozen=True, gc=False):
    events: Sequence[Event]
    claims: Sequence[Claim]
    owed: bool


class Writer:
    def __init__(self, path: Path) -> None:
        try:
            if not path.exists():
                path.touch(0o600)
            self._db = sqlite3.connect(path, 1.0, isolation_level=None, check_same_thread=False, cached_statements=256)
            self._open()
            first = self._db.execute("SELECT hash FROM events ORDER BY seq LIMIT 1").fetchone()[0]
            self._footing, self._reserve = Footing(path, first), Reserve(path)
        except (sqlite3.Error, OSError, schema.LogError) as error:
            raise schema.LogError(f"cannot write to {path}: {error}") from None
        self._lost: str | None = None

    def write(self, entries: Sequence[Entry]) -> list[Outcome]:
        """Commit the entries as a group. Each has its own outcome."""
        if self._lost is None:
            outcomes = self._write(entries)
            if self._footing.holds():
                return outcomes
            rescued = self._footing.rescue(self._db)
            kept = f"; its records were saved as {rescued.name}" if rescued else ""
            self._lost = f"the log was deleted or replaced{kept}; restart Sayso"
        return [self._lost] * len(entries)

    def close(self) -> None:
        self._db.close()

    def _open(self) -> None:
        if not schema.is_blank(self._db):
            schema.check_format(self._db)
        for pragma in (
            "journal_mode = WAL",
            "synchronous = FULL",
            "fullfsync = ON",
            "temp_store = MEMORY",
            "journal_size_limit = 33554432",
        ):
            self._db.execute(f"PRAGMA {pragma}")
        if schema.is_blank(self._db):
            self._db.execute("BEGIN")
            schema.create(self._db)
            self.head, self._hash = 0, ORIGIN
            now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
            self._append(
                [Event("log", now, json.dumps({"format": schema.FORMAT, "id": os.urandom(16).hex()}).encode())]
            )
            self._db.execute("COMMIT")
        schema.add_views(self._db)
        if self._db.execute("SELECT max(seq) < 3 FROM events").fetchone()[0]:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The footing reads the first event in the main file.
        last = self._db.execute("SELECT seq, hash FROM events ORDER BY seq DESC LIMIT 1").fetchone()
        if last is None:
            raise schema.LogError("its events were removed")
        self.head, self._hash = last

    def _write(self, entries: Sequence[Entry]) -> list[Outcome]:
        size = sum([len(event.content or b"") for entry in entries for event in entry.events])
        try:
            if all(entry.owed for entry in entries) or self._reserve.admits(self._db, size):
                return self._transaction(entries)
            cause = _NO_ROOM
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                return ["another process has locked the log"] * len(entries)
            cause = _NO_ROOM if code == sqlite3.SQLITE_FULL else f"the log cannot be written ({error})"
        if len(entries) > 1:
            # One entry that does not fit must not take the others with it.
            return [outcome for entry in entries for outcome in self._write([entry])]
        if not entries[0].owed:
            return [cause]
        self._reserve.spend()
        try:
            return self._transaction(entries)
        except sqlite3.Error:
            return [cause]

    def _transaction(self, entries: Sequence[Entry]) -> list[Outcome]:
        self._db.execute("BEGIN IMMEDIATE")
        try:
            outcomes: list[Outcome] = []
            events: list[Event] = []
            for entry in entries:
                conflict = self._claim(entry.claims) if entry.claims else None
                outcomes.append(conflict or _COMMITTED)
                if conflict is None:
                    events += entry.events
            head = self._append(events)
            self._db.execute("COMMIT")
        except BaseException:
            self._db.rollback()
            raise
        self.head, self._hash = head
        return outcomes

    def _append(self, events: Sequence[Event]) -> tuple[int, str]:
        seq, hash = self.head, self._hash
        for start in range(0, len(events), _ROWS_AT_ONCE):
            some = events[start : start + _ROWS_AT_ONCE]
            salts = os.urandom(16 * len(some)).hex(" ", 16).split()
            rows: list[object] = []
            payloads: list[object] = []
            for event, salt in zip(some, salts, strict=True):
                seq, digest, body = seq + 1, "", event.body.decode()
                call, session, notes = event.call or "", event.session or "", event.notes or b""
                if (content := event.content) is not None:
                    if not (content.isascii() and notes.isascii()):
                        # A server's stray bytes would stop other programs from reading the column.
                        content, notes = (part.decode(errors="replace").encode() for part in (content, notes))
                    digest = payload_digest(salt, notes, content)
                    payloads += (seq, salt, notes.decode(), content.decode())
                hash = event_hash(hash, seq, event.time, event.kind, call, session, digest, body)
                rows += (seq, event.time, event.kind, call, session, digest, body, hash)
            self._db.execute(_insert("events", len(some)), rows)
            if payloads:
                self._db.execute(_insert("payloads", len(payloads) // 4), payloads)
        return seq, hash

    def _claim(self, claims: Sequence[Claim]) -> Conflict | None:
        changes: dict[str, str | None] = {}
        for claim in claims:
            if isinstance(claim, Keep):
                continue
            held = changes[claim.key] if claim.key in changes else self._value(claim.key)
            if isinstance(claim, Add):
                total = int(held or 0) + claim.amount
                if claim.amount > 0 and total > claim.bound:
                    return Conflict(claim)
                changes[claim.key] = str(total)
            elif isinstance(claim, Swap) and held != claim.expected:
                return Conflict(claim)
            else:
                changes[claim.key] = claim.value
        for key, value in changes.items():
            if value is None:
                self._db.execute("DELETE FROM state WHERE key = ?", (key,))
            else:
                self._db.execute("INSERT OR REPLACE INTO state VALUES (?, ?)", (key, value))
        documents = [(claim.hash, claim.kind, claim.text) for claim in claims if isinstance(claim, Keep)]
        self._db.executemany("INSERT OR IGNORE INTO documents VALUES (?, ?, CAST(? AS TEXT))", documents)
        return None

    def _value(self, key: str) -> str | None:
        row = self._db.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
        return str(row[0]) if row else None


@cache
def _insert(table: str, rows: int) -> str:
    """One statement for many rows: each call into SQLite hands the interpreter to the event loop and back."""
    return f"INSERT INTO {table} VALUES {','.join([_ROW[table]] * rows)}"
